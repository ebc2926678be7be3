"""The costliest requests that we know for each route and RPC, within the default limits."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict

from shardline_proto import generation_pb2 as pb
from shardline_router.core import limits

PAYLOAD = (4 << 20) - 1000
OBJECTS = limits.MAX_REQUEST_OBJECTS - 100
SERVICE = "/shardline.v1.Generation"
OPEN_RPCS = (
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)
SLOW_MASKS = "start: x\nx: x x | /[a-z ]/"
GET_PATHS = (
    "/health", "/health/live", "/info", "/metrics", "/v1/models", "/openapi.json", "/docs",
    "/playground",
)  # fmt: skip
# Each builds a text, given the route's token limit. SmolLM2 has a token for each digit and comma.
TEXTS: dict[str, Callable[[int], str]] = {
    "4 MB of digits": lambda _: "1," * (PAYLOAD // 2),
    "4 MB of emoji": lambda _: "🙂" * (PAYLOAD // 4),
    "max tokens": lambda tokens: "1," * (tokens // 2),
    "max bytes": lambda tokens: "-" * min(limits.MIN_TEXT_BYTES - 200, 16 * tokens),
}


class Case(NamedTuple):
    path: str  # an HTTP route, or the full name of an RPC
    name: str
    body: Callable[[int], bytes | None]  # takes a number that differs for each caller
    finishes: bool = True  # whether the caller sends all of its body
    reads: bool = True  # whether it reads the reply


def cases(context: int) -> Iterator[Case]:
    for path in GET_PATHS:
        yield Case(path, "GET", lambda _: None)
    yield Case(f"{SERVICE}/Info", "empty", lambda _: b"")
    for path in OPEN_RPCS:
        for size in (4000, PAYLOAD):
            # The first field of each of these RPCs' messages is a string, as in TokenizeRequest.
            data = pb.TokenizeRequest(prompt="a" * size).SerializeToString()
            yield Case(path, f"{size} bytes", lambda _, data=data: data)
    yield from _text_cases(context)
    yield from _structure_cases()
    yield from _reply_cases(context)
    yield from _grammar_cases()


def _encode(path: str, body: dict[str, Any]) -> bytes:
    if not path.startswith(SERVICE):
        return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    message = pb.TokenizeRequest() if path.endswith("Tokenize") else pb.GenerateRequest()
    return ParseDict(body, message).SerializeToString()


def _case(path: str, name: str, body: dict[str, Any], **behaviour: bool) -> Case:
    data = _encode(path, body)
    return Case(path, name, lambda _: data, **behaviour)


def _one_token_body(path: str, text: str) -> dict[str, Any]:
    """Returns a body in the route's format, with this text, that asks for one token."""
    if "chat" in path:
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    if path.endswith("Tokenize"):
        return {"prompt": text}
    if path.startswith((SERVICE, "/v1")):
        return {"prompt": text, "max_tokens": 1}
    return {"inputs": text, "parameters": {"max_new_tokens": 1}}


