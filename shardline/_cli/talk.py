"""`chat` and `generate`, which talk to a running server."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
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
from shardline.client import Client, ShardlineError
from shardline_proto import generation_pb2 as pb

# Control characters are escaped, as a model's text must not move the cursor, retitle the
# window or reach the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GRPC_PORT = f"give the server's gRPC port, which is {flags.GRPC_PORT} unless --grpc-port is set"
_IMAGE_COMMAND = re.compile(r"/image(?!\S)(.*)\n?((?s:.*))")  # A paste may go on with a message.
_HELP = """\
/image PATH   attach an image to the next message; type the path, or drag the file here
/clear        start a new conversation
/help         show this list
/exit         leave, as Ctrl-D does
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
    model: Annotated[
        str | None, flag("Reply", "A model or an adapter. Default: the first that generates.")
    ] = None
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
    options, interactive = settings.options(), sys.stdin.isatty()
    with target.client() as client:
        conversation = _Conversation(client, options, system, interactive)
        if interactive:
            name = settings.model or conversation.info.model_id
            print(f"Chatting with {_escaped(name)}. Type /help for help.", file=sys.stderr)
        for typed in terminal.messages():
            line = _decoded(os.fsencode(typed), "the message").rstrip()
            # The first line of pasted code keeps its indentation.
            line = line.lstrip("\n") if "\n" in line else line.lstrip()
            if line in ("/exit", "/quit"):
                break
            try:
                conversation.take(line)
            except (ShardlineError, CommandError) as error:
                if not interactive:
                    raise
                reason = error.message if isinstance(error, ShardlineError) else str(error)
                print(f"error: {_escaped(reason)}", file=sys.stderr)


class _Conversation:
    def __init__(
        self, client: Client, options: dict[str, Any], system: str | None, interactive: bool
    ) -> None:
        self._client, self._options, self._interactive = client, options, interactive
        self.info = client.info(options.get("model"))
        if self.info.task in (pb.MODEL_TASK_EMBED, pb.MODEL_TASK_CLASSIFY):
            others = self._suggest(lambda model: model.task == pb.MODEL_TASK_GENERATE)
            raise CommandError(f"{self.info.model_id} does not generate text{others}")
        self._initial = (
            [_message("system", _decoded(os.fsencode(system), "--system"))] if system else []
        )
        self._history = self._initial
        self._images: list[pb.Part] = []  # for the next message

    def take(self, line: str) -> None:
        if line == "/help":
            print(_HELP, file=sys.stderr)
        elif line == "/clear":
            self._history, self._images = self._initial, []
        elif found := _IMAGE_COMMAND.fullmatch(line):
            self._attach(found[1].strip())
            self.take(found[2].strip())
        elif line:
            self._send(line)

    def _attach(self, typed: str) -> None:
        from shardline._cli import attachments  # Pillow would slow every command's start.

        if not self.info.takes_images:
            others = self._suggest(lambda model: model.takes_images)
            raise CommandError(f"{self.info.model_id} does not take images{others}")
        limits = self.info.limits
        for name in attachments.names(typed):
            chat = pb.Chat(messages=[*self._history, pb.ChatMessage(parts=self._images)])
            parts = [part for message in chat.messages for part in message.parts]
            if sum(part.HasField("image") for part in parts) >= limits.max_images:
                raise CommandError(
                    f"a conversation may have {limits.max_images} images; /clear starts anew"
                )
            # Each request has the whole history, so half of the room is left for what follows.
            max_bytes = (limits.max_request_bytes - chat.ByteSize()) // 2
            image, description = attachments.read(name, max(0, max_bytes), limits.max_image_pixels)
            self._images.append(pb.Part(image=image))
            print(f"Attached {_escaped(description)}.", file=sys.stderr)

    def _send(self, text: str) -> None:
        # The images go even if the message is refused, as one of them may be the cause.
        images, self._images = self._images, []
        chat = pb.Chat(messages=[*self._history, _message("user", text, images)])
        try:
            answer = _reply(self._client, chat, self._options, interruptible=self._interactive)
        except ShardlineError:
            if images and self._interactive:
                print("The message's images are no longer attached.", file=sys.stderr)
            raise
        self._history = [*chat.messages, _message("assistant", answer)]

    def _suggest(self, fits: Callable[[pb.Model], bool]) -> str:
        names = [model.id for model in self.info.models if fits(model)]
        return f"; give --model {' or '.join(names)}" if names else ""


def _message(role: str, text: str, images: Sequence[pb.Part] = ()) -> pb.ChatMessage:
    if images:
        return pb.ChatMessage(role=role, parts=[*images, pb.Part(text=text)])
    return pb.ChatMessage(role=role, content=text)


def _reply(
    client: Client, input: str | pb.Chat, options: dict[str, Any], interruptible: bool = False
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
