"""The /v1 routes' sampling rules, and the fields and routes that come from vLLM and llama.cpp."""

import json
import re
import secrets

import grpc
import jsonschema
import openai
import pytest
import transformers
from openai.types.chat import ChatCompletion

from shardline import ShardlineError
from shardline_proto import generation_pb2 as pb
from support import agents, oracle

CHAT = [{"role": "user", "content": "Hello"}]
CHATS, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BOTH = pytest.mark.parametrize("path", [COMPLETIONS, CHATS])
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y"]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name}} for name in agents.CALLS]


def body_for(path, **fields):
    return ({"messages": CHAT} if path == CHATS else {"prompt": "Hello"}) | fields


def ask(server, path, **fields):
    status, reply = server.http(path, body_for(path, **{"max_tokens": 12} | fields))
    assert status == 200, reply
    return reply


def text(server, path, **fields):
    choice = ask(server, path, **fields)["choices"][0]
    return choice["message"]["content"] if path == CHATS else choice["text"]


def refusal(server, path, **fields):
    status, reply = server.http(path, body_for(path, **fields))
    assert status == reply["error"]["code"] == 400, reply
    return reply["error"]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@BOTH
def test_a_seed_of_minus_one_is_random(server, path):
    assert len({text(server, path, seed=-1, ignore_eos=True) for _ in range(3)}) == 3


@BOTH
def test_a_top_p_of_zero_is_greedy(server, path):
    assert text(server, path, top_p=0) == text(server, path, temperature=0)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("limit", [-1, 32000, 2**53])
def test_a_chats_token_limit_is_a_ceiling(server, name, limit):
    messages = [{"role": "user", "content": "\0" * 4060}]
    reply = ask(server, CHATS, messages=messages, ignore_eos=True, **{name: limit})
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        4096,
        "length",
    )


