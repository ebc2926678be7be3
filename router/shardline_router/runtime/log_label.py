"""Says which model a log line is about, without each logging call having to."""

from collections.abc import Callable
from contextvars import ContextVar

# A model's tasks set this to a function that gives its name, or "" while it is the only model.
model: ContextVar[Callable[[], str]] = ContextVar("model", default=lambda: "")
