"""Starts and stops the router and its listening sockets."""