def test_a_completion_may_ask_for_the_rest_of_the_context(server):
    reply = ask(server, COMPLETIONS, prompt="\0" * 4060, max_tokens=-1, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 4096


@pytest.mark.parametrize("length", [4096, 50_000, 3 << 20], ids=["exact", "counted", "huge"])
def test_every_prompt_that_is_too_long_says_so_in_the_words_that_clients_know(server, length):
    errors = [
        refusal(server, COMPLETIONS, prompt="~" * length),
        refusal(server, CHATS, messages=[{"role": "user", "content": "~" * length}], stream=True),
        refusal(server, COMPLETIONS, prompt="~" * 4090, max_tokens=10),
    ]
    assert [error["param"] for error in errors] == ["prompt", "messages", "max_tokens"]
    tgi = server.http("/generate", {"inputs": "~" * length})[1]["error"]
    for message in [tgi, *(error["message"] for error in errors)]:
        assert "context_length_exceeded" in message and "prompt is too long" in message
    assert "too long" not in refusal(server, COMPLETIONS, max_tokens=5000)["message"]


def test_a_refusal_names_the_list_of_prompts_and_the_one_at_fault(server):
    def grpc_refusal(prompts):
        with pytest.raises(ShardlineError) as caught:
            server.client.generate(pb.Inputs(inputs=[{"prompt": p} for p in prompts]), max_tokens=1)
        assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
        return caught.value.message

    assert grpc_refusal(["a"] * 129).startswith("`inputs` has 129 prompts")
    assert re.match(r"`inputs\b.*\b2\b.* has 5000 tokens", grpc_refusal(["a", "a", "~" * 5000]))
    assert refusal(server, COMPLETIONS, prompt=["a"] * 129)["param"] == "prompt"
    assert refusal(server, COMPLETIONS, best_of=129)["param"] == "best_of"
    for prompts in (["a", "~" * 5000], ["a", "~" * 50_000], ["a", ""], [[5], [400]]):
        message = refusal(server, COMPLETIONS, prompt=prompts, n=2)["message"]
        assert message.startswith("`prompt` at index 1 ")


def test_one_model_is_described(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        assert "/" in server.model and [api.models.retrieve(server.model)] == api.models.list().data
        with pytest.raises(openai.NotFoundError):
            api.models.retrieve("other")
    assert server.http("/v1/models/") == server.http("/v1/models")


def test_a_chat_has_openais_refusal_keys_and_counts_its_reasoning(agent):
    reply = ask(agent, CHATS, logprobs=True)
    ChatCompletion.model_validate(reply)
    (choice,) = reply["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    assert choice["message"]["reasoning"] == agents.ANSWER_REASONING
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 1}
    hidden = ask(agent, CHATS, include_reasoning=False)["choices"][0]["message"]
    assert hidden == {"role": "assistant", "refusal": None, "content": agents.ANSWER}


@pytest.mark.parametrize(
    "past",
    [
        {"content": "No.", "reasoning": "Why"},
        {"content": [{"type": "refusal", "refusal": "No."}], "reasoning_content": "Why"},
        {"content": None, "refusal": "No.", "reasoning": "Why", "reasoning_content": "Why"},
    ],
)
def test_a_history_keeps_refusals_and_reasoning(agent, past):
    messages = [*CHAT, {"role": "assistant"} | past, *CHAT]
    prompt = agent.http("/chat_tokenize", {"messages": messages})[1]["templated_text"]
    assert "<think>Why</think>No." in prompt


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(agent):
    def reply(mode, *allowed):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        return ask(agent, CHATS, tools=TOOLS, tool_choice=choice, max_tokens=200, temperature=0)

    def called(reply):
        calls = reply["choices"][0]["message"].get("tool_calls", [])
        return {call["function"]["name"] for call in calls}

    # Left to itself, the model calls the first tool.
    free, forced = reply("auto", *TOOLS[:2]), reply("required", TOOLS[1])
    assert (called(free), called(forced)) == ({"get_weather"}, {"exec_command"})
    assert free["usage"]["prompt_tokens"] == forced["usage"]["prompt_tokens"]
    assert "get_weather" not in called(reply("auto", TOOLS[1]))
    for allowed in ({"tools": [{"function": {"name": "b"}}]}, {"mode": "required", "tools": []}):
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        assert refusal(agent, CHATS, tools=TOOLS, tool_choice=choice)["param"] == "tool_choice"


def test_a_strict_tool_is_enforced_though_the_model_chose_it(agent):
    schema = SCHEMA | {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"function": {"name": "get_weather", "parameters": schema, "strict": True}}
    message = ask(agent, CHATS, tools=[tool], max_tokens=400, seed=1)["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}


@BOTH
def test_only_requests_with_the_same_salt_share_the_cache(server, path):
    prompt = secrets.token_hex(40)
    given = {"messages": [{"role": "user", "content": prompt}], "prompt": prompt, "max_tokens": 1}
    usages = [
        ask(server, path, cache_salt=salt, **given)["usage"] for salt in ("a", "b", None, "a", None)
    ]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert hits[:3] == [0, 0, 0] and hits[3] == hits[4] >= 48


def test_truncate_prompt_tokens(server, tokenizer):
    prompt = "the list of all the names " * 900
    ids = tokenizer.encode(prompt)
    short = ask(server, COMPLETIONS, prompt=prompt, truncate_prompt_tokens=9, echo=True, seed=1)
    reply = text(server, COMPLETIONS, prompt=ids[-9:], seed=1)
    assert short["choices"][0]["text"] == tokenizer.decode(ids[-9:]) + reply
    messages = [{"role": "user", "content": prompt}]
    fitted = ask(server, CHATS, messages=messages, truncate_prompt_tokens=-1)
    assert fitted["usage"]["prompt_tokens"] == 4096 - 12


@BOTH
def test_prompt_logprobs(server, tiny, tokenizer, path):
    tops = {"logprobs": True, "top_logprobs": 1} if path == CHATS else {"logprobs": 1}
    reply = ask(server, path, prompt_logprobs=3, return_token_ids=True, temperature=0, **tops)
    choice = reply["choices"][0]
    holder = reply if path == CHATS else choice
    ids, (first, *entries) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    truth = oracle.logprobs(oracle.cached(tiny), ids)
    assert first is None
    for id, entry, logprob in zip(ids[1:], entries, truth, strict=True):
        assert entry[str(id)]["logprob"] == pytest.approx(float(logprob), abs=0.02)
        assert entry[str(id)]["decoded_token"] == tokenizer.decode([id])
        ranked = sorted(entry.values(), key=lambda listed: -listed["logprob"])
        assert [listed["rank"] for listed in ranked] in ([1, 2, 3], [1, 2, 3, None])
    # The reply's own tokens list only as many as were asked for them.
    if path == CHATS:
        assert {len(token["top_logprobs"]) for token in choice["logprobs"]["content"]} == {1}
    else:
        assert list(map(len, choice["logprobs"]["top_logprobs"])) == [1] * len(choice["token_ids"])


@BOTH
def test_token_ids_streamed_or_not(server, tokenizer, path):
    fields = {"return_token_ids": True, "seed": 3, "ignore_eos": True, "max_tokens": 12, "n": 2}
    whole = ask(server, path, **fields)
    events = server.fetch(path, body_for(path, stream=True, **fields))[2].split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    for index, choice in enumerate(whole["choices"]):
        deltas = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert [id for delta in deltas for id in delta.get("token_ids", [])] == choice["token_ids"]
        if path == COMPLETIONS:
            prompts = [delta.get("prompt_token_ids") for delta in (choice, *deltas)]
            assert prompts == [tokenizer.encode("Hello")] * 2 + [None] * 11
    if path == CHATS:
        truth = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == truth
    named = ask(
        server, path, logprobs=path == CHATS or 0, return_tokens_as_token_ids=True, **fields
    )
    logprobs = named["choices"][0]["logprobs"]
    names = logprobs.get("tokens") or [entry["token"] for entry in logprobs["content"]]
    assert names == [f"token_id:{id}" for id in whole["choices"][0]["token_ids"]]


@BOTH
@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": r'root ::= "{\"a\": \"" [xy] "\"}"'},
        {"json_schema": SCHEMA, "grammar": ""},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
    ],
)
def test_llama_cpps_constraints(server, path, fields):
    jsonschema.validate(json.loads(text(server, path, max_tokens=200, seed=1, **fields)), SCHEMA)


def test_llama_cpps_names_for_other_fields(server):
    fields = {"max_tokens": None, "temperature": 0, "ignore_eos": True, "logit_bias": {"50": 4}}
    theirs = text(server, COMPLETIONS, n_predict=30, repeat_penalty=9.0, **fields)
    fields["max_tokens"] = 30
    assert theirs == text(server, COMPLETIONS, repetition_penalty=9.0, **fields)
    assert theirs != text(server, COMPLETIONS, **fields)


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("mirostat", 0, 2),
        ("dry_multiplier", 0.0, 0.8),
        ("xtc_probability", 0, 0.5),
        ("top_n_sigma", -1, 1),
        ("min_keep", 1, "many"),
        ("samplers", [], ["top_k"]),
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("use_beam_search", False, True),
        ("truncation_side", "left", "right"),
        ("chat_template", None, "{{ messages }}"),
        ("logprob_token_ids", None, [5]),
        ("modalities", ["text"], ["text", "audio"]),
        ("web_search_options", None, {}),
        ("echo", False, True),
    ],
)
def test_a_known_field_that_is_not_honoured_is_refused_unless_it_is_off(server, name, off, on):
    assert refusal(server, CHATS, **{name: on})["param"] == name
    assert text(server, CHATS, seed=1, **{name: off}) == text(server, CHATS, seed=1)


