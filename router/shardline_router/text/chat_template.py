"""Chat templates, in a sandbox, with the helpers that transformers gives them."""

import io
import json
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline_proto.checkpoint_files import TOOL_TEMPLATE, is_present
from shardline_router.core.errors import StartupError, excerpt, invalid
from shardline_router.core.limits import MAX_CHAT_CHARACTERS, MAX_MESSAGES
from shardline_router.core.request import Chat, ToolChoice
from shardline_router.text.files import read_settings, read_text
from shardline_router.text.tools.prompting import inline_tools


class _GenerationTag(Extension):
    """{% generation %} marks text for training; here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 - as jinja declares it

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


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
    """Renders a chat to a prompt. `for_tools` is a second template, for chats that have tools."""

    def __init__(
        self, source: str, special_tokens: dict[str, str], for_tools: str | None = None
    ) -> None:
        self.source = for_tools or source
        self._supports_tools = re.search(r"\btools\b", self.source) is not None
        environment = ImmutableSandboxedEnvironment(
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

    def render(self, chat: Chat) -> str:
        if not 0 < len(chat.messages) <= MAX_MESSAGES:
            raise invalid("messages", f"must have 1 to {MAX_MESSAGES} entries")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "needs `add_generation_prompt` false or unset")
        add_generation_prompt = (
            not chat.continue_final_message and chat.add_generation_prompt is not False
        )
        messages, tools = chat.messages, _tool_definitions(chat)
        variables = {"tools": None, "documents": None, **chat.variables}
        if not self._supports_tools and (tools or any(m.get("tool_calls") for m in messages)):
            messages = inline_tools(messages, tools)
        elif tools:
            variables["tools"] = tools
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            text = _bounded(
                (self._for_tools if variables["tools"] else self._plain).generate(variables)
            )
        except Exception as error:  # a template can fail in any way on values it did not expect
            raise invalid(
                "messages", f"were refused by the chat template: {excerpt(str(error))}"
            ) from None
        return (
            _cut_after(text, chat.messages[-1]["content"] or "")
            if chat.continue_final_message
            else text
        )


def _tool_definitions(chat: Chat) -> list[dict[str, Any]]:
    no_parameters = {"type": "object", "properties": {}}
    return [
        {
            "type": "function",
            "function": tool._asdict() | {"parameters": tool.parameters or no_parameters},
        }
        for tool in (() if chat.tool_choice is ToolChoice.NONE else chat.tools)
    ]


def _cut_after(text: str, content: str) -> str:
    """Drops what the template wrote after the last message, so the model continues that message."""
    start = text.rfind(content.strip())
    if start < 0 or not content.strip():
        raise invalid(
            "continue_final_message", "needs a last message whose text the template keeps"
        )
    # Trailing spaces stay unless the template trimmed them.
    kept = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
    return text[: start + len(kept)]
