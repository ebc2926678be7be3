"""Finds shards, forms them into replicas, drives those, and moves requests when one is lost."""
