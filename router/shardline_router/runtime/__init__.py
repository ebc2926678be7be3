"""Shares the router's memory, threads and event loop among the open calls."""
