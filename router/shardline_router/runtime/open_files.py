"""The limit on open files, of which every socket takes one."""

import contextlib
import resource


def raise_open_file_limit() -> int:
    """Raises the soft limit to the hard one, and returns the limit that then holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS states a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
