"""Writes an output folder so that it appears complete or not at all."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardline._errors import CommandError


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `output` unless the `with` body raises."""
    try:
        inside = output.exists()  # it may be a mount point, which no rename can replace
        if inside and (found := next(output.iterdir(), None)):
            raise CommandError(f"--output {output} already holds {found.name}; name a new folder")
        stage = (output if inside else output.parent) / f"partial-{secrets.token_hex(4)}"
        stage.mkdir(parents=True)
        try:
            yield stage
        except BaseException:
            shutil.rmtree(stage, ignore_errors=True)
            raise
    except OSError as error:
        raise CommandError(f"cannot fill --output {output}: {error}") from None  # names the file

    try:
        if not inside:
            stage.rename(output)
            return
        if any(path != stage for path in output.iterdir()):
            raise OSError("it is no longer empty")
        # config.json moves last, as no reader takes the folder for a model without it.
        for file in sorted(stage.iterdir(), key=lambda file: file.name == "config.json"):
            file.rename(output / file.name)
        stage.rmdir()
    except OSError as error:
        raise CommandError(
            f"cannot move the checkpoint to {output} ({error.strerror or error}); it is in {stage}"
        ) from None
