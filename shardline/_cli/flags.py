"""How flags are declared, and the few that several commands take one by one."""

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


def count(panel: str, help: str, most: int = 2**31 - 1, least: int = 1) -> Any:
    return flag(panel, help, min=least, max=most, metavar="N")


def seconds(panel: str, help: str, least: float = 0) -> Any:
    return flag(panel, help, min=least, max=86400, metavar="SECONDS")


def _file(help: str) -> Any:
    return flag("Between router and shards", help, dir_okay=False)


QUANTIZE_HELP = "int4 or int8 quantizes a float model while loading. Quantized ones need no flag."
Quantize = Annotated[Quantizations | None, flag("Model", QUANTIZE_HELP)]

SecretFile = Annotated[
    Path | None, _file("Holds the secret that TCP needs. Default: $SHARDLINE_SHARD_SECRET.")
]
TlsCert = Annotated[Path | None, _file("This side's certificate for mutual TLS, as PEM.")]
TlsKey = Annotated[Path | None, _file("Its private key.")]
TlsCa = Annotated[Path | None, _file("The authority that signed the other side's certificate.")]

ParentFd = Annotated[int | None, typer.Option(hidden=True)]
