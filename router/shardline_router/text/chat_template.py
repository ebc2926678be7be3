"""Chat templates, in a sandbox, with the helpers that transformers gives them."""

import io
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline_proto.checkpoint_files import TOOL_TEMPLATE, is_present
from shardline_router.core.errors import StartupError
from shardline_router.core.limits import MAX_CHAT_CHARACTERS
from shardline_router.text.files import read_settings, read_text


class _GenerationTag(Extension):
    """{% generation %} marks text for training; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 - as jinja declares it

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a queue in a list. No list outlives its request."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja's filter, this neither escapes HTML nor sorts keys."""
    if options.get("indent") is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    # Indenting can make a deep value hundreds of times longer.
    return _bounded(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


def _bounded(parts: Iterable[str]) -> str:
    text = io.StringIO()
    for part in parts:
        text.write(part)
        if text.tell() > MAX_CHAT_CHARACTERS:
            raise ValueError(f"the prompt passed {MAX_CHAT_CHARACTERS} characters")
    return text.getvalue()


class ChatTemplate:
    """The Jinja program itself. `for_tools` is a second template, for chats that have tools."""

    def __init__(
        self, source: str, special_tokens: dict[str, str], for_tools: str | None = None
    ) -> None:
        self.source = for_tools or source
        self.has_tool_variant = bool(for_tools)
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _raise_exception,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
        }
        self._plain = self._for_tools = environment.from_string(source, helpers | special_tokens)
        if for_tools:
            self._for_tools = environment.from_string(for_tools, helpers | special_tokens)

    @classmethod
    def load(
        cls,
        folder: Path,
        settings: dict[str, Any],
        special_tokens: dict[str, str],
        override: Path | None = None,
    ) -> "ChatTemplate | None":
        """`settings` is tokenizer_config.json. `override` is its path if a flag replaced it."""
        source: Any
        if override and (source := settings.get("chat_template")):
            path = override
        elif is_present(path := folder / "chat_template.jinja"):
            source = read_text(path)
        elif is_present(path := folder / "chat_template.json"):
            source = read_settings(path).get("chat_template")
        else:
            path, source = folder / "tokenizer_config.json", settings.get("chat_template")
        try:
            named = {"default": source}
            if isinstance(source, list):
                named = {entry["name"]: entry["template"] for entry in source}
            source, for_tools = named.get("default"), named.get("tool_use")
            if path != override and is_present(folder / TOOL_TEMPLATE):
                if source:
                    cls(source, special_tokens)  # Compiled alone, so an error names its file.
                path = folder / TOOL_TEMPLATE
                for_tools = read_text(path)
            return cls(source, special_tokens, for_tools) if source else None
        except (jinja2.TemplateError, KeyError, TypeError, RecursionError) as error:
            raise StartupError(f"{path}: the chat template is broken: {error}") from None

    @classmethod
    def from_file(cls, path: Path, special_tokens: dict[str, str]) -> "ChatTemplate":
        if not (source := read_text(path)).strip():
            raise StartupError(f"{path}: the chat template is empty")
        try:
            return cls(source, special_tokens)
        except (jinja2.TemplateError, RecursionError) as error:
            raise StartupError(f"{path}: the chat template is broken: {error}") from None

    def render(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], for_tools: bool
    ) -> str:
        """Raises whatever the template does."""
        template = self._for_tools if for_tools else self._plain
        return _bounded(template.generate({"documents": None, **variables, "messages": messages}))
