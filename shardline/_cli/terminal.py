"""Reads the messages of `shardline chat`, from a terminal or from a pipe."""

import contextlib
import select
import sys
from collections.abc import Iterator

# Nobody types this soon after Enter, so input that does come is the rest of a paste.
_PASTE_SECONDS = 0.02


def messages() -> Iterator[str]:
    """From a pipe, each line is a message. At a terminal, a pasted text stays in one."""
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # It gives input() editing and a history.

        # Python turns this off. With it, a paste waits for Enter, even if it ends with a newline.
        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
    with contextlib.suppress(EOFError):
        while True:
            yield _typed() if interactive else input()


def _typed() -> str:
    lines = [input("> ")]
    while True:
        # Some terminals do not mark a paste, and libedit does not read the marks.
        if not select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
            if not lines[-1].endswith("\\") or "\n" in lines[-1]:
                break
            lines[-1] = lines[-1].removesuffix("\\")
        lines.append(input("  "))
    return "\n".join(lines)
