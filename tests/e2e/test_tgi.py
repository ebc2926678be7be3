"""TGI's routes, as raw HTTP and through its clients."""

import contextlib
import json
import re

import huggingface_hub
import jsonschema
import pytest
import torch
import transformers

from support import oracle, schemas
from support.server import SLOW

PROMPT = "the target list is"
SCHEMA = schemas.closed(["a"], a=schemas.WORD)


def post(server, path, inputs=PROMPT, **parameters):
    """Returns the status, the headers, and the JSON body or a stream's events."""
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps({"inputs": inputs, "parameters": parameters}))
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.headers["content-type"] == "text/event-stream":
        return reply.status, reply.headers, [json.loads(e[6:]) for e in text.split("\n\n")[:-1]]
    return reply.status, reply.headers, json.loads(text)


def test_generate_and_its_stream(server):
    options = {"max_new_tokens": 7, "details": True, "top_n_tokens": 2}
    _, headers, whole = post(server, "/generate", **options)
    truth = server.client.generate(PROMPT, max_tokens=7, temperature=0)
    details, length = whole["details"], truth.usage.prompt_tokens
    assert whole["generated_text"] == truth.text
    assert [token["id"] for token in details["tokens"]] == [token.id for token in truth.tokens]
    ending = {"finish_reason": "length", "generated_tokens": 7, "seed": None}
    assert details.items() >= (ending | {"prefill": []}).items()
    assert (headers["x-prompt-tokens"], headers["x-generated-tokens"]) == (str(length), "7")
    assert float(headers["x-compute-time"]) > 0 and headers["x-time-per-token"].isdigit()
    parts = [int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference")]
    assert sum(parts) <= int(headers["x-total-time"])

    _, headers, events = post(server, "/generate_stream", **options)
    assert (headers["x-accel-buffering"], headers["x-compute-characters"]) == ("no", "18")
    assert [(e["index"], e["token"], e["top_tokens"]) for e in events] == list(
        zip(range(1, 8), details["tokens"], details["top_tokens"], strict=True)
    )
    assert [(e["generated_text"], e["details"]) for e in events] == [(None, None)] * 6 + [
        (truth.text, ending | {"input_length": length})
    ]


def test_logprobs_are_taken_after_penalties_and_filters(server, tiny):
    options = {"repetition_penalty": 1.3, "temperature": 0.7, "top_k": 3, "frequency_penalty": 2}
    reply = post(
        server, "/generate", max_new_tokens=8, details=True, top_n_tokens=5, seed=3, **options
    )
    details, ids = reply[2]["details"], [t.id for t in server.client.tokenize(PROMPT).tokens]
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        history = torch.tensor([ids])
        x = oracle.cached(tiny)(history).logits[:, -1]
        x = transformers.RepetitionPenaltyLogitsProcessor(1.3)(history, x)
        x -= 2 * history[0].bincount(minlength=400) / len(ids)
        truth = transformers.TopKLogitsWarper(3)(history, x / 0.7).log_softmax(-1)[0]
        assert len(top) == 3 and details["seed"] == 3
        for entry in (token, *top):
            assert entry["logprob"] == pytest.approx(truth[entry["id"]].item(), abs=0.02)
        ids.append(token["id"])


def test_defaults_for_sampling_and_for_returning_the_prompt(server):
    def texts(path, body):
        replies = [server.http(path, {"inputs": "x" * 4080} | body)[1] for _ in range(2)]
        return {(r[0] if isinstance(r, list) else r)["generated_text"] for r in replies}

    (greedy,) = texts("/generate", {"parameters": {}})
    assert len(texts("/generate", {})) == len(texts("/generate", {"parameters": {"top_p": 1}})) == 2
    assert texts("/generate", {"parameters": {"temperature": 1, "seed": None, "odd": 1}}) == {
        greedy
    }
    assert texts("/", {"parameters": {}}) == {"x" * 4080 + greedy}
    assert texts("/invocations", {"parameters": {"return_full_text": False}}) == {greedy}


def test_invocations_takes_openais_bodies_too(server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert server.http("/invocations", chat)[1]["object"] == "chat.completion"
    assert server.http("/invocations", {"prompt": "a"})[1]["object"] == "text_completion"
    assert server.http("/invocations", {"prompt": ""})[1]["error"]["param"] == "prompt"


def test_best_of_gives_the_highest_mean_logprob(server):
    reply = post(server, "/generate", best_of=2, do_sample=True, details=True, max_new_tokens=5)[2]
    best, (other,) = reply["details"], reply["details"]["best_of_sequences"]
    means = [sum(t["logprob"] for t in d["tokens"]) / len(d["tokens"]) for d in (best, other)]
    again = post(server, "/generate", do_sample=True, seed=other["seed"], max_new_tokens=5)[2]
    assert means[0] > means[1] and again["generated_text"] == other["generated_text"]


def test_truncate_and_max_new_tokens_past_the_context(server):
    ids = [token.id for token in server.client.tokenize(PROMPT).tokens]
    _, headers, reply = post(server, "/generate", truncate=2, max_new_tokens=4)
    truth = server.client.generate(ids[-2:], max_tokens=4, temperature=0)
    assert (headers["x-prompt-tokens"], reply["generated_text"]) == ("2", truth.text)
    grammar = {"type": "regex", "value": "ok"}
    assert post(server, "/generate", max_new_tokens=10**6, grammar=grammar)[0] == 200
    assert post(server, "/generate", "x" * 3500, max_new_tokens=10**6, grammar=grammar)[0] == 422


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json_object", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}},
    ],
)
def test_tgi_grammars_work_on_generate_and_on_the_openai_routes(server, grammar):
    reply = post(server, "/generate", grammar=grammar, do_sample=True, seed=1, details=True)[2]
    jsonschema.validate(json.loads(reply["generated_text"]), SCHEMA)
    assert reply["details"]["finish_reason"] == "eos_token"
    assert reply["details"]["tokens"][-1] == {
        "id": 1,
        "text": "</s>",
        "logprob": 0,
        "special": True,
    }
    body = {"prompt": "a", "model": "tgi", "response_format": grammar, "max_tokens": 300}
    jsonschema.validate(
        json.loads(server.http("/v1/completions", body)[1]["choices"][0]["text"]), SCHEMA
    )


