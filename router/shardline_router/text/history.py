"""Rewrites a chat into one that its template shows whole, so that nothing is dropped in silence.

Each step leaves earlier turns as they were in the request before, which keeps the prefix cache.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools.format import ToolFormat
from shardline_router.text.traits import Message, Traits

# Small models are sensitive to this wording. A `--full` test checks it on a real one.
_INSTRUCTION = """You have access to the following tools:
<tools>
{tools}
</tools>

To use a tool, write a call with the tool's name and a value for each argument, in exactly this \
format:
{example}
Once a tool has returned its result, or if no tool is needed, answer the user in plain words."""
_AFTER_RESULTS = "If that is enough, reply to me in plain words, without a tool call."


def adapt(
    messages: Sequence[Message], tools: list[dict[str, Any]], traits: Traits, format: ToolFormat
) -> list[Message]:
    """`tools` are the definitions that the template will not get as a variable."""
    turns = _pair_results(messages, traits)
    if not traits.writes_calls:
        turns = _calls_as_text(turns, format, inline_reasoning=traits.reasoning_key is None)
    else:
        if not traits.several_calls:
            turns = list(_one_call_at_a_time(turns))
        turns = list(_text_apart_from_calls(turns, traits))
    if not traits.results:
        turns = _results_as_user_turns(turns)
    if tools:
        turns = _with_tools(turns, tools, traits, format)
    turns = _place_system_messages(turns, traits)
    if not traits.repeated_roles:
        turns = _alternate(turns)
    if not traits.user_after_results:
        turns = list(_answer_results(turns))
    return list(map(traits.dress, turns))


def _pair_results(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Gives calls ids that the template takes, and each result its call's id and name."""
    turns, unanswered, number = [], list[tuple[str, str, str]](), 0
    seen: set[str] = set()
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered, renamed = [], []
            for call in calls:
                given, function = call.get("id", ""), call["function"]
                # Some clients repeat their ids in every turn, which confuses some templates.
                id = traits.ids.spell("" if given in seen else given, function["name"], number)
                seen.add(given)
                if not isinstance(arguments := function["arguments"], dict):
                    arguments = {"arguments": arguments}  # as when `max_tokens` cut the call short
                renamed.append(call | {"id": id, "function": function | {"arguments": arguments}})
                unanswered.append((given, id, function["name"]))
                number += 1
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool":
            given = message.get("tool_call_id", "")
            matching = [entry for entry in unanswered if entry[0] == given] or unanswered
            if matching:
                unanswered.remove(entry := matching[0])
                message = {"name": entry[2]} | message | {"tool_call_id": entry[1]}
            else:
                id = traits.ids.spell(given, str(message.get("name", "tool")), number)
                message = message | {"tool_call_id": id}
        elif (
            message["role"] == "assistant" and not message["content"] and not traits.repeated_roles
        ):
            message = message | {"content": " "}  # Strict templates refuse an empty reply.
        turns.append(message)
    return turns


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _calls_as_text(
    turns: list[Message], format: ToolFormat, inline_reasoning: bool
) -> list[Message]:
    last_question = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    written = []
    for at, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            text = "\n".join(filter(None, [turn["content"], format.write(pairs)]))
            # As templates do, keep only the reasoning of the tool loop that is still running.
            reasoning, marks = turn.get("reasoning_content"), format.reasoning
            if reasoning and marks and inline_reasoning and at > last_question:
                text = f"{marks.open}{reasoning}{marks.close}\n{text}"
            turn = _without(turn, "tool_calls") | {"content": text}
        written.append(turn)
    return written


