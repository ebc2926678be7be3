"""`bad_words`, `allowed_token_ids`, `thinking_token_budget`, and a checkpoint's sampling defaults.

They share a scripted model that reasons for ever, on a server that drafts and has a small cache.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from support import models
from support.server import Server, wait_for

CHAT = [{"role": "user", "content": "a"}]
TEMPLATE = (
    "{% for m in messages %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}{go}"
    "{% if enable_thinking is false %}<think></think>{% elif begun %}<think>{% endif %}{% endif %}"
)
CHAINS = [["{go}", "<think>", "hm", "hm"], ["</think>", "Yes", "!", "</s>"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer = models.scripted(folder, CHAINS)
    tokenizer.add_tokens(["{go}", "<think>", "hm", "Yes"])
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"do_sample": True, "top_k": 1, "temperature": "warm"}
    (folder / "generation_config.json").write_text(json.dumps(settings), "utf-8-sig")
    return folder


@pytest.fixture(scope="module")
def thinker(folder):
    with Server.serve(folder, "--kv-cache-tokens=256", "--speculate=4") as running:
        yield running


def chat(server, **fields):
    status, reply = server.http("/v1/chat/completions", {"messages": CHAT} | fields)
    assert status == 200, reply
    message = reply["choices"][0]["message"]
    return message.get("reasoning", ""), message["content"]


def complete(server, **fields):
    body = {"prompt": "a", "return_token_ids": True} | fields
    status, reply = server.http("/v1/completions", body)
    assert status == 200, reply
    return reply["choices"][0]


def varies(generate):
    """After a token that is in no script, all tokens are equally likely."""
    return len({generate(seed) for seed in range(4)}) > 1


def test_the_checkpoints_defaults_apply_only_on_v1_and_only_to_unset_fields(thinker):
    prefill = {"continue_final_message": True, "max_tokens": 4}
    assert not varies(lambda seed: complete(thinker, seed=seed)["text"])
    assert not varies(lambda seed: chat(thinker, seed=seed, **prefill))
    assert varies(lambda seed: complete(thinker, seed=seed, top_k=-1)["text"])
    assert varies(lambda seed: thinker.client.generate("a", seed=seed, max_tokens=8).text)

    def tgi(seed):
        parameters = {"do_sample": True, "seed": seed, "max_new_tokens": 8}
        return str(thinker.http("/generate", {"inputs": "a", "parameters": parameters})[1])

    assert varies(tgi)
    assert "ignoring `temperature`" in thinker.log and "checkpoint's top_k=1" in thinker.log


def test_a_flag_turns_the_checkpoints_defaults_off(folder):
    with Server.serve(folder, "--ignore-generation-config") as server:
        assert varies(lambda seed: complete(server, seed=seed)["text"])


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("budget", [0, 1, 30])
def test_reasoning_is_closed_once_its_budget_is_spent(thinker, budget, begun):
    reply = chat(thinker, thinking_token_budget=budget, chat_template_kwargs={"begun": begun})
    assert reply == ("hm" * budget, "Yes!")


def test_reasoning_without_a_budget_and_without_effort(thinker):
    assert chat(thinker, thinking_token_budget=-1, max_tokens=40) == ("hm" * 39, "")
    assert chat(thinker, reasoning_effort="none") == ("", "Yes!")
    assert chat(thinker, reasoning_effort="none", thinking_token_budget=0) == ("", "Yes!")


def test_a_budget_works_with_a_grammar_bans_and_min_tokens(thinker):
    budget = {"thinking_token_budget": 3}
    assert chat(thinker, guided_choice=["No"], **budget) == ("hmhmhm", "No")
    assert chat(thinker, bad_words=["</think>"], **budget) == ("hmhmhm", "Yes!")
    reasoning, answer = chat(thinker, min_tokens=12, max_tokens=12, top_k=0, seed=1, **budget)
    assert reasoning == "hmhmhm" and answer.startswith("Yes!") and answer != "Yes!"


def test_a_bad_word_is_banned_at_its_last_token(server, tiny):
    encode = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json")).encode
    (q,), (z,), (the,) = (encode(word).ids for word in ("Q", "Z", " the"))
    fields = {"temperature": 0, "max_tokens": 6, "prompt": "QQ"}
    biased = fields | {"logit_bias": {q: 100, z: 50}}
    assert complete(server, **biased)["text"] == "QQQQQQ"
    # The prompt's own letters do not count.
    assert complete(server, bad_words=["QQQ"], **biased)["text"] == "QQZQQZ"
    assert complete(server, bad_words=["Q"], **biased)["text"] == "ZZZZZZ"
    spaced = fields | {"logit_bias": {the: 100, z: 50}}
    assert complete(server, bad_words=["the"], **spaced)["text"] == "ZZZZZZ"
    assert complete(server, bad_words=["QQ"], guided_regex="[QZ]{4}", **biased)["text"] == "QZQZ"


def test_only_allowed_tokens_are_sampled(server, tiny):
    encode = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json")).encode
    ids = encode("QZ7").ids
    fields = {"allowed_token_ids": ids, "seed": 1, "max_tokens": 60}
    assert set(complete(server, **fields)["token_ids"]) == set(ids)
    matched = complete(server, guided_regex="[A-Z]{20}", **fields)
    assert re.fullmatch("[QZ]{20}", matched["text"]) and matched["finish_reason"] == "stop"
    for more, param in [
        ({"guided_regex": "7a"}, "allowed_token_ids"),
        ({"bad_words": list("QZ7")}, "bad_words"),
    ]:
        status, reply = server.http("/v1/completions", {"prompt": "a"} | fields | more)
        assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize("crash", [False, pytest.param(True, marks=pytest.mark.full)])
def test_filters_survive_preemption_and_recovery_beside_drafts(thinker, crash):
    def ask(index):
        if index % 3 == 0:
            return chat(thinker, thinking_token_budget=150)
        if index % 3 == 1:
            return chat(thinker, max_tokens=150)  # It repeats itself, so it drafts.
        return chat(thinker, bad_words=["hmhmhm"], max_tokens=150, top_k=0, seed=index)

    alone = list(map(ask, range(6)))
    assert alone[0] == ("hm" * 150, "Yes!")
    assert alone[2][0].startswith("hmhm") and "hmhmhm" not in alone[2][0]
    before = thinker.load
    with ThreadPoolExecutor(18) as pool:
        together = pool.map(ask, [*range(6)] * 3)
        if crash:
            wait_for(lambda: thinker.load.preemptions > before.preemptions)
            thinker.shards()[0].kill()
        assert list(together) == alone * 3
    assert thinker.load.preemptions > before.preemptions
    assert thinker.load.recoveries == before.recoveries + crash
