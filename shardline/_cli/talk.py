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

from shardline._cli import flags, terminal, values
from shardline._cli.flags import flag, switch
from shardline._cli.grouping import grouped
from shardline._cli.health import http_get
from shardline._errors import CommandError
from shardline.client import Client, Message, ShardlineError
from shardline_proto import generation_pb2 as pb

# Control characters are escaped, as a model's text must not move the cursor, retitle the
# window or reach the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GRPC_PORT = f"give the server's gRPC port, which is {flags.GRPC_PORT} unless --grpc-port is set"
_HELP = """\
/clear   start a new conversation
/help    show this list
/exit    leave, as Ctrl-D does
Enter sends a message, and a pasted text stays in one. End a line with \\ to type another.
Ctrl-C stops a reply. Anything else that starts with / goes to the model."""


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
        if self.address.lower().startswith(("http://", "https://")):
            raise CommandError(f"--address is an HTTP URL, but must be HOST:PORT; {_GRPC_PORT}")
        trust = values.read(self.tls_ca) if self.tls_ca else self.tls
        key = values.api_key(self.api_key).decode()
        try:
            with Client(self.address, api_key=key, tls=trust) as client:
                yield client
        except ShardlineError as error:
            if error.code is not grpc.StatusCode.UNAVAILABLE:
                raise CommandError(error.message) from None
            if self._speaks_http(bool(trust)):
                raise CommandError(f"{self.address} is an HTTP port; {_GRPC_PORT}") from None
            raise CommandError(f"{error.message}; is a server ready at {self.address}?") from None

    def _speaks_http(self, tls: bool) -> bool:
        with contextlib.suppress(CommandError, ValueError):
            address = values.address("--address", self.address)
            return bool(address.port and http_get(address, "/health/live", tls))
        return False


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
    """Chat with a running server. Type /help there for its commands."""
    initial: list[Message] = [{"role": "system", "content": system}] if system else []
    history, options, interactive = list(initial), settings.options(), sys.stdin.isatty()
    with target.client() as client:
        name = client.info().model_id
        if interactive:
            print(f"Chatting with {_escaped(name)}. Type /help for help.", file=sys.stderr)
        for typed in terminal.messages():
            line = _decoded(os.fsencode(typed), "the message").rstrip()
            # The first line of pasted code keeps its indentation.
            line = line.lstrip("\n") if "\n" in line else line.lstrip()
            if line in ("/exit", "/quit"):
                break
            if line == "/help":
                print(_HELP, file=sys.stderr)
            elif line == "/clear":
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
