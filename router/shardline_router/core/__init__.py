"""The request and event types, errors and limits that every other folder uses.

A *call* is one HTTP request or RPC. It becomes one `Request` for each *choice* that it asks for,
and the text generated for a choice is its *reply*.
"""
