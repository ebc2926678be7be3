"""Parsing replies in the named formats, and what a chat becomes before its template sees it."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from shardline_router.core.errors import RequestError
from shardline_router.core.reply import text_of
from shardline_router.core.request import Chat, Tool, ToolChoice, chat_message
from shardline_router.text.tools import FORMATS
from support import templates

PLAIN = "{# </think> #}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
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
    ("hermes", "", "<think>a</think>\n</think>\nb", "b", "a", []),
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
    ("hermes", "", f'<tool_call>[{{"name": "find", "arguments": {A}}}, {{"name": "now"}}]</tool_call>', "", "", BOTH),
    ("qwen3-coder", "", "<function=find>\n<parameter=q>\n a </parameter> b\n\n</parameter>\n<parameter=zip>None</parameter>\n</function>\nDone.", "Done.", "", [("find", {"q": " a </parameter> b\n", "zip": None})]),
    ("qwen3-coder", "", "Use <function=other> or <tool_call>.", "Use <function=other> or <tool_call>.", "", []),
    ("lfm2", "", "<|tool_call_start|>[find(q='it\\'s \\u00e9\\n', n=-2.5e3, x=(True, {'a': None},)), now()]<|tool_call_end|>Wait.", "Wait.", "", [("find", {"q": "it's é\n", "n": -2500, "x": [True, {"a": None}]}), ("now", {})]),
    ("phi4-mini", "", f'<|tool_call|>[{{"name": "find", "arguments": {A}}}]<|/tool_call|>', "", "", BOTH[:1]),
    ("granite", "", f'<|tool_call|>[{{"arguments": {A}, "name": "find"}}, {{"name": "now"}}]', "", "", BOTH),
]  # fmt: skip
USER = {"role": "user", "content": "When?"}


def split(format, prompt, deltas, **options):
    chat = Chat([USER], tools=TOOLS, **options)
    return templates.split(
        templates.load(PLAIN + "{# [ARGS] #}", False, format), chat, deltas, prompt
    )


def sorted_out(parts):
    calls = [entry for entry in templates.summary(parts) if not isinstance(entry[1], str)]
    return [text_of(parts, "text"), text_of(parts, "reasoning"), calls]


def test_every_named_format_has_a_case():
    assert {case[0] for case in CASES} == set(FORMATS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_reply_splits_the_same_however_it_is_cut(case):
    format, prompt, reply, *wanted = case
    for deltas in templates.every_split(reply):
        parts = split(format, prompt, deltas)
        assert sorted_out(parts) == wanted
        assert len({part.id for part in parts if part.id}) == len(wanted[2])


@given(st.sampled_from(CASES), st.sampled_from(CASES), st.data())
def test_a_mangled_reply_splits_the_same_however_it_is_cut(one, other, data):
    start, end = (data.draw(st.integers(0, len(case[2]))) for case in (one, other))
    reply = one[2][:start] + other[2][end:]
    whole, by_character = (split(*one[:2], deltas) for deltas in ([reply], [*reply, ""]))
    assert [p._replace(id=None) for p in whole] == [p._replace(id=None) for p in by_character]


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def having(**properties):
    return {"properties": properties}


def tagged(value):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


def forced_arguments(format, schema, reply):
    """None if the grammar refuses the reply."""
    tokenizer = templates.load(PLAIN, False, format)
    chat = Chat([USER], tools=[Tool("f", parameters=schema)], tool_choice=ToolChoice.REQUIRED)
    if not templates.accepts(tokenizer, chat, reply):
        return None
    return templates.split(tokenizer, chat, list(reply))[0].text


@pytest.mark.parametrize(("schema", "written", "parsed"), [
    (having(a={"type": "number"}), "1e999", "1e999"),
    pytest.param(having(a=INTEGER), "1" * 4400, "1" * 4400, id="long"),
    ({"allOf": [having(a=STRING), having(b=STRING)]}, "123", '"123"'),
    (having(b={"anyOf": [STRING, INTEGER]}, a={"$ref": "#/properties/b/anyOf/0"}), "123", '"123"'),
    (having(a={"allOf": [STRING, {"title": "A"}]}), "123", None),
    (having(a={"allOf": [STRING, {"title": "A"}]}), '"123"', '"123"'),
    ({"anyOf": [having(a=STRING, b=STRING) | {"required": ["b"]}, having(a=INTEGER)]}, "123", "123"),
])  # fmt: skip
def test_a_forced_bare_value_keeps_its_type(schema, written, parsed):
    found = forced_arguments("qwen3-coder", schema, tagged(written))
    assert found == (parsed and f'{{"a": {parsed}}}')


def test_a_quote_in_a_value_with_no_schema_does_not_hide_the_next_argument():
    reply = tagged('"\n</parameter>\n<parameter=b>\n"')
    found = forced_arguments("qwen3-coder", having(a={}, b=STRING), reply)
    assert json.loads(found) == {"a": '"', "b": '"'}


def test_a_key_that_is_no_word_is_quoted_or_refused():
    schema, reply = (
        having(**{"a> b": STRING}),
        """<|tool_call_start|>[f("a> b"='x')]<|tool_call_end|>""",
    )
    assert forced_arguments("lfm2", schema, reply) == '{"a> b": "x"}'
    with pytest.raises(RequestError, match="with the key"):
        forced_arguments("qwen3-coder", schema, "")


def test_a_recursive_nullable_definition_is_written_once():
    node = {"type": ["object", "null"]} | having(**{key: {"$ref": "#/$defs/n"} for key in "abcdef"})
    schema = having(a={"$ref": "#/$defs/n"}) | {"$defs": {"n": node}}
    reply = "<|tool_call_start|>[f(a={'b': null})]<|tool_call_end|>"
    assert forced_arguments("lfm2", schema, reply) == '{"a": {"b": null}}'


@pytest.mark.parametrize("arguments", ['{"n": 1e999}', '{"n": True}'])
def test_arguments_before_the_name_are_passed_as_written(arguments):
    (part,) = split("hermes", "", [f'<tool_call>{{"arguments": {arguments}, "name": "find"}}'])
    assert part.text == arguments


@pytest.mark.parametrize("start", ["</think>", " <think></think>", "<think></think></think>"])
def test_reasoning_marks_do_not_let_a_bad_call_past_a_strict_tool(start):
    chat = Chat([USER], tools=[Tool("f", strict=True)])
    reply = start + '{"name": "f", "arguments": {"z": 1}}'
    assert not templates.accepts(templates.load(PLAIN, False, "hermes"), chat, reply)


@pytest.mark.parametrize(("format", "reply"), [
    ("hermes", '<tool_call>{\\"'), ("mistral", '[TOOL_CALLS]{"id":['), ("qwen3-coder", tagged(1)[:-12]),
])  # fmt: skip
def test_false_starts_and_circular_schemas_take_little_time(format, reply):
    tool = Tool("f", parameters=having(a={"anyOf": [{"$ref": "#/properties/a"}] * 10_000}))
    tokenizer, start = templates.load(PLAIN + "{# [ARGS] #}", False, format), time.process_time()
    repeats = 10 if format == "qwen3-coder" else 4000
    assert templates.split(tokenizer, Chat([USER], tools=[tool]), [reply * repeats], "")
    assert time.process_time() - start < 2


def test_parts_keep_their_order():
    call = '<tool_call>{"name": "now"}</tool_call>'
    assert templates.summary(split("hermes", "", [f"<think>a</think>b{call}c{call}"])) == [
        ("reasoning", "a"), ("text", "b"), ("now", {}), ("text", "c"), ("now", {}),
    ]  # fmt: skip


def test_parallel_calls_and_separate_reasoning_can_be_turned_off():
    format, prompt, reply, *_ = CASES[0]
    parts = split(format, prompt, [reply], parallel_tool_calls=False, separate_reasoning=False)
    assert sorted_out(parts) == ["<think>\nHm.\n</think>\n\nWait.", "", BOTH[:1]]


def test_reasoning_that_stays_in_the_text_has_no_calls():
    call = '{"name": "now", "parameters": {}}'
    thought = f"<think><|python_tag|>{call}</think>"
    parts = split("llama3", "", [thought + call], separate_reasoning=False)
    assert templates.summary(parts) == [("text", thought), ("now", {})]


def history(*ids):
    calls = [(id, "now", {}) for id in ids]
    results = [chat_message("tool", f"Result {at}.", [], None, id) for at, id in enumerate(ids)]
    return [USER, chat_message("assistant", "", calls, None, None), *results]


def test_a_template_that_knows_no_tools_gets_them_as_text():
    prompt = templates.load(PLAIN).template.render(Chat(history("a", "b"), tools=TOOLS))
    tools, _, called, results, _ = prompt.replace("[assistant]", "[user]").split("[user]")
    assert tools.startswith("[system]") and '"name": "find"' in tools
    assert sorted_out(split("hermes", "", [called]))[2] == [("now", {})] * 2
    assert results.startswith("The tool now returned: Result 0.\nThe tool now returned: Result 1.")


def test_calls_that_cannot_be_parsed_give_a_warning_and_the_text_fallback(caplog):
    odd = PLAIN.replace(
        "\n",
        "{% for c in m.tool_calls %}{{ c.function.arguments.values() | join }} -> {{ c.function.name }}{% endfor %}",
    )
    tokenizer = templates.load("{{ tools }}" + odd)
    assert "cannot be parsed" in caplog.text
    prompt = tokenizer.template.render(Chat(history("a"), tools=TOOLS))
    assert '<tool_call>\n{"name": "now"' in prompt and "-> now" not in prompt


def test_a_role_that_the_template_drops_is_refused():
    picky = "{% for m in messages if m.role in ('user', 'critic') %}{{ m.content }}{% endfor %}"
    template = templates.load(picky).template
    assert template.render(Chat([USER, {"role": "critic", "content": "No."}])) == "When?No."
    with pytest.raises(RequestError, match="'function', which the template drops"):
        template.render(Chat([USER, {"role": "function", "content": "No."}]))


def test_a_schema_that_breaks_the_template_is_shown_as_text():
    typed = "{% for t in tools or [] %}{{ t.function.description }}{% for p in t.function.parameters.properties.values() %}{{ 'a ' + p.type }}{% endfor %}{% endfor %}"
    assert '"zip"' in templates.load(typed + PLAIN).template.render(Chat([USER], tools=TOOLS))


@pytest.mark.parametrize("prefill", ["<", "[", "a", "t]", "When?", "It is "])
def test_a_prefill_is_the_end_of_the_prompt(prefill):
    template = templates.load(PLAIN.replace("\n", "<end>[a]When?")).template
    chat = Chat([USER, {"role": "assistant", "content": prefill}], continue_final_message=True)
    assert template.render(chat) == f"[user]When?<end>[a]When?[assistant]{prefill}"


@pytest.mark.parametrize("opening", ["", "<think>", "<think>\n\n</think>\n\n"])
@pytest.mark.parametrize(
    "last", [{"content": "<think>\nFirst I"}, {"content": "", "reasoning_content": "First I"}]
)
def test_a_prefill_of_reasoning_goes_on_as_reasoning(opening, last):
    tokenizer = templates.load(PLAIN.replace("'[assistant]'", repr("[assistant]" + opening)))
    chat = Chat([USER, {"role": "assistant"} | last], continue_final_message=True)
    assert tokenizer.template.render(chat).endswith("[assistant]<think>First I")
    parts = templates.split(tokenizer, chat, [" look.</think>Noon."])
    assert templates.summary(parts) == [("reasoning", " look."), ("text", "Noon.")]


def test_thinking_sets_the_templates_own_switch():
    template = templates.load(PLAIN + "{{ 'on' if thinking else 'off' }}").template
    assert [template.render(Chat([USER], thinking=on))[-2:] for on in (True, False)] == ["on", "ff"]


THINKING = {"open": "<plan>", "close": "</plan>"}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# Each has the `tool_calls` field of a response template, and a reply.
DESCRIBED = [
    ({"open": "<use>", "close": "</use>", "content": "json", "transform": {"type": "function", "function": "{content}"}}, '<use>{"name": "find", "arguments": {"q": "é", "n": 2}}</use>'),
    ({"open": "<use>", "close": "</use>", "content": "json", "transform_each": True, "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{input}"}}}, '<use>[{"tool": "find", "input": {"q": "é", "n": 2}}]</use>'),
    ({"open_pattern": r"<use>\s*<tool=(?P<name>[^>\s]+)>", "close_pattern": r"</tool>\s*</use>", "content": "xml-inline", "content_args": {"tag_pattern": r"<arg=(?P<key>\w+)>(?P<value>.*?)</arg>", "value_parser": {"name": "json", "args": {"allow_non_json": True}}}, "transform": NAMED}, "<use>\n<tool=find><arg=q>é</arg>\n<arg=n>2</arg></tool></use>"),
    ({"open_pattern": r"<\|use>call:(?P<name>\w+)", "close": "<use|>", "content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}, "transform": NAMED}, "<|use>call:find{q:<q>é<q>,n:2}<use|>"),
    ({"open": "<use>", "close": "</use>", "content": "python-call-list", "transform_each": True, "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}}, "<use>[find(q='é', n=2)]</use>"),
]  # fmt: skip


@pytest.mark.parametrize(("field", "call"), DESCRIBED)
def test_a_response_template_parses_as_in_transformers(field, call):
    repeats = {"repeats": "transform_each" not in field}
    fields = {"thinking": THINKING, "tool_calls": field | repeats, "content": {"close": "</s>"}}
    described = {"start_anchor": "[assistant]", "fields": fields}
    tokenizer = templates.load(PLAIN, False, None, json.dumps({"response_template": described}))
    reply = f"<plan>Hm.</plan>Wait.{call}"
    truth = parse_response(reply, described, prefix="[assistant]")
    calls = [tuple(entry["function"].values()) for entry in truth["tool_calls"]]
    assert calls == [("find", {"q": "é", "n": 2})]
    for deltas in templates.every_split(reply):
        parts = templates.split(tokenizer, Chat([USER], tools=TOOLS), deltas)
        assert sorted_out(parts) == [truth["content"], truth["thinking"], calls]
    forced = Chat([USER], tools=TOOLS, tool_choice=ToolChoice.REQUIRED)
    parts = templates.split(tokenizer, forced, [templates.random_reply(tokenizer, forced, 0)])
    assert sorted_out(parts)[2]


@pytest.mark.parametrize("described", [[1], {"fields": {"tool_calls": {"open_pattern": "(a+)+b"}}}])
def test_a_response_template_that_cannot_be_used_gives_a_warning(described, caplog):
    tokenizer = templates.load(PLAIN, False, None, json.dumps({"response_template": described}))
    assert "`response_template` is not used" in caplog.text
    assert tokenizer.tool_format.name == "hermes"


def test_indenting_a_deep_schema_stops_at_the_limit():
    deep = json.loads("[" * 150 + ",".join("0" * 10**6) + "]" * 150)
    chat = Chat([USER], variables={"deep": deep})
    with pytest.raises(RequestError, match="passed 8388608 characters"):
        templates.load("{{ (deep or 0) | tojson(indent=4) | length }}").template.render(chat)
