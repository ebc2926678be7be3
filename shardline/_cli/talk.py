"""`chat` and `generate`, which talk to a running server."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer
from rich.console import Console

from shardline._cli import flags, values
from shardline._cli.flags import flag, switch
from shardline._cli.grouping import grouped
from shardline._errors import CommandError
from shardline.client import Client, Message, ShardlineError
from shardline_proto import generation_pb2 as pb

# Control characters are escaped, as a model's text must not move the cursor, retitle the
# window or reach the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Target:
    address: Annotated[str, flag("Server", "The server's gRPC address.")] = (
        f"localhost:{flags.GRPC_PORT}"
    )
    api_key: Annotated[
        str | None, flag("Server", "The server's API key. Default: $SHARDLINE_API_KEY.")
    ] = None
    tls: Annotated[bool, switch("Server", "--tls", "Use TLS, trusting the system's CAs.")] = False
    tls_ca: Annotated[
        Path | None, flag("Server", "Use TLS, trusting this CA certificate.", dir_okay=False)
    ] = None

    @contextlib.contextmanager
    def client(self) -> Iterator[Client]:
        trust = values.read(self.tls_ca) if self.tls_ca else self.tls
        key = values.api_key(self.api_key).decode()
        try:
            with Client(self.address, api_key=key, tls=trust) as client:
                yield client
        except ShardlineError as error:
            hint = f"; is a server ready at {self.address}?"
            raise CommandError(
                error.message + hint * (error.code is grpc.StatusCode.UNAVAILABLE)
            ) from None


@dataclass(frozen=True)
class Settings:
    model: Annotated[str | None, flag("Reply", "The name of an adapter to use.")] = None
    max_tokens: Annotated[int, flags.count("Reply", "Max tokens in one reply.")] = 512
    temperature: Annotated[float | None, flag("Reply", "0 is greedy. Default: 1.")] = None
    top_p: Annotated[float | None, flag("Reply", "Nucleus sampling's threshold. Default: 1.")] = (
        None
    )
    top_k: Annotated[
        int | None, flags.count("Reply", "Sample among this many likeliest tokens. Default: all.")
    ] = None
    seed: Annotated[
        int | None, flags.count("Reply", "The sampling seed. Default: random.", 2**64 - 1, 0)
    ] = None
    stop: Annotated[
        list[str] | None, flag("Reply", "A string that ends the reply. Repeatable.")
    ] = None
    json_schema: Annotated[
        Path | None,
        flag("Reply", "A file with a JSON schema that the reply must match.", dir_okay=False),
    ] = None

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if path := given.pop("json_schema", None):
            given["constraint"] = {"json_schema": _decoded(values.read(path), str(path))}
        return given


@grouped()
def generate(
    target: Target,
    settings: Settings,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue. Default: standard input.")
    ] = None,
) -> None:
    """Print a running server's completion of a prompt."""
    data = sys.stdin.buffer.read() if prompt is None else os.fsencode(prompt)
    with target.client() as client:
        _reply(client, _decoded(data, "the prompt"), settings.options())


@grouped()
def chat(
    target: Target,
    settings: Settings,
    system: Annotated[str | None, flag("Reply", "The system message.")] = None,
) -> None:
    """Chat with a running server. /clear starts again, Ctrl-C stops a reply, Ctrl-D leaves."""
    initial: list[Message] = [{"role": "system", "content": system}] if system else []
    history, options, interactive = list(initial), settings.options(), sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401 - gives input() editing and a history
    with target.client() as client, contextlib.suppress(EOFError):
        client.info()
        while True:
            line = _decoded(os.fsencode(input("> " if interactive else "")), "the message").strip()
            if line == "/clear":
                history = list(initial)
            elif line:
                messages: list[Message] = [*history, {"role": "user", "content": line}]
                try:
                    text = _reply(client, messages, options, interruptible=interactive)
                    history = [*messages, {"role": "assistant", "content": text}]
                except ShardlineError as error:
                    if not interactive:
                        raise
                    print(f"error: {_escaped(error.message)}", file=sys.stderr)


def _reply(
    client: Client, input: str | list[Message], options: dict[str, Any], interruptible: bool = False
) -> str:
    """The answer goes to standard output; reasoning and speed go to standard error."""
    stderr, texts, start = (
        Console(stderr=True, highlight=False, soft_wrap=True),
        [],
        time.monotonic(),
    )
    message = pb.GenerateStreamResponse()
    with (
        contextlib.suppress(*[KeyboardInterrupt] * interruptible),
        contextlib.closing(client.stream(input, **options)) as stream,
    ):
        for message in stream:
            if message.reasoning:
                stderr.out(_escaped(message.reasoning), style="dim", end="")
            texts.append(message.text)
            print(
                _escaped(message.text) if sys.stdout.isatty() else message.text, end="", flush=True
            )
    print(flush=True)
    if stderr.is_terminal:
        cut = ", cut off by --max-tokens" * (message.finish_reason == pb.FINISH_REASON_LENGTH)
        speed = len(texts) / (time.monotonic() - start)
        stderr.out(f"{len(texts)} tokens, {speed:.1f} a second{cut}", style="dim")
    return "".join(texts)


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _decoded(data: bytes, what: str) -> str:
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise CommandError(f"{what} is not UTF-8") from None
