"""Every published template: its own calls parse, forced ones validate, and no history is lost."""

import json
import os
import re

import jsonschema
import pytest

from shardline_router.core.request import Chat, Tool, ToolChoice, chat_message
from support import schemas, templates

# Templates of families that we load, which only llama.cpp's collection has.
MORE = ["MiniMax-M2", "ibm-granite-granite-4.0", "ibm-granite-granite-4.1", "LFM2.5-8B-A1B"]
MORE += ["NVIDIA-Nemotron-Nano-v2", "LFM3", "meetkai-functionary-medium-v3.1", "MiniMax-M1"]
# It assigns to attributes, which Jinja does not allow. transformers cannot render it either.
NOT_JINJA = {"MiroThinker"}
WRITES_NO_CALLS = {
    "HuggingFaceTB-SmolLM3-3B": "hermes", "LFM2-8B-A1B": "lfm2", "LFM2.5-Instruct": "hermes",
    "google-gemma-2-2b-it": "hermes", "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "microsoft-Phi-3.5-mini-instruct": "hermes", "microsoft-Phi-4-mini-instruct": "phi4-mini",
    "trl-gemma3": "hermes", "trl-idefics3": "hermes",
}  # fmt: skip
REASONS = {
    "ByteDance-Seed-OSS", "Cohere2MoE", "GLM-4.6", "GLM-5.2", "Kimi-K2-Thinking", "MiniMax-M2",
    "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "deepseek-ai-DeepSeek-V4", "google-gemma-4-31B-it",
    "mistralai-Ministral-3-14B-Reasoning-2512", "openai-gpt-oss-120b", "trl-lfm2_2_5",
}  # fmt: skip
NAMES = [n for n in templates.SHARED + MORE if n in templates.PUBLISHED and n not in NOT_JINJA]


def described(**schema):
    return schema | {"description": "It."}


STOP = schemas.closed(["at"], at={"type": "string"}, open={"type": "boolean"})
SCHEMA = schemas.closed(
    ["city", "days"],
    city=described(type="string"),
    days=described(type="integer", minimum=1, maximum=9),
    note=described(anyOf=[{"type": "string"}, {"type": "null"}]),
    rate=described(type="number", minimum=-3, maximum=3),
    stops=described(type="array", items=STOP),
    unit=described(type="string", enum=["C", "°F"]),
    wet=described(type="boolean"),
    zip=described(type="string"),
)
TOOLS = [Tool("plan_trip", "Plans a trip.", SCHEMA), Tool("plan", "Tells the time.")]
ARGUMENTS = {
    "city": 'São "Paulo" 東京,\n it\'s {a} <b>', "days": 3, "note": None, "rate": -1.5,
    "stops": [{"at": "é", "open": True}, {"at": ""}], "unit": "°F", "wet": False, "zip": "0777",
}  # fmt: skip
CALLS = [("plan_trip", ARGUMENTS), ("plan", {})]


def say(role, content, calls=(), reasoning=None, id=None):
    calls = [(f"call_{at}123456789abcdef", *call) for at, call in enumerate(calls)]
    return chat_message(role, content, calls, reasoning, id and f"call_{id[0]}123456789abcdef")


QUESTION = say("user", "Go?")


