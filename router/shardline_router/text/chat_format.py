"""Turns a chat into a model's prompt, and knows the format of the model's reply."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

from shardline_router.core.errors import RequestError, excerpt, invalid
from shardline_router.core.limits import MAX_MESSAGES
from shardline_router.core.request import Chat, ToolChoice
from shardline_router.text import history, image_marks, traits
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.tools.choosing import Hints, Samples, choose_format
from shardline_router.text.tools.format import ReasoningState
from shardline_router.text.traits import IdStyle, Message, Prober

_ROLES = {"system", "user", "assistant", "tool"}
_PREFILL_END = "shardline-prefill-ends-here"

log = logging.getLogger(__name__)


class Rendered(NamedTuple):
    text: str
    image_order: list[int]  # for each placeholder in the text, an index into `Chat.images`


class ChatFormat:
    """A chat template, and what probing it showed. Its methods may run on any thread."""

    def __init__(self, template: ChatTemplate, hints: Hints | None = None) -> None:
        hints = hints or Hints()
        self._template, self.source = template, template.source
        self._plain = self._with_tools = Prober(functools.partial(template.render, for_tools=False))
        if template.has_tool_variant:
            self._with_tools = Prober(functools.partial(template.render, for_tools=True))
        self.traits = found = self._with_tools.traits
        self.tool_format, parsed = choose_format(template.source, _samples(self._with_tools), hints)
        self.tool_format.short_ids = (
            found.ids is IdStyle.SHORT or self.tool_format.name == "mistral"
        )
        if "tool_calls" in template.source and not parsed and not hints.name:
            log.warning(
                "the chat template writes tool calls in a form that cannot be parsed, so tools and "
                "calls are written as text, in the %s format; --tool-format chooses another",
                self.tool_format.name,
            )
            if self._with_tools.prompt():  # Otherwise no probe rendered, so nothing is known.
                found.writes_calls = found.tools_variable = found.results = False

    def render(self, chat: Chat) -> str:
        return self.render_with_images(chat).text

    def render_with_images(self, chat: Chat) -> Rendered:
        if not 0 < len(chat.messages) <= MAX_MESSAGES:
            raise invalid("messages", f"must have 1 to {MAX_MESSAGES} entries")
        messages = image_marks.as_marks(chat.messages) if chat.images else chat.messages
        if not chat.continue_final_message:
            return self._render(chat, messages, chat.add_generation_prompt is not False)
        if chat.add_generation_prompt:
            raise invalid("continue_final_message", "needs `add_generation_prompt` false or unset")
        *earlier, last = messages
        if earlier and (reasoning := self.prefilled_reasoning(chat)) is not None:
            text, order = self._render(chat, earlier, True)
            return Rendered(self._open_reasoning(text) + reasoning, order)
        marked = last | {"content": f"{last['content']}{_PREFILL_END} "}
        text, order = self._render(chat, [*earlier, marked], False)
        text, found, rest = text.rpartition(_PREFILL_END)
        if not (found and last["content"].strip()):
            raise invalid(
                "continue_final_message", "needs a last message whose text the template keeps"
            )
        # The end is trimmed if the template trims it.
        return Rendered(text if rest.startswith(" ") else text.rstrip(), order)

    def prefilled_reasoning(self, chat: Chat) -> str | None:
        """The reasoning so far, if the reply is to go on with it."""
        last, marks = chat.messages[-1], self.tool_format.reasoning
        if not (marks and chat.continue_final_message and last["role"] == "assistant"):
            return None
        if not isinstance(last["content"], str):
            return None
        opened, closed = (last["content"].rfind(mark.strip()) for mark in marks)
        if opened > closed:
            return str(last["content"].rpartition(marks.open.strip())[2].lstrip("\n"))
        return None if last["content"] else last.get("reasoning_content")

    def _open_reasoning(self, prompt: str) -> str:
        marks = self.tool_format.reasoning
        assert marks
        state = self.tool_format.reasoning_state(prompt)
        if state is ReasoningState.BEGUN:
            return prompt
        if state is ReasoningState.NONE:  # The template has closed an empty section.
            prompt = prompt.rstrip().removesuffix(marks.close.strip()).rstrip()
            prompt = prompt.removesuffix(marks.open.strip())
        return prompt + marks.open

    def _render(self, chat: Chat, messages: list[Message], add_generation_prompt: bool) -> Rendered:
        tools = traits.tool_definitions(() if chat.tool_choice is ToolChoice.NONE else chat.tools)
        for_tools = bool(tools or chat.variables.get("tools"))
        prober = self._with_tools if for_tools else self._plain
        found = prober.traits
        variables: dict[str, Any] = {"tools": None}
        if chat.thinking is not None:
            variables |= dict.fromkeys(found.thinking_variables, chat.thinking)
        variables |= {**chat.variables, "add_generation_prompt": add_generation_prompt}

        if has_images := bool(chat.images):
            # Results that the template has no role for become the user's, images and all.
            shows = functools.cache(
                lambda role: (role == "tool" and not found.results) or prober.shows_images(role)
            )
            messages = image_marks.moved_to_user(messages, shows)

        def attempt(found: traits.Traits) -> Rendered:
            as_variable = {"tools": tools} if tools and found.tools_variable else {}
            adapted = history.adapt(messages, [] if as_variable else tools, found, self.tool_format)
            adapted, order = image_marks.as_parts(adapted) if has_images else (adapted, [])
            try:
                text = self._template.render(adapted, variables | as_variable, for_tools)
            except Exception as error:  # A template can fail in any way on unexpected values.
                reason = f"were refused by the chat template: {excerpt(str(error))}"
                raise invalid("messages", reason) from None
            return Rendered(text, order)

        try:
            rendered = attempt(found)
        except RequestError:
            if not (tools and found.tools_variable):
                raise
            # Templates that turn schemas into signatures fail on many valid ones.
            rendered = attempt(dataclasses.replace(found, tools_variable=False))
        for role in {message["role"] for message in messages} - _ROLES:
            if not prober.shows_role(role):
                raise invalid(
                    "messages", f"have the role {excerpt(role)}, which the template drops"
                )
        return rendered


def _samples(prober: Prober) -> Samples:
    def after_question(text: str) -> str:
        return text.rpartition(traits.QUESTION)[2]

    def around(text: str, word: str) -> tuple[str, str]:
        before, found, after = after_question(text).partition(word)
        return (before, after) if found else ("", "")

    found = prober.traits
    return Samples(
        after_question(prober.prompt()),
        around(prober.answered(), traits.ANSWER),
        around(prober.reasoned(), traits.THOUGHT),
        after_question(prober.called(1 + found.several_calls)) if found.writes_calls else "",
    )
