"""Stops a command that runs torch in the main thread, wherever a signal finds it."""

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Turns Ctrl-C, SIGTERM and SIGHUP into a KeyboardInterrupt.

    Native code that calls back into Python may replace that exception with an error of its own, or
    drop it. So any error after a signal counts as the interruption, and the function that this
    yields raises a dropped one again.
    """
    was_signalled = False

    def on_signal(*_: object) -> None:
        nonlocal was_signalled
        was_signalled = True
        raise KeyboardInterrupt

    def check() -> None:
        if was_signalled:
            raise KeyboardInterrupt from None

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield check
    except Exception:
        check()
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
