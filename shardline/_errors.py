class CommandError(Exception):
    """Ends a command with this one message and a non-zero status."""
