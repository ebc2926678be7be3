"""Runs the router's steps on a loaded model."""