def own_reply(tokenizer, calls, reasoning=None):
    """Returns a prompt, and what the template writes after it for these calls."""

    def render(*more, prompt=False):
        return tokenizer.template.render(Chat([QUESTION, *more], prompt, tools=TOOLS))

    whole = render(say("assistant", "", calls, reasoning))
    start = len(os.path.commonprefix([whole, render(prompt=True)]))  # noqa: RUF071
    if whole.rfind("<", 0, start) > whole.rfind(">", 0, start):  # They part inside a tag.
        start = whole.rfind("<", 0, start)
    for opening in ("</think>", "<|CHATBOT_TOKEN|>"):  # These belong to the prompt.
        start += len(opening) * whole.startswith(opening, start)
    ending = render(say("assistant", "Done.")).rpartition("Done.")[2]
    ends = [*re.findall(r"<[^<>]+>|\[e~\[", ending), "<|call|>", "<|tool_response>", "<|eom_id|>"]
    last = whole.rindex(calls[-1][0])
    return whole[:start], whole[
        start : min([whole.find(end, last) for end in ends if end in whole[last:]], default=None)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_the_templates_own_calls_parse_at_every_split(name):
    tokenizer = templates.published(name, special=False)
    assert tokenizer.template.traits.writes_calls == (name not in WRITES_NO_CALLS)
    if name in WRITES_NO_CALLS:
        assert tokenizer.tool_format.name == WRITES_NO_CALLS[name]
    several = tokenizer.template.traits.several_calls
    calls = CALLS if several else CALLS[:1]
    prompt, reply = own_reply(tokenizer, calls)
    for deltas in templates.every_split(reply):
        parts = templates.split(tokenizer, Chat([QUESTION], tools=TOOLS), deltas, prompt)
        assert templates.summary(parts) == calls, reply


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_parses_back(name):
    tokenizer = templates.published(name)
    assert tokenizer.tool_format.reasoning or not re.search("r7b|Apriel|R1|SmolLM3|Apertus", name)
    chat = Chat([QUESTION], tools=TOOLS, thinking=True)
    prompt = tokenizer.template.render(chat)
    turn = say("assistant", "", CALLS[1:], "Hm, <so>.")
    whole = tokenizer.template.render(Chat([QUESTION, turn], False, tools=TOOLS, thinking=True))
    if "Hm, <so>." in whole and whole.startswith(prompt):
        parts = templates.split(tokenizer, chat, list(whole.removeprefix(prompt)))
        assert templates.summary(parts[:2]) == [("reasoning", "Hm, <so>."), CALLS[1]]
    else:
        assert name not in REASONS


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(special=[True])
def test_a_forced_call_validates_and_is_taken_back(name, special):
    tokenizer = templates.published(name, special)
    chat = Chat([QUESTION], tools=TOOLS, tool_choice=ToolChoice.REQUIRED)
    for seed in range(4):
        reply = templates.random_reply(tokenizer, chat, seed)
        parts = [p for p in templates.split(tokenizer, chat, [reply]) if p.kind != "reasoning"]
        assert parts and all(part.name for part in parts), reply
        for part in parts:
            schema = next(tool.schema for tool in TOOLS if tool.name == part.name)
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(part.text)), reply
        calls = [(part.id, part.name, part.text) for part in parts]
        results = [chat_message("tool", f"Got {p.number}.", [], None, p.id) for p in parts]
        past = [QUESTION, chat_message("assistant", "", calls, None, None), *results]
        prompt = tokenizer.template.render(Chat(past, tools=TOOLS))
        assert all(result["content"] in prompt for result in results)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(special=[False])
def test_a_strict_tool_allows_text_and_good_calls_only(name, special):
    tokenizer = templates.published(name, special)
    chat = Chat([QUESTION], tools=[TOOLS[0]._replace(strict=True), TOOLS[1]])
    good = ARGUMENTS | {"city": "Oslo", "unit": "C", "stops": [{"at": "x", "open": True}]}
    if name == "ByteDance-Seed-OSS":
        del good["stops"]  # Its template prints a list as Python does, and the grammar wants JSON.

    def accepted(call):
        prompt, reply = own_reply(tokenizer, [call] * (1 + tokenizer.template.traits.several_calls))
        return templates.accepts(tokenizer, chat, reply.rstrip(), prompt)

    assert accepted(("plan_trip", good)) and accepted(("plan", {"any": "thing"}))
    bad = [("plan_trip", good | {"days": 30}), ("plan_trip", {"days": 3}), ("plot", {})]
    assert not any(map(accepted, bad))
    channel = "<|channel|>final<|message|>" * (tokenizer.tool_format.name == "gpt-oss")
    assert templates.accepts(
        tokenizer, chat, channel + "No <need>, {thanks}.", "<|start|>assistant"
    )


@pytest.mark.parametrize("name", NAMES)
def test_nothing_in_a_history_is_dropped(name):
    tokenizer = templates.published(name)
    history = [
        say("developer", "Rule one."), say("system", "Rule two."), say("user", "First words."),
        say("user", "More words."), say("system", "Rule three."),
        say("assistant", "Looking.", CALLS, "Pondering."),
        say("tool", "Result two.", id="1"), say("tool", "Result one.", id="0"),
        say("user", "Interruption."), say("assistant", ""), say("user", "Again."),
        say("assistant", "", [("plan_trip", '{"city": "Cut sho')], "Last thought."),
        say("tool", "Result three."),
    ]  # fmt: skip
    for end in (5, 8, 9, 13):
        prompt = tokenizer.template.render(Chat(history[:end], tools=TOOLS, thinking=True))
        wanted = [message["content"] for message in history[:end]]
        if tokenizer.tool_format.name == "gpt-oss" and end == 13:
            wanted.remove("Looking.")  # It counts as reasoning, which goes once the turn is over.
        wanted += (
            ["Plans a trip.", "Tells the time."] + ["0777"] * (end > 5) + ["Cut sho"] * (end > 9)
        )
        assert [text for text in wanted if text not in prompt] == []
    reads_reasoning = re.search(
        r"""reasoning_content|\.thinking|'thinking'\]""", templates.PUBLISHED[name].read_text()
    )
    if reads_reasoning and not name.startswith(
        "Apriel"
    ):  # Apriel's has it only in the last message.
        assert "Last thought." in prompt