def _one_call_at_a_time(turns: list[Message]) -> Iterator[Message]:
    """Puts each call in a turn of its own, with its result after it."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = []
        while at < len(turns) and turns[at]["role"] == "tool":
            results.append(turns[at])
            at += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
            if own := next((r for r in results if r["tool_call_id"] == call["id"]), None):
                results.remove(own)
                yield own
        yield from results


def _text_apart_from_calls(turns: list[Message], traits: Traits) -> Iterator[Message]:
    said = ""  # text that only the next message can carry
    for turn in turns:
        if said:
            turn, said = turn | {"content": f"(You said: {said})\n{turn['content']}"}, ""
        if turn.get("tool_calls") and (text := turn["content"]):
            if not traits.text_with_calls:
                if traits.text_before_calls:
                    yield {"role": "assistant", "content": text}
                else:
                    said = text
                turn = turn | {"content": ""}
            elif not traits.text_with_reasoning and (reasoning := turn.get("reasoning_content")):
                turn = _without(turn, "reasoning_content", "reasoning", "thinking")
                turn["content"] = f"{reasoning}\n\n{text}"
        yield turn


def _results_as_user_turns(turns: list[Message]) -> list[Message]:
    """Small models echo tags around a result, but answer a plain sentence."""
    groups: list[list[Message]] = []
    for turn in turns:
        if turn["role"] == "tool" and groups and groups[-1][0]["role"] == "tool":
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [
        {"role": "user", "content": "\n".join([*map(_result_sentence, group), "", _AFTER_RESULTS])}
        if group[0]["role"] == "tool"
        else group[0]
        for group in groups
    ]


def _result_sentence(result: Message) -> str:
    name = f" {result['name']}" if "name" in result else ""
    return f"The tool{name} returned: {result['content']}"


def _with_tools(
    turns: list[Message], tools: list[dict[str, Any]], traits: Traits, format: ToolFormat
) -> list[Message]:
    has_system = turns[0]["role"] == "system"
    system = turns[0] if has_system else {"role": "system", "content": ""}
    if traits.tools_in_system:
        system = system | {"tools": dumps([tool["function"] for tool in tools])}
    else:
        example = format.write([("tool_name", {"argument": "value"})])
        listed = "\n".join(map(dumps, tools))
        system = _joined([system, {"content": _INSTRUCTION.format(tools=listed, example=example)}])
    return [system, *turns[has_system:]]


def _joined(turns: Sequence[Message]) -> Message:
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}


def _place_system_messages(turns: list[Message], traits: Traits) -> list[Message]:
    """Those that the template has no place for become a user's text, where they are."""
    count = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    leading, rest = turns[:count], turns[count:]
    if not traits.later_system:
        leading = [_joined(leading)] if leading else []
        rest = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in rest]
    questions = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
    if leading and not traits.first_system:
        at = 0
    elif leading and questions and rest[-1]["role"] == "tool" and not traits.system_before_results:
        at = questions[-1]
    else:
        return leading + rest
    joins_question = at in questions
    moved = _joined(leading + rest[at : at + joins_question]) | {"role": "user"}
    return [*rest[:at], moved, *rest[at + joins_question :]]


def _alternate(turns: list[Message]) -> list[Message]:
    """Joins neighbours with one role, and makes the user speak first."""
    groups: list[list[Message]] = []
    for turn in turns:
        plain = turn["role"] in ("user", "assistant") and not turn.get("tool_calls")
        previous = groups[-1][-1] if groups else {"role": "system"}
        if plain and turn["role"] == previous["role"] and not previous.get("tool_calls"):
            groups[-1].append(turn)
            continue
        if turn["role"] == "assistant" and previous["role"] == "system":
            groups.append([{"role": "user", "content": " "}])
        groups.append([turn])
    return list(map(_joined, groups))


def _answer_results(turns: list[Message]) -> Iterator[Message]:
    """Some templates want the assistant's turn between a tool's and a user's."""
    previous: Message = {}
    for turn in turns:
        if turn["role"] == "user" and (
            previous.get("role") == "tool" or previous.get("tool_calls")
        ):
            yield {"role": "assistant", "content": " "}
        yield (previous := turn)
