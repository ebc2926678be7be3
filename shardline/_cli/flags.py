"""Helpers that declare flags, and the single flags that several commands share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PORT, GRPC_PORT = 3000, 50051


class Quantizations(enum.StrEnum):
    int4 = "int4"
    int8 = "int8"
    gptq = "gptq"
    awq = "awq"
    fp8 = "fp8"
    compressed_tensors = "compressed-tensors"


def flag(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, case_sensitive=False, **more)


def switch(panel: str, name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel=panel)


def count(panel: str, help: str, maximum: int = 2**31 - 1, minimum: int = 1) -> Any:
    return flag(panel, help, min=minimum, max=maximum, metavar="N")


def seconds(panel: str, help: str, minimum: float = 0) -> Any:
    return flag(panel, help, min=minimum, max=86400, metavar="SECONDS")


def tool_formats() -> list[str]:
    """Imports the router's code, so call it only when the names are needed."""
    from shardline_router.text.tools import FORMATS

    return sorted(FORMATS)


def check_tool_format(name: str | None) -> str | None:
    if name is not None and name.lower() not in tool_formats():
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(tool_formats())}.")
    return name and name.lower()


def _file(help: str) -> Any:
    return flag("Between router and shards", help, dir_okay=False)


QUANTIZE_HELP = "int4 or int8 quantizes a float model while loading. Quantized ones need no flag."
Quantize = Annotated[Quantizations | None, flag("Model", QUANTIZE_HELP)]

SecretFile = Annotated[
    Path | None,
    _file("A file with the shared secret, which TCP requires. Default: $SHARDLINE_SHARD_SECRET."),
]
TlsCert = Annotated[Path | None, _file("This side's certificate for mutual TLS, as PEM.")]
TlsKey = Annotated[Path | None, _file("The private key of --shard-tls-cert.")]
TlsCa = Annotated[
    Path | None, _file("The CA certificate that signed the other side's certificate.")
]

Config = Annotated[
    Path | None,
    flag(
        "Several models",
        "A YAML file that can hold any flag, and a list of `models`. The command line wins.",
        dir_okay=False,
    ),
]

# Set by `serve`: the socket on which a router or a shard talks to it.
ParentFd = Annotated[int | None, typer.Option(hidden=True)]
