"""Finds out what a chat template does with each part of a chat, by rendering small ones."""

import enum
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools import learning

Message: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Message], Mapping[str, Any]], str]  # messages and variables

QUESTION, ANSWER, THOUGHT = "probe_question", "probe_answer", "probe_thought"
_SYSTEM, _RESULT, _OTHER = "probe_system", "probe_result", "probe_other"
AS_PART = "content"  # as a reasoning key: reasoning is a part of the message's content


class IdStyle(enum.Enum):
    ANY = enum.auto()
    SHORT = enum.auto()  # Mistral's: nine letters and digits
    NUMBERED = enum.auto()  # Kimi's: `functions.NAME:NUMBER`

    def spell(self, id: str, name: str, number: int) -> str:
        if self is IdStyle.NUMBERED:
            return f"functions.{name}:{number}"
        if id and (self is IdStyle.ANY or (len(id) == 9 and id.isascii() and id.isalnum())):
            return id
        return hashlib.sha256(f"{id}{number}".encode()).hexdigest()[:9]


@dataclass
class Traits:
    """The defaults leave a chat as it is. Each other value makes `history.adapt` change it."""

    content_as_parts: bool = False
    first_system: bool = True
    later_system: bool = True
    system_before_results: bool = True  # Mistral Nemo has it only if the last turn is the user's.
    repeated_roles: bool = True
    tools_variable: bool = True
    tools_in_system: bool = False  # as a key of the system message, as Phi-4-mini has them
    writes_calls: bool = True
    arguments_as_text: bool = False
    no_content_is_none: bool = False
    ids: IdStyle = IdStyle.ANY
    several_calls: bool = True
    text_with_calls: bool = True
    text_before_calls: bool = True  # as a message of its own
    text_with_reasoning: bool = True  # in one message with calls
    results: bool = True
    user_after_results: bool = True
    reasoning_key: str | None = "reasoning_content"
    thinking_variables: Sequence[str] = ()

    def dress(self, message: Message) -> Message:
        """Gives one message's values the types that the template reads."""
        message = dict(message)
        if calls := message.get("tool_calls"):
            if self.arguments_as_text:
                message["tool_calls"] = [
                    call | {"function": f | {"arguments": dumps(f["arguments"])}}
                    for call in calls
                    for f in [call["function"]]
                ]
            if self.no_content_is_none and not message["content"]:
                message["content"] = None
        text, reasoning = message["content"], message.get("reasoning_content")
        if self.content_as_parts and isinstance(text, str):
            message["content"] = [{"type": "text", "text": text}]
        if reasoning and self.reasoning_key == AS_PART:
            thought = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thought, {"type": "text", "text": text or ""}]
        elif reasoning and self.reasoning_key:
            message[self.reasoning_key] = reasoning
        return message


