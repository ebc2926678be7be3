"""The request and event types, errors and limits that every other folder uses."""