@BOTH
@pytest.mark.parametrize(
    ("param", "fields"),
    [
        *(("allowed_token_ids", {"allowed_token_ids": ids}) for ids in ([], [400], [-1], "a")),
        *(("bad_words", {"bad_words": w}) for w in ([""], [" "], ["a" * 129], ["a"] * 1025)),
        *(("prompt_logprobs", {"prompt_logprobs": count}) for count in (-1, 21)),
        ("prompt_logprobs", {"prompt_logprobs": 0, "stream": True}),
        ("cache_salt", {"cache_salt": "a" * 1025}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
        ("grammar", {"grammar": "root ::= ("}),
        ("json_schema", {"json_schema": {}, "grammar": 'root ::= "a"'}),
        ("response_format", {"response_format": {"type": "text", "schema": {}}}),
        ("repeat_last_n", {"repeat_penalty": 1.1, "repeat_last_n": 64}),
        ("structured_outputs.structural_tag", {"structured_outputs": {"structural_tag": "{}"}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_value_is_named(server, path, param, fields):
    assert refusal(server, path, **fields)["param"] == param


def test_vllms_tokenizer_routes(server, tokenizer):
    prompt = "é the list</s>"
    ids = tokenizer.encode(prompt)
    assert server.http("/tokenize", {"prompt": prompt})[1] == {
        "count": len(ids), "max_model_len": 4096, "tokens": ids, "token_strs": None,
    }  # fmt: skip
    assert server.http("/detokenize", {"tokens": ids})[1] == {"prompt": prompt}
    chat = server.http("/tokenize", {"messages": CHAT, "return_token_strs": True})[1]
    truth = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert (chat["tokens"], "".join(chat["token_strs"])) == (tokenizer.encode(truth), truth)
    assert server.http("/tokenizer_info")[1] == {
        "eos_token": "</s>", "bos_token": "<s>", "chat_template": tokenizer.chat_template,
        "vocab_size": 400,
    }  # fmt: skip
    for path, body, param in [
        ("/detokenize", {"tokens": [400]}, "tokens"),
        ("/detokenize", {"tokens": [5] * 300_000}, "tokens"),
        ("/tokenize", {"prompt": 3}, "prompt"),
    ]:
        status, reply = server.http(path, body)
        assert (status, reply["error"]["param"]) == (400, param)
    assert server.http("/tokenize", {})[0] == 422


def test_tokenize_adds_a_bos_unless_it_is_told_not_to(agent):
    added, bare = (
        agent.http("/tokenize", {"prompt": "a b", "add_special_tokens": add})[1]["tokens"]
        for add in (None, False)
    )
    assert added == [0, *bare]
    assert agent.http("/detokenize", {"tokens": bare})[1] == {"prompt": "a b"}