def tool_definitions(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    empty = {"type": "object", "properties": {}}
    return [
        {
            "type": "function",
            "function": {"name": name, "description": text, "parameters": parameters or empty},
        }
        for name, text, parameters, _ in tools
    ]


def _say(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


_USER = _say("user", QUESTION)


class Prober:
    """Renders probe chats with one template. `traits` has what they showed."""

    def __init__(self, render: Render) -> None:
        self._render, self.traits = render, Traits()
        if self._find_content_type():
            self._probe_roles()
            self._probe_tools()
            self._probe_reasoning()

    def render(self, *messages: Message, prompt: bool = False, **variables: Any) -> str:
        """The text of a chat that has tools, or nothing if the template refuses it."""
        tools = tool_definitions(learning.TOOLS) if self.traits.tools_variable else None
        try:
            dressed = list(map(self.traits.dress, messages))
            return self._render(
                dressed, {"tools": tools, "add_generation_prompt": prompt} | variables
            )
        except Exception:  # A template can fail in any way.
            return ""

    def shows(self, *messages: Message, wanted: Sequence[str] | None = None) -> bool:
        """Whether the prompt has all the wanted texts, which default to the messages' contents."""
        text = self.render(*messages, prompt=messages[-1]["role"] != "assistant")
        wanted = [message["content"] for message in messages] if wanted is None else wanted
        return bool(text) and all(word in text for word in wanted)

    def answered(self) -> str:
        return self.render(_USER, _say("assistant", ANSWER))

    def called(self, count: int, **more: Any) -> str:
        return self.render(_USER, self._calls(count, **more))

    def prompt(self) -> str:
        return self.render(_USER, prompt=True)

    def shows_role(self, role: str) -> bool:
        return not self.render(_USER) or self.shows(_USER, _say(role, _OTHER))

    def shows_images(self, role: str) -> bool:
        """Whether an image in a message of this role leaves a trace, and the text stays too."""
        texts = [{"type": "text", "text": text} for text in (_OTHER, _RESULT)]

        def prompt(parts: list[dict[str, str]]) -> str:
            turn = (self._result() if role == "tool" else {"role": role}) | {"content": parts}
            if role == "system":
                return self.render(turn, _USER, prompt=True)
            if role == "tool":
                return self.render(_USER, self._calls(1), turn, prompt=True)
            return self.render(_USER, turn, _USER, prompt=True)

        text = prompt([texts[0], {"type": "image"}, texts[1]])
        prints_the_list = "'type'" in text.partition(_OTHER)[2] or '"image"' in text
        return _OTHER in text and _RESULT in text and text != prompt(texts) and not prints_the_list

    def _calls(self, count: int, content: str = "", **more: Any) -> Message:
        calls = [
            {"id": self._id(at), "type": "function", "function": {"name": name, "arguments": given}}
            for at, (name, given) in enumerate(learning.CALLS[:count])
        ]
        return _say("assistant", content, tool_calls=calls, **more)

    def _id(self, number: int) -> str:
        return self.traits.ids.spell(learning.IDS[number], learning.CALLS[number][0], number)

    def _result(self) -> Message:
        return _say("tool", _RESULT, tool_call_id=self._id(0), name=learning.NAME)

    def _find_content_type(self) -> bool:
        """Returns False if nothing shows a user's text. Nothing can be learned then."""
        for with_tools in (True, False):
            for as_parts in (False, True):
                self.traits = Traits(content_as_parts=as_parts, tools_variable=with_tools)
                if self.shows(_USER):
                    return True
        self.traits = Traits()
        return False

    def _probe_roles(self) -> None:
        traits, system, second = self.traits, _say("system", _SYSTEM), _say("system", _OTHER)
        traits.first_system = self.shows(system, _USER)
        traits.later_system = all(
            self.shows(*chat) for chat in [(system, _USER, second), (system, second, _USER)]
        )
        traits.repeated_roles = self.shows(_USER, _say("user", _OTHER))

    def _probe_tools(self) -> None:
        traits = self.traits
        traits.tools_variable = learning.NAME in self.prompt()
        if not traits.tools_variable:
            listing = _say("system", _SYSTEM, tools=learning.DESCRIPTION)
            traits.tools_in_system = self.shows(listing, _USER, wanted=[learning.DESCRIPTION])
        traits.writes_calls = self._find_call_types()
        turn = self._calls(1) if traits.writes_calls else _say("assistant", ANSWER)
        loop = _USER, turn, self._result()
        # Many templates print any role, although their models never saw a tool's.
        traits.results = (traits.writes_calls or traits.tools_variable) and self.shows(*loop)
        # Some pass a result off as the user's words, which makes a model take it for a question.
        if self.render(*loop) == self.render(_USER, turn, _say("user", _RESULT)):
            traits.results = False
        if traits.results:
            traits.system_before_results = self.shows(_say("system", _SYSTEM), *loop)
            traits.user_after_results = self.shows(*loop, _say("user", _OTHER))
        if traits.writes_calls:
            traits.several_calls = self._has_calls(2)
            both = self.called(1, content=ANSWER)
            traits.text_with_calls = ANSWER in both and learning.TEXT in both
            whole = _USER, _say("assistant", ANSWER), *loop[1:], _say("assistant", _OTHER)
            traits.text_before_calls = self.shows(*whole)

    def _find_call_types(self) -> bool:
        traits = self.traits
        for traits.ids in (IdStyle.ANY, IdStyle.NUMBERED):
            for traits.no_content_is_none in (False, True):
                for traits.arguments_as_text in (False, True):
                    if self._has_calls(1):
                        long_id = self._calls(1)
                        long_id["tool_calls"][0]["id"] = "call_0123456789abcdef"
                        if f"functions.{learning.NAME}:0" in self.called(1):
                            traits.ids = IdStyle.NUMBERED
                        elif not self.render(_USER, long_id):
                            traits.ids = IdStyle.SHORT
                        return True
        traits.ids, traits.no_content_is_none, traits.arguments_as_text = IdStyle.ANY, False, False
        return False

    def _has_calls(self, count: int) -> bool:
        reply = self.called(count).rpartition(QUESTION)[2]
        return learning.CALLS[count - 1][0] in reply and reply.count(learning.TEXT) >= count

    def reasoned(self) -> str:
        """A chat whose last turn shows its reasoning, or nothing."""
        turns = [_say("assistant", ANSWER), *[self._calls(1)] * self.traits.writes_calls]
        on = dict.fromkeys(self.traits.thinking_variables, True)
        texts = (self.render(_USER, turn | {"reasoning_content": THOUGHT}, **on) for turn in turns)
        return next((text for text in texts if THOUGHT in text), "")

    def _probe_reasoning(self) -> None:
        traits = self.traits
        traits.thinking_variables = [
            name
            for name in ("enable_thinking", "thinking")
            if len({self.render(_USER, prompt=True, **{name: on}) for on in (True, False)}) > 1
        ]
        for traits.reasoning_key in ("reasoning_content", "reasoning", "thinking", AS_PART, None):
            # A template that prints a list of parts as it is does not read them.
            if (text := self.reasoned()) and '"thinking"' not in text and "'thinking'" not in text:
                break
        if traits.writes_calls and traits.text_with_calls:
            both = self.called(1, content=ANSWER, reasoning_content=THOUGHT)
            traits.text_with_reasoning = bool(both)
