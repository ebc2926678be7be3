"""Tool calls and reasoning in each format, on a model with scripted output."""

import json

import jsonschema
import openai
import pytest

from shardline_proto import generation_pb2 as pb
from support import agents, models, schemas, tool_loops
from support.server import Process, Server

WEATHER = schemas.closed(
    ["city", "days"],
    city={"type": "string", "enum": ["Oslo", "São Paulo"]},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
)
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
SPECIAL = [
    "<think>", "</think>", "<tool_call>", "<|python_tag|>", "<|eom_id|>", "[TOOL_CALLS]", "[ARGS]",
    "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>",
]  # fmt: skip
ARGUMENTS = '{"city":"Oslo",', '"days":2}'
# For each format: the text that identifies its chat template, the end of the prompt, and the
# model's script, which starts with the prompt's last token.
FORMATS = {
    "hermes": ("<tool_call> </think>", "a hermes", [
        "▁hermes", "<think>", "Hm.", "</think>", "<tool_call>",
        '{"name":"weather","arguments":' + ARGUMENTS[0], ARGUMENTS[1] + "}</tool_",
        'call>\n<tool_call>{"name":"now"}</tool_call>', "</s>",
    ]),
    "llama3": ("ipython", "a llama", [
        "▁llama", "<|python_tag|>", '{"name":"weather","parameters":' + ARGUMENTS[0],
        ARGUMENTS[1] + '};{"name":"now"}', "<|eom_id|>",
    ]),
    "mistral": ("[TOOL_CALLS] [ARGS]", "a mistral", [
        "▁mistral", "[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS[0],
        ARGUMENTS[1] + "[TOOL_CALLS]now[ARGS]{}", "</s>",
    ]),
    "minimax-m2": ("<minimax:tool_call> </think>", "a<think>\n", [
        "<0x0A>", "Hm.\n", "</think>\n\n<minimax:", 'tool_call><invoke name="weather">',
        '<parameter name="city">Os', 'lo</parameter><parameter name="days">2</parameter>',
        '</invoke><invoke name="now"></invoke></minimax:tool_call>', "</s>",
    ]),
    "qwen3-coder": ("<function= </think>", "a qwen", [
        "▁qwen", "<think>Hm.</think>\n<tool_call>\n<function=weather>\n<parameter=city>\nO",
        "slo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n",
        "<tool_call>\n<function=now>\n</function>\n</tool_call>", "</s>",
    ]),
    "gpt-oss": ("<|channel|>", "a<|start|>assistant", [
        "assistant", "<|channel|>", "analysis", "<|message|>", "Hm", ".", "<|end|>", "<|start|>",
        "assistant to=functions.weather<|message|>" + ARGUMENTS[0], ARGUMENTS[1], "<|call|>",
    ]),
}  # fmt: skip
REASONING_FORMATS = ("hermes", "minimax-m2", "gpt-oss", "qwen3-coder")
# The last message ends the prompt, and so chooses the script.
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    tokenizer = models.scripted(folder, [chain for *_, chain in FORMATS.values()])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    with Process("shard", f"--model-id={folder}", f"--listen=unix:{folder}/s"):
        yield folder


@pytest.fixture(scope="module", params=FORMATS)
def server(request, shard):
    signature, ending, _ = FORMATS[request.param]
    template = shard / "other.jinja"
    template.write_text(f"{{# {signature} #}}\n" + TEMPLATE, "utf-8-sig", newline="\r\n")
    flags = f"--shards=unix:{shard}/s", f"--chat-template={template}"
    with Server("router", shard, *flags) as router:
        router.wait_ready()
        router.format, router.chat = request.param, [{"role": "user", "content": ending}]
        assert router.client.info().tool_format == request.param
        yield router


