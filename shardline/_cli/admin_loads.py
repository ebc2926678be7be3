"""Works out the flags of a model that the admin API asks for.

The caller may not be trusted with the server's disk. So it can name a Hub id, something in
--model-folder or a model from the start, and no other path.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from shardline._cli import groups
from shardline._cli.arguments import Settings
from shardline._cli.config_file import Entry
from shardline._cli.plan import Configured, Plan, as_settings, check_per_model, layered
from shardline._errors import CommandError
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.loading import LoadRequest

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w./-]+)?", re.ASCII)
_REVISION = re.compile(r"(\w[\w.+-]*/)*\w[\w.+-]*", re.ASCII)
_FIELDS = ("--model-id", "--served-model-name", "--revision", "--shards")
_MAX_FILES = 4096  # in a model's folder
# A forbidden path gets the same message as a missing one, so that a caller cannot probe the disk.
_NOT_FOUND = (
    "is neither in --model-folder nor to be had from the Hub; the server's log may say more"
)
_HUB_MISSES = ("neither a folder nor on the Hub", "not cached and could not be downloaded")

log = logging.getLogger(__name__)


def configure(
    plan: Plan[Any], request: LoadRequest, current: Configured[Any] | None
) -> Configured[Any]:
    """Starts from the flags of the model that has the name, or had it at the start, or else from
    the defaults. Raises `RequestError`."""
    folder = plan.server.flags.router.model_folder
    initial = (model for model in plan.models if _name(model) == request.name)
    known = current or next(initial, None)
    base, own = (known or plan.server).settings, {"served_model_name": request.name}
    if request.source:
        base = {name: found for name, found in base.items() if name not in groups.PER_CHECKPOINT}
        own["model_id"] = _permitted(request.source, folder, "source")
    elif known:
        # The environment may have set these.
        common, router = known.flags.common, known.flags.router
        kept = {"model_id": common.model_id, "revision": common.revision}
        base = layered(as_settings(kept | {"lora_adapters": router.lora_adapters}), base)
    else:
        raise invalid("source", f"is needed, as no model has had the name {request.name!r}")
    if request.revision:
        if not _REVISION.fullmatch(request.revision):
            raise invalid("revision", "must be a branch, a tag or a commit")
        own["revision"] = request.revision
    if request.shards:
        own["shards"] = ",".join(request.shards)
    try:
        settings = layered(base, _flags(plan, request, folder), as_settings(own))
        return Configured(plan.read(settings), settings)
    except CommandError as error:
        raise invalid("flags", f"are refused: {error}") from None


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turns a CommandError from getting a model into the caller's error."""
    try:
        yield
    except CommandError as error:
        if not any(text in str(error) for text in _HUB_MISSES):
            raise invalid("source", f"could not be loaded: {error}") from None
        log.warning("%s", error)
        field = "flags.draft-model" if str(error).startswith("--draft-model") else "source"
        raise invalid(field, _NOT_FOUND) from None


def _name(model: Configured[Any]) -> str:
    name: str = model.flags.router.served_model_name or model.flags.common.model_id
    return name


def _flags(plan: Plan[Any], request: LoadRequest, folder: Path | None) -> Settings:
    settings, _ = plan.keys.settings(Entry(key, value) for key, value in request.flags.items())
    check_per_model(settings, "it cannot change while serving")
    for name, found in settings.items():
        label, value = found[-1]
        if name in _FIELDS:
            raise CommandError(f"{label}: that is a field of the request, beside `flags`")
        if value and name in plan.keys.paths:
            raise CommandError(f"{label}: a path can only be given at the start")
        if value and name in ("--lora-adapters", "--control-vectors"):
            raise CommandError(f"{label}: load adapters once the model is there")
        if value and name == "--draft-model":
            settings[name] = [(label, _permitted(str(value), folder, "flags.draft-model"))]
    return settings


def _permitted(source: str, folder: Path | None, field: str) -> str:
    """The source's path if all of it is within the folder, or else the Hub id."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if folder and _is_within(local := (folder / source).absolute(), folder.resolve()):
            return str(local)
    # A download would prefer a path of that name in the working directory.
    if _HUB_ID.fullmatch(source) and not os.path.lexists(source):
        return source
    log.warning("the admin API asked for %s, which is not in --model-folder", excerpt(source))
    raise invalid(field, _NOT_FOUND)


def _is_within(path: Path, root: Path) -> bool:
    if not path.resolve(strict=True).is_relative_to(root):
        return False
    if path.is_dir():
        walk = os.walk(path, followlinks=True)
        files = (Path(at, name) for at, folders, names in walk for name in folders + names)
    else:  # The other parts of a split GGUF file are read too.
        prefix = re.sub(r"\d+-of-\d+\.gguf$", "", path.name, flags=re.IGNORECASE)
        files = (file for file in path.parent.iterdir() if file.name.startswith(prefix))
    inside = [file.resolve().is_relative_to(root) for file in islice(files, _MAX_FILES + 1)]
    return len(inside) <= _MAX_FILES and all(inside)
