"""Finds shards, forms them into replicas, runs their steps, and moves requests when one is lost."""
