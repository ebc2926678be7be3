"""Delta-net, Mamba2, Gemma 4 and latent models through real servers: one reply under any load."""

import json
import random

import pytest

from support import adapters, families, models, oracle, speculation, traffic
from support.server import Server, wait_for
from support.speculation import SLOW_STEPS

PROMPT = random.Random(1).choices(range(2, 400), k=100)
NAMES = [*families.RECURRENT, "gemma4", "gemma4_moe", "deepseek_v3", "glm4_moe"]


def reply(server, prompt, **options):
    return server.client.generate(prompt, max_tokens=40, seed=3, ignore_eos=True, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(name=["qwen3_5_moe"])
def test_load_prefix_hits_preemption_drafts_and_a_crash_change_no_bit(tmp_path, name):
    truth = families.write(name, tmp_path)
    output = r".*\.out_proj" if name.startswith("lfm2") else r"(?!.*vis).*\.o_proj"
    adapted = adapters.lora(tmp_path, tmp_path / "a", target_modules=output)
    flags = ["--num-shard=2", "--max-batch-prefill-tokens=40", "--speculate=6"]
    flags += (
        "--kv-cache-tokens=256",
        "--max-total-tokens=200",
        f"--lora-adapters=a={tmp_path / 'a'}",
    )
    with (
        Server.serve(tmp_path, "--num-shard=2", "--no-prefix-caching", "--speculate=0") as plain,
        Server.serve(tmp_path, *flags, **SLOW_STEPS) as server,
    ):
        oracle.check(truth, PROMPT, oracle.through(plain.client)(PROMPT, 20), 0.01)
        speculation.check(plain, server, speculation.repetitive())

        first, again = reply(server, PROMPT), reply(server, PROMPT)
        assert first.tokens == again.tokens == reply(plain, PROMPT).tokens
        assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 96)

        requests, preemptions = traffic.requests(16, (40, 120)), server.load.preemptions
        alone = traffic.one_by_one(plain.client, requests)
        assert traffic.Streams(plain.client, requests).finish() == alone
        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: streams.tokens > 20)
        assert streams.finish() == alone and server.load.preemptions > preemptions

        oracle.check(adapted, PROMPT, oracle.through(server.client, model="a")(PROMPT, 10), 0.01)


# Like Qwen's, it opens the reasoning itself, and leaves it out of earlier turns if told to.
TEMPLATE = """
{%- for message in messages -%}
[{{ message.role }}]
{%- if message.role == 'user' %}{{ message.content }}
{%- elif messages[0].content.startswith('drop') %}{{ message.content.split('|')[1] }}
{%- else %}thinking: {{ message.content }}{% endif %}[end]
{%- endfor %}[assistant]thinking: {{ '' }}"""


def test_a_chat_on_a_delta_net_model_is_never_read_again(tmp_path):
    families.write("qwen3_5", tmp_path)
    # One token for each byte, so that a reply's text gives its tokens back.
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    vocab = {text: id for text, id in tokenizer["vocab"].items() if id < 258}
    models.edit_json(tmp_path / "tokenizer.json", model=tokenizer | {"vocab": vocab, "merges": []})
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    constraint = {"regex": r"[a-z]{70}\|[a-z]{70}"}
    with Server.serve(tmp_path) as server:
        for mode, answer_again in ("keep", 0), ("drop", 70):
            messages = []
            for turn in range(10):
                question = f"{mode} {turn}" + "?" * 3 * turn
                messages.append({"role": "user", "content": question})
                done = server.client.generate(messages, max_tokens=150, constraint=constraint)
                new_tokens = len(f"[end][user]{question}[end][assistant]thinking: ")
                computed = done.usage.prompt_tokens - done.usage.cached_tokens
                assert computed <= new_tokens + answer_again + 32, (mode, turn)
                messages.append({"role": "assistant", "content": done.text})
            assert done.usage.prompt_tokens > 1000
