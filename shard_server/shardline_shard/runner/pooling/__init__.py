"""Runs the steps of a model that pools, on every back end."""