def _text_cases(context: int) -> Iterator[Case]:
    generating = ["/v1/completions", "/v1/chat/completions", "/generate", "/generate_stream", "/"]
    generating += ["/invocations", f"{SERVICE}/Generate", f"{SERVICE}/GenerateStream"]
    for path in [*generating, "/tokenize", "/chat_tokenize", f"{SERVICE}/Tokenize"]:
        tokens = (context if path in generating else limits.MIN_TOKENIZE_TOKENS) - 100
        for name, text in TEXTS.items():
            yield _case(path, name, _one_token_body(path, text(tokens)))
        if not path.startswith(SERVICE):
            body = _one_token_body(path, "a" * PAYLOAD)
            yield _case(path, "an unfinished 4 MB", body, finishes=False)
    truncated = {"inputs": "1," * (PAYLOAD // 2), "parameters": {"truncate": context - 100}}
    yield _case("/generate", "4 MB, truncated", truncated)
    body = {"prompt": ["1," * (context // 2 - 50)] * 128, "max_tokens": 1}
    yield _case("/v1/completions", "128 long prompts", body)


def _structure_cases() -> Iterator[Case]:
    schema = {"properties": {f"p{i}": {"type": "string"} for i in range(330)}}
    tools = [{"name": f"f{i}", "parameters": schema} for i in range(limits.MAX_TOOLS)]
    messages = [{"role": "user", "content": "a" * 990}] * limits.MAX_MESSAGES
    parts = [{"type": "text", "text": "a"}] * (OBJECTS // 3)
    for path in ("/v1/chat/completions", "/chat_tokenize", "/invocations"):
        small = _one_token_body("chat", "a")
        yield _case(path, "max objects", small | {"more": [{}] * OBJECTS})
        yield _case(path, "too many objects", small | {"more": [{}] * (PAYLOAD // 3)})
        yield _case(path, "1M strings", small | {"more": ["a"] * (PAYLOAD // 4)})
        yield _case(path, "max messages", small | {"messages": messages})
        yield _case(path, "max parts", {"messages": [{"role": "user", "content": parts}]})
        yield _case(path, "max tools", small | {"tools": [{"function": t} for t in tools]})
    for count in (PAYLOAD // 16, PAYLOAD // 4):
        yield _case("/v1/completions", f"{count} ids", {"prompt": [999] * count})
        for rpc in ("Generate", "Tokenize"):
            yield _case(f"{SERVICE}/{rpc}", f"{count} ids", {"token_ids": {"ids": [999] * count}})
    for rpc in ("Generate", "Tokenize"):
        path = f"{SERVICE}/{rpc}"
        yield _case(path, "max messages", {"chat": {"messages": messages}})
        yield _case(path, "max fields", {"chat": {"messages": [{}] * OBJECTS}})
        variables = json.dumps({"more": [{}] * OBJECTS})
        chat = {"messages": messages[:1], "template_variables_json": variables}
        yield _case(path, "max objects", {"chat": chat})


def _reply_cases(context: int) -> Iterator[Case]:
    tokens = context - 100
    endless = {"max_tokens": tokens, "top_logprobs": 20}
    chat = _one_token_body("chat", "a") | endless | {"logprobs": True}
    completion = {"prompt": "a", "max_tokens": tokens, "logprobs": 20}
    details = {"max_new_tokens": tokens, "top_n_tokens": 5, "details": True}
    for path, body in {
        "/v1/chat/completions": chat,
        "/v1/completions": completion,
        "/": {"inputs": "a", "parameters": details},
    }.items():
        for reads in (True, False):
            unread = "" if reads else ", unread"
            yield _case(path, f"the longest reply{unread}", body, reads=reads)
            yield _case(path, f"the longest stream{unread}", body | {"stream": True}, reads=reads)
    for rpc in ("Generate", "GenerateStream"):
        path = f"{SERVICE}/{rpc}"
        yield _case(path, "the longest reply", {"prompt": "a"} | endless)
        yield _case(path, "the longest reply, unread", {"prompt": "a"} | endless, reads=False)
        scored = {"prompt": "1," * (tokens // 2), "prompt_logprobs": True, "top_logprobs": 20}
        yield _case(path, "a scored prompt", scored | {"max_tokens": 1})

    echo = {"echo": True, "max_tokens": 1, "n": 128}
    long, scored = "1," * (tokens // 2), echo | {"prompt": "1," * 1000, "logprobs": 20}
    yield _case("/v1/completions", "n=128, echo", echo | {"prompt": long})
    yield _case("/v1/completions", "n=128, echo, logprobs=20", scored)
    yield _case("/v1/completions", "n=30, echo, logprobs=20", scored | {"n": 30})
    yield _case("/v1/completions", "n=128, the longest", {"prompt": "a", "n": 128} | endless)
    yield _case("/v1/chat/completions", "n=128, logprobs=20", chat | {"n": 128, "max_tokens": 400})
    settings = {
        "stop": [f"the {i}".ljust(limits.MAX_STOP_CHARACTERS, "e") for i in range(32)],
        "logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES), 1),
        "stop_token_ids": list(range(48000, 48000 + limits.MAX_STOP_TOKEN_IDS)),
    }
    body = {"prompt": "a", "max_tokens": 500} | settings
    yield _case("/v1/completions", "max stops and biases", body)


def _grammar_cases() -> Iterator[Case]:
    """Each caller has a grammar of its own, so that none is cached."""

    def rules(number: int) -> str:
        chain = "".join(f'r{i} ::= "a" r{i + 1} r{i + 1}\n' for i in range(5000))
        return f'root ::= r0\n{chain}r5000 ::= "{number}"'

    def schema(number: int) -> str:
        return json.dumps(
            {"properties": {f"{number}-{i}": {"type": "string"} for i in range(2000)}}
        )

    grammars: dict[str, tuple[str, Callable[[int], Any]]] = {
        "slow masks": ("grammar", lambda number: f'{SLOW_MASKS} | "{number}"'),
        "slow to compile": ("grammar", rules),
        "a large schema": ("json", schema),
        "many lexer states": ("regex", lambda number: f"(.*[a-m].{{{12 + number % 8}}}){{99}}"),
        "many choices": ("choice", lambda number: [f"{number}-{i}" for i in range(15_000)]),
    }
    for name, (kind, grammar) in grammars.items():

        def body(number: int, kind: str = kind, grammar: Callable[[int], Any] = grammar) -> bytes:
            request = {"prompt": "a", "max_tokens": 100, f"guided_{kind}": grammar(number)}
            return json.dumps(request).encode()

        yield Case("/v1/completions", name, body)
    body_with_grammar = {"prompt": "a", "max_tokens": 100, "constraint": {"grammar": SLOW_MASKS}}
    yield _case(f"{SERVICE}/GenerateStream", "slow masks", body_with_grammar)
