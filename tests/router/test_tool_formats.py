"""Each format's parser, on replies that are split into deltas at any position."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.core.errors import RequestError
from shardline_router.core.request import Chat, Request, Tool
from shardline_router.generation.output_format import OutputFormat
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.tools import FORMATS

KINDS = {"q": {"type": "string"}, "n": {"type": "integer"}, "zip": {"type": ["string", "null"]}}
TOOLS = [Tool("find", parameters={"properties": KINDS}), Tool("now")]
ARGUMENTS = {"q": 'a "}" </x> \\ é', "n": 2}
A = json.dumps(ARGUMENTS, ensure_ascii=False)
BOTH = [("find", ARGUMENTS), ("now", {})]

# Each case has the format, the prompt's end, the reply, and the expected text, reasoning and calls.
CASES = [
    ("hermes", "", f'<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{{"name": "find", "arguments": {A}}}\n</tool_call>\n<tool_call>{{"name": "now"}}</tool_call>\n', "Wait.", "Hm.", BOTH),
    ("hermes", "<think>\n", f'Hm</think><tool_call>{{"arguments": {A}, "name": "find"}}</tool_call>', "", "Hm", BOTH[:1]),
    ("hermes", "", f'<tool_call>{{"name": "find", "arguments": {json.dumps(A)}}}', "", "", BOTH[:1]),
    ("hermes", "", " a < b <think> <tool_call> no </tool_call> <tool ", " a < b <think> <tool_call> no </tool_call> <tool ", "", []),
    ("hermes", "", '<tool_call>{"name": 3}</tool_call>', '<tool_call>{"name": 3}</tool_call>', "", []),
    ("hermes", "</think>\n", "<think>a</think>", "<think>a</think>", "", []),
    ("llama3", "", f'<|python_tag|>{{"type": "function", "name": "find", "parameters": {A}}}; {{"name": "now", "parameters": {{}}}}', "", "", BOTH),
    ("llama3", "", ' {"name": "Ann", "age": 3} is she', ' {"name": "Ann", "age": 3} is she', "", []),
    ("mistral", "", f'[TOOL_CALLS] [{{"name": "find", "arguments": {A}, "id": "x"}}, {{"name": "now", "arguments": {{}}}}]', "", "", BOTH),
    ("mistral", "", f"So.[TOOL_CALLS]find[CALL_ID]abc[ARGS]{A}[TOOL_CALLS]now{{}}", "So.", "", BOTH),
    ("minimax-m2", "<think>\n", f'Hm.\n</think>\n\n<minimax:tool_call>\n<invoke name="find">\n<parameter name="q">{ARGUMENTS["q"]}</parameter>\n<parameter name="n">2</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>', "", "Hm.", BOTH),
    ("minimax-m2", "", '<minimax:tool_call><invoke name="find"><parameter name="zip">123</parameter><parameter name="q">4</parameter><parameter name="x">[1]</parameter></invoke>', "", "", [("find", {"zip": "123", "q": "4", "x": [1]})]),
    ("minimax-m2", "", "<minimax:tool_call> no", "<minimax:tool_call> no", "", []),
    ("gpt-oss", "<|start|>assistant", f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.find <|constrain|>json<|message|>{A}", "", "Hm.", BOTH[:1]),
    ("gpt-oss", "<|start|>assistant", " to=functions.now<|channel|>commentary json<|message|>{}", "", "", BOTH[1:]),
    ("gpt-oss", "<|start|>assistant", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.", "Four.", "Hm.", []),
]  # fmt: skip


def split(format, prompt, deltas, **options):
    tokenizer = SimpleNamespace(
        tool_format=FORMATS[format]("</think>"), find_special_tokens=lambda _: {}
    )
    splitter = OutputFormat(Request(Chat([], tools=TOOLS, **options)), prompt, tokenizer).splitter()
    found = [splitter.push(delta, i == len(deltas) - 1) for i, delta in enumerate(deltas)]
    calls = merge_tool_calls(SimpleNamespace(calls=result[2]) for result in found)
    return "".join(result[0] for result in found), "".join(result[1] for result in found), calls


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_reply_splits_the_same_however_it_is_cut(case):
    format, prompt, reply, *wanted = case
    for deltas in [list(reply), *([reply[:at], reply[at:]] for at in range(len(reply) + 1))]:
        text, reasoning, calls = split(format, prompt, deltas)
        assert [text, reasoning, [(c.name, json.loads(c.arguments)) for c in calls]] == wanted
        assert len({call.id for call in calls}) == len(calls)


@given(st.sampled_from(CASES), st.sampled_from(CASES), st.data())
def test_a_mangled_reply_splits_the_same_however_it_is_cut(one, other, data):
    start, end = (data.draw(st.integers(0, len(case[2]))) for case in (one, other))
    reply = one[2][:start] + other[2][end:]
    whole, by_character = (split(*one[:2], deltas) for deltas in ([reply], [*reply, ""]))
    assert whole[:2] == by_character[:2]
    assert [c[1::2] for c in whole[2]] == [c[1::2] for c in by_character[2]]


def test_parallel_calls_and_separate_reasoning_can_be_turned_off():
    format, prompt, reply, *_ = CASES[0]
    text, reasoning, calls = split(
        format, prompt, [reply], parallel_tool_calls=False, separate_reasoning=False
    )
    assert (text, reasoning) == ("<think>\nHm.\n</think>\n\nWait.", "")
    assert [json.loads(call.arguments) for call in calls] == [ARGUMENTS]


def test_a_template_that_knows_no_tools_gets_them_as_text():
    call = {"function": {"name": "now", "arguments": {}}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    template = ChatTemplate("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}", {})
    first, called, answered = (
        template.render(Chat(messages, tools=TOOLS))
        .replace("[assistant]", "[user]")
        .split("[user]")[1:]
    )
    assert '"name": "find"' in first and first.endswith("When?")
    assert [call.name for call in split("hermes", "", [called])[2]] == ["now", "now"]
    assert "one" in answered and "two" in answered


def test_indenting_a_deep_schema_stops_at_the_limit():
    deep = json.loads("[" * 150 + ",".join("0" * 10**6) + "]" * 150)
    chat = Chat([{"role": "user", "content": ""}], tools=[Tool("f", parameters={"a": deep})])
    with pytest.raises(RequestError, match="passed 8388608 characters"):
        ChatTemplate("{{ tools | tojson(indent=4) | length }}", {}).render(chat)
