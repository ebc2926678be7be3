"""Reads a model's text files. Every failure is a `StartupError` that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardline_proto import text_files
from shardline_router.core.errors import StartupError


@contextmanager
def as_startup_errors() -> Iterator[None]:
    try:
        yield
    except text_files.FileError as error:
        raise StartupError(str(error)) from None


read_text = as_startup_errors()(text_files.read_text)
read_settings = as_startup_errors()(text_files.read_settings)
