"""Parses the flags whose values are more than a number or a name."""

import contextlib
import math
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardline._cli.groups import LinkFlags, RopeScalings, ShardFlags
from shardline._errors import CommandError
from shardline._launcher.parent import Parent
from shardline_proto import scratch
from shardline_proto.link import Address, Credentials, Tls


def proportions(num_shard: int | None, weights: str | None) -> tuple[float, ...]:
    if weights is None:
        return (1.0,) * (num_shard or 1)
    try:
        parts = tuple(map(float, weights.split(",")))
    except ValueError:
        parts = ()
    if not parts or not all(part > 0 for part in parts) or not math.isfinite(sum(parts)):
        raise CommandError(f"--shard-weights must be positive numbers such as 3,1, not {weights!r}")
    if num_shard not in (None, len(parts)):
        raise CommandError(
            f"--shard-weights has {len(parts)} numbers, but --num-shard is {num_shard}"
        )
    return parts


def host_share(text: str) -> tuple[int, int]:
    """Parses "2/4" as (1, 4): an index from 0, and the number of shards on the host."""
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise CommandError(f"--host-share must be like 1/2, the first of two, not {text!r}")
    return int(found[1]) - 1, int(found[2])


def address(flag: str, text: str) -> Address:
    try:
        return Address.parse(text.strip())
    except ValueError as error:
        raise CommandError(f"{flag}: {error}") from None


def default_socket(rank: int) -> Address:
    try:
        folder = Path(tempfile.gettempdir()) / f"shardline-{os.getuid()}"
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise CommandError(scratch.explain(error)) from None
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise CommandError(f"{folder} is not private to this user; remove it, or give an address")
    return Address(str(folder / f"shard-{rank}"))


def adapters(*lists: str | None) -> dict[str, str]:
    """Maps adapter names to sources. A bare Hub id is also the name, without any @revision."""
    found: dict[str, str] = {}
    for entry in (entry.strip() for text in lists for entry in (text or "").split(",")):
        name, named, source = entry.partition("=")
        name, source = (name.strip(), source.strip()) if named else (entry.partition("@")[0], entry)
        if name in found:
            raise CommandError(f"two adapters are named {name!r}")
        if entry:
            found[name] = source
    return found


def secret(file: Path | None, variable: str) -> bytes:
    value = (read(file) if file else os.fsencode(os.environ.get(variable, ""))).strip()
    if len(value) > 1024 or (file and not value):
        raise CommandError(f"the secret in {file or variable} must have 1 to 1024 bytes")
    return value


def api_key(given: str | None) -> bytes:
    """Returns the API key, or b"" if there is none.

    An empty flag is an error: it probably comes from an unset variable, and must not turn
    authentication off.
    """
    key = (os.environ.get("SHARDLINE_API_KEY", "") if given is None else given).strip()
    if (key or given is not None) and not re.fullmatch(r"[ -~]{1,1024}", key):
        raise CommandError("--api-key must have 1 to 1024 printable ASCII characters")
    return key.encode()


def check_keys_file(path: Path | None, api_key: bytes) -> None:
    """Finds a mistake at once. The router reads the file only when the model is downloaded."""
    if path:
        from shardline_router.api import keys_file

        with reported(None, keys_file.KeysFileError):
            keys_file.parse(path, keys_file.read(path), api_key)


def rope_factor(flags: ShardFlags) -> float | None:
    if flags.rope_scaling is RopeScalings.dynamic:
        raise CommandError(
            "--rope-scaling dynamic would make a token depend on the length of what follows it; "
            "use linear"
        )
    return flags.rope_factor or (flags.rope_scaling and 1.0) or None


def credentials(link: LinkFlags) -> Credentials:
    shared = secret(link.shard_secret_file, "SHARDLINE_SHARD_SECRET")
    certificate, key, authority = link.shard_tls_cert, link.shard_tls_key, link.shard_tls_ca
    if certificate and key and authority:
        return Credentials(shared, Tls(read(certificate), read(key), read(authority)))
    if certificate or key or authority:
        raise CommandError(
            "mutual TLS needs all of --shard-tls-cert, --shard-tls-key and --shard-tls-ca"
        )
    return Credentials(shared)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def reported(parent: Parent | None, kind: type[Exception]) -> Iterator[None]:
    """Reports a `kind` of error, or a CommandError, as the command's one error message.

    Under `serve` it goes to the launcher, which prints only one even if many children fail.
    """
    try:
        yield
    except (kind, CommandError) as error:
        if parent is None:
            raise CommandError(str(error)) from None
        parent.send_error(str(error))
        raise SystemExit(1) from None