@pytest.mark.parametrize(
    ("field", "parameters"),
    [
        ("inputs", {"inputs": ""}),
        ("inputs", {"inputs": "x" * 5000}),
        ("watermark", {"watermark": True}),
        ("temperature", {"temperature": float("inf")}),
        ("temperature", {"temperature": 0}),
        ("temperature", {"temperature": float("nan")}),
        ("top_k", {"top_k": 0}),
        ("max_new_tokens", {"max_new_tokens": 0}),
        ("best_of", {"best_of": 0}),
        ("top_p", {"top_p": 1.5}),
        ("stop", {"stop": list("abcde")}),
        ("top_n_tokens", {"top_n_tokens": 6}),
        ("best_of", {"best_of": 3, "do_sample": True}),
        ("best_of", {"best_of": 2}),
        ("seed", {"best_of": 2, "do_sample": True, "seed": 1}),
        ("truncate", {"truncate": 4096}),
        ("adapter_id", {"adapter_id": "unknown"}),
        ("grammar", {"grammar": {"type": "regex", "value": "("}}),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_refusal_is_a_422_or_a_streams_only_event(server, field, parameters):
    status, _, error = post(server, "/generate", **parameters)
    assert (status, error["error_type"]) == (422, "validation")
    assert error["error"].startswith(f"Input validation error: `{field}`")
    status, _, (event,) = post(server, "/generate_stream", **parameters)
    assert (status, event["error_type"]) == (200, "validation")


def test_other_errors(server):
    status, _, error = post(server, "/generate", temperature="hot")
    assert status == 422 and "parameters.temperature" in error["error"]
    assert "stream" in post(server, "/generate_stream", decoder_input_details=True)[2][0]["error"]
    assert server.http("/generate", b"{")[0] == 400
    chat = {"messages": [{"role": "judge", "content": "a"}]}
    assert server.http("/chat_tokenize", chat)[1]["error_type"] == "template_error"
    with contextlib.closing(server.client.stream("a", n=24, seed=SLOW, ignore_eos=True)) as batch:
        next(batch)
        status, _, error = post(server, "/generate")
        assert (status, error["error_type"]) == (429, "overloaded")
        assert post(server, "/generate_stream")[2] == [error]
    server.wait_idle()


def test_tokenize_gives_byte_offsets(server):
    text = "é the list"
    tokens = post(server, "/tokenize", text)[2]
    assert [t["id"] for t in tokens] == [t.id for t in server.client.tokenize(text).tokens]
    assert [(t["text"], t["start"], t["stop"]) for t in tokens[:3]] == [("é", 0, 2)] * 2 + [
        (" the", 2, 6)
    ]
    chat = [{"role": "user", "content": "a"}]
    reply, truth = (
        server.http("/chat_tokenize", {"messages": chat})[1],
        server.client.tokenize(chat),
    )
    assert reply["templated_text"] == truth.text
    assert [t["id"] for t in reply["tokenize_response"]] == [t.id for t in truth.tokens]


def test_info_and_health(server):
    wanted = {"model_id": server.model, "router": "text-generation-router", "max_best_of": 2}
    wanted |= {"max_stop_sequences": 4, "max_input_tokens": 4095, "max_total_tokens": 4096}
    assert server.http("/info")[1].items() >= wanted.items()
    assert [server.http(path) for path in ("/", "/ping", "/health")] == [(200, None)] * 3


def test_hugging_faces_inference_client(server):
    client = huggingface_hub.InferenceClient(server.url)
    truth = server.client.generate(PROMPT, max_tokens=6, temperature=0).text
    assert client.text_generation(PROMPT, max_new_tokens=6) == PROMPT + truth
    assert "".join(client.text_generation(PROMPT, max_new_tokens=6, stream=True)) == truth
    reply = client.text_generation(PROMPT, details=True, grammar={"type": "regex", "value": r"\d"})
    assert re.fullmatch(PROMPT + r"\d", reply.generated_text) and reply.details.tokens[-1].special
    with pytest.raises(huggingface_hub.errors.ValidationError, match="watermark"):
        client.text_generation(PROMPT, watermark=True)

    chat = [{"role": "user", "content": "a"}]
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    whole = client.chat_completion(chat, response_format=wanted, seed=1).choices[0].message.content
    jsonschema.validate(json.loads(whole), SCHEMA)
    chunks = client.chat_completion(chat, response_format=wanted, seed=1, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    message = (
        client.chat_completion(chat, tools=tools, tool_choice="required", seed=1).choices[0].message
    )
    jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), SCHEMA)