@pytest.fixture
def ask(server):
    """Returns text, reasoning, calls and finish reason, which must be the same when streamed."""

    def calls_of(message):
        return [
            (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()
        ]

    def run(**options):
        options |= {"model": "dummy", "messages": server.chat, "max_tokens": 2000}
        choice = api.chat.completions.create(**options).choices[0]
        with api.chat.completions.stream(**options) as stream:
            streamed = stream.get_final_completion().choices[0]
        for result in (choice, streamed):
            ids = [call.id for call in result.message.tool_calls or ()]
            assert len(set(ids)) == len(ids)
            assert server.format != "mistral" or all(len(id) == 9 for id in ids)
        one, other = (
            (m.content or "", getattr(m, "reasoning", ""), calls_of(m), result.finish_reason)
            for result in (choice, streamed)
            for m in [result.message]
        )
        assert one == other
        return one

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        yield run


def test_tool_choice_auto_parses_the_calls_and_the_reasoning(server, ask):
    calls = [("weather", {"city": "Oslo", "days": 2}), ("now", {})]
    calls = calls[:1] if server.format == "gpt-oss" else calls
    reasoning = "Hm." * (server.format in REASONING_FORMATS)
    assert ask(tools=TOOLS, temperature=0) == ("", reasoning, calls, "tool_calls")
    assert ask(tools=TOOLS, temperature=0, parallel_tool_calls=False)[2] == calls[:1]
    assert ask(tools=TOOLS, temperature=0, tool_choice="none")[2:] == ([], "stop")

    tools = [pb.Tool(name="weather", parameters_json=json.dumps(WEATHER)), pb.Tool(name="now")]
    chat = pb.Chat(messages=server.chat, tools=tools)
    reply = server.client.generate(chat, temperature=0)
    assert [(c.name, json.loads(c.arguments_json)) for c in reply.tool_calls] == calls
    assert (reply.reasoning, reply.finish_reason) == (reasoning, pb.FINISH_REASON_TOOL_CALLS)
    deltas = [c for m in server.client.stream(chat, temperature=0) for c in m.tool_calls]
    first = [delta for delta in deltas if delta.index == 0]
    assert [delta.name for delta in first] == ["weather"] + [""] * (len(first) - 1)
    assert len(first) > 1
    assert "".join(delta.arguments_json for delta in first) == reply.tool_calls[0].arguments_json


def test_a_required_or_named_call_fits_its_schema(server, ask):
    known = {"weather": WEATHER, "now": schemas.closed([])}
    flat = {"temperature": 50, "tools": TOOLS}  # so that only the grammar decides
    if server.format in REASONING_FORMATS:
        flat["logit_bias"] = {
            server.client.tokenize(end).tokens[-1].id: 100 for end in ("</think>", "<|end|>")
        }
        flat["temperature"] = 12
    for seed in range(3):
        text, _, calls, finish = ask(tool_choice="required", seed=seed, **flat)
        assert (text, finish) == ("", "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(arguments, known[name])
    named = {"type": "function", "function": {"name": "weather"}}
    *_, ((name, arguments),), finish = ask(tool_choice=named, seed=1, **flat)
    jsonschema.validate(arguments, WEATHER)
    assert (name, finish) == ("weather", "stop")
    chat = pb.Chat(messages=server.chat, tools=[pb.Tool(name="now")], required_tool="now")
    (call,) = server.client.generate(chat, logit_bias=flat.get("logit_bias", {})).tool_calls
    assert (call.name, json.loads(call.arguments_json)) == ("now", {})


def test_a_model_may_reason_before_a_structured_answer(server, ask):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": WEATHER}}
    end = server.client.tokenize("</think>").tokens[-1].id
    bias = {end: 30} if server.format == "minimax-m2" else {}
    text, reasoning, _, finish = ask(response_format=wanted, seed=0, logit_bias=bias)
    jsonschema.validate(json.loads(text), WEATHER)
    assert (reasoning, finish) == ("Hm." * (server.format in REASONING_FORMATS), "stop")


def test_the_template_sees_tools_and_past_calls(agent):
    call = {"id": "c1", "type": "function", "function": {"name": "now", "arguments": '{"a": 1}'}}
    past = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm."},
        {"role": "tool", "content": "noon", "tool_call_id": "c1"},
    ]
    text = agent.http("/chat_tokenize", {"messages": past, "tools": TOOLS[1:]})[1]["templated_text"]
    for part in ('[tool] {"name": "now"', '"arguments": {"a": 1}', "<think>Hm.</think>", "noon"):
        assert part in text
    past[1] = {"role": "assistant", "reasoning": "Hm."}
    past[1]["tool_calls"] = [{"id": "c1", "name": "now", "arguments_json": '{"a": 1}'}]
    assert agent.client.tokenize(pb.Chat(messages=past, tools=[pb.Tool(name="now")])).text == text


def chat(agent, *more, **body):
    messages = [{"role": "user", "content": "Weather?"}, *more]
    status, reply = agent.http("/v1/chat/completions", {"messages": messages, "seed": 1} | body)
    assert status == 200, reply
    return reply["choices"][0]["message"], reply["choices"][0]["finish_reason"]


def test_a_strict_tool_is_enforced_once_the_model_begins_a_call(agent):
    function = {
        "name": "get_weather",
        "parameters": schemas.closed(["city"], city={"const": "Oslo"}),
    }

    def arguments(**more):
        message, _ = chat(agent, tools=[{"function": function | more}], parallel_tool_calls=False)
        return json.loads(message["tool_calls"][0]["function"]["arguments"])

    assert arguments() == agents.CALLS["get_weather"]
    assert arguments(strict=True) == {"city": "Oslo"}
    unused = {"function": {"name": "other", "strict": True}}
    assert chat(agent, tools=[unused])[0]["content"] == agents.ANSWER


def test_stop_strings_apply_to_the_answer(agent):
    message, _ = chat(agent, stop=["all", "is sunny"])
    assert (message["reasoning"], message["content"]) == (agents.ANSWER_REASONING, "It ")
    tools = [{"function": {"name": "get_weather"}}]
    assert chat(agent, tools=tools, stop=["need", "Paulo"])[1] == "tool_calls"
    message, finish = chat(agent, stop="</think>")  # No answer has a mark, so this ends the reply.
    assert (message["reasoning"], message["content"], finish) == (
        agents.ANSWER_REASONING,
        "",
        "stop",
    )


def test_a_prefill_of_reasoning_goes_on_as_reasoning(agent):
    prefill = {"role": "assistant", "content": "<think>\nFirst It is"}
    message, _ = chat(agent, prefill, continue_final_message=True)
    assert (message["reasoning"], message["content"]) == (" sunny today.", "")


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("model", [models.SMOL_3B, models.SMOL_1700M])
def test_a_real_model_calls_the_right_tool_and_answers_from_its_result(model):
    with Server.serve(model, "--quantize=int8") as server:
        assert tool_loops.passed(server.url, reasons=model == models.SMOL_3B) >= 9
