"""Prefixes come back from host memory and from disk, and change no bit of a reply."""

import contextlib
import random
import signal

import psutil
import pytest

from shardline import Client
from support import adapters, families, speculation, traffic, vision
from support.image_files import data_url, saved
from support.server import Server, gone, wait_for

SMALL = "--kv-cache-tokens=512", "--max-total-tokens=400"
HOST = "--kv-offload-gb=0.05"
LENGTH, HIT = 200, 192
# A loaded machine can make one restore look slower than computing. The router retries within this.
ROUNDS = 9
# A lookup or a restore that takes a second or two is given up, and a loaded machine can pause one.
PATIENT = """
import sys
if "router" in sys.orig_argv:
    from shardline_router.replicas import offload
    from shardline_router.scheduling import estimates
    offload._LOOKUP_SECONDS = estimates._MIN_PATIENCE_SECONDS = 30
if "shard" in sys.orig_argv:
    from shardline_shard.offload import disk
    disk._LOOKUP_SECONDS = 30
"""


def prompt(seed):
    return random.Random(seed).choices(range(2, 400), k=LENGTH)


def ask(server, tokens, count=8, **options):
    """Returns the reply's tokens with their logprobs, and how much of the prompt was cached."""
    reply = server.client.generate(tokens, max_tokens=count, seed=3, ignore_eos=True, **options)
    return list(reply.tokens), reply.usage.cached_tokens


def total(server, name):
    return server.metrics()[f"shardline_{name}_total"]


def entries(folder):
    return set(folder.rglob("*.kv"))


def terminate(server):
    server.popen.send_signal(signal.SIGTERM)
    assert server.popen.wait(60) == 0


def check_eviction(server, expected):
    """Other prompts push the first out of the KV cache, and out of a pool of 48 snapshots."""
    assert ask(server, prompt(0)) == (expected, 0)
    for round in range(ROUNDS):
        for seed in range(26):
            ask(server, prompt(f"{round} {seed}")[:40], 1)
        before = total(server, "host_restored_tokens")
        reply, cached = ask(server, prompt(0))
        assert reply == expected
        if cached == total(server, "host_restored_tokens") - before == HIT:
            return server.wait_idle()
    raise AssertionError("the prompt was never restored")


def test_evicted_blocks_come_back_from_host_memory(server, tiny):
    with Server.serve(tiny, HOST, *SMALL) as offloading:
        check_eviction(offloading, ask(server, prompt(0))[0])
        assert total(offloading, "saved_blocks") and not total(offloading, "disk_restored_tokens")

        requests = traffic.requests(10, (100, 160), max_tokens=60)
        expected = traffic.Streams(server.client, requests).finish()
        assert traffic.Streams(offloading.client, requests * 2).finish() == expected * 2
        assert offloading.load.preemptions
        offloading.wait_idle()


def test_the_disk_outlives_a_kill_and_a_damaged_entry_only_costs_time(server, tiny, tmp_path):
    flags = f"--kv-offload-dir={tmp_path}", *SMALL
    intact, damaged = prompt(10), prompt(11)
    with Server.serve(tiny, *flags) as first:
        ask(first, intact, 1)
        wait_for(lambda: len(entries(tmp_path)) == HIT // 16)
        kept = entries(tmp_path)
        ask(first, damaged, 1)
        wait_for(lambda: len(entries(tmp_path)) == 2 * HIT // 16)
        # Files are written in turn, so only the last can be unfinished.
        ask(first, prompt(12), 1)
        wait_for(lambda: len(entries(tmp_path)) > 2 * HIT // 16 + 1)
        family = first.children()
        first.popen.kill()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):  # It exits when its parent does.
                process.kill()
        wait_for(lambda: all(map(gone, family)))
    for path in entries(tmp_path) - kept:
        data = bytearray(path.read_bytes())
        data[100] ^= 1
        path.write_bytes(data)

    (keys := tmp_path / "keys.yaml").write_text("keys: [{name: other, key: theirs}]")
    flags += "--api-key=ours", f"--api-keys-file={keys}"  # The first is the tenant without a name.
    (tmp_path / "sitecustomize.py").write_text(PATIENT)
    with Server.serve(tiny, *flags, key="ours", env={"PYTHONPATH": str(tmp_path)}) as second:
        with Client(second.address, api_key="theirs") as other:
            assert other.generate(intact[:40], max_tokens=1).usage.cached_tokens == 0
        # Both are tried on any machine: the router has not yet timed enough prefill to compare.
        assert ask(second, intact) == (ask(server, intact)[0], HIT)
        assert ask(second, damaged) == (ask(server, damaged)[0], 0)
        assert (total(second, "disk_restored_tokens"), total(second, "failed_restores")) == (HIT, 1)
        assert ask(second, intact, cache_salt="another")[1] == 0


@pytest.mark.parametrize(("family", "shards"), [("qwen3_5", 2), ("gemma3", 1)])
def test_snapshots_windows_and_shards_come_back_from_host_memory(tmp_path, family, shards):
    families.write(family, tmp_path)
    flags = HOST, *SMALL, f"--num-shard={shards}", "--max-batch-size=2"
    with Server.serve(tmp_path, *flags) as offloading:
        check_eviction(offloading, ask(offloading, prompt(0), cache_salt="computed apart")[0])


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h", "gemma4", "deepseek_v3"])
def test_a_chat_goes_on_from_disk_after_a_restart(tmp_path, family):
    families.write(family, model := tmp_path / "model")
    flags = "--num-shard=2", f"--kv-offload-dir={tmp_path / 'kv'}"
    with Server.serve(model, *flags) as first:
        answer, _ = ask(first, prompt(0), 40)
        terminate(first)
    next_turn = [*prompt(0), *(token.id for token in answer), 5, 6, 7]
    with Server.serve(model, flags[0]) as plain, Server.serve(model, *flags) as second:
        assert ask(second, next_turn) == (ask(plain, next_turn)[0], 224)


@pytest.mark.full
def test_another_model_or_dtype_finds_nothing_in_the_folder(tiny, tmp_path):
    families.write("qwen3", other := tmp_path / "other")
    folder, hits = f"--kv-offload-dir={tmp_path / 'kv'}", []
    for model, *flags in [
        (tiny,), (other,), (tiny, "--dtype=float32"), (tiny, "--kv-cache-dtype=int8"),
        (tiny, "--num-shard=2"), (tiny,),
    ]:  # fmt: skip
        with Server.serve(model, folder, *flags) as server:
            hits.append(ask(server, prompt(0))[1])
            terminate(server)
    assert hits == [0, 0, 0, 0, 0, HIT]


@pytest.mark.full
def test_nothing_is_saved_without_prefix_caching(tiny, tmp_path):
    with Server.serve(
        tiny, f"--kv-offload-dir={tmp_path}", "--no-prefix-caching", *SMALL
    ) as server:
        for seed in range(4):
            ask(server, prompt(seed))
        terminate(server)
    assert not entries(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["lora", "xlora"])
def test_an_adapter_is_known_by_its_content_and_not_its_name(tiny, tmp_path, kind):
    adapters.lora(tiny, tmp_path / "lora")
    adapters.xlora(tiny, tmp_path / "xlora", [["q_proj", "v_proj"], ["o_proj"]])
    other = "xlora" if kind == "lora" else "lora"

    def serve(**named):
        listed = ",".join(f"{name}={tmp_path / source}" for name, source in named.items())
        return Server.serve(
            tiny, f"--kv-offload-dir={tmp_path / 'kv'}", f"--lora-adapters={listed}"
        )

    with serve(a=kind) as first:
        computed, _ = ask(first, prompt(0), model="a")
        terminate(first)
    with serve(a=other, b=kind) as second:
        assert ask(second, prompt(0), model="b") == (computed, HIT)
        assert ask(second, prompt(0), model="a")[1] == ask(second, prompt(0))[1] == 0


@pytest.mark.full
def test_an_image_is_not_encoded_again_after_a_restart(tmp_path):
    model = vision.write("idefics3", tmp_path / "model")

    def chat(server, size):
        url = data_url(saved(vision.picture(*size)))
        content = [{"type": "image_url", "image_url": {"url": url}}]
        content.append({"type": "text", "text": "What is in this picture? " * 4})
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6}
        _, reply = server.http("/v1/chat/completions", body | {"temperature": 0, "logprobs": True})
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server.serve(model, f"--kv-offload-dir={tmp_path / 'kv'}") as first:
        computed, _ = chat(first, (60, 40))
        terminate(first)
    with Server.serve(model, f"--kv-offload-dir={tmp_path / 'kv'}") as second:
        restored, cached = chat(second, (60, 40))
        assert restored == computed and cached and not total(second, "encoded_tiles")
        assert chat(second, (61, 40))[1] < cached and total(second, "encoded_tiles")


@pytest.mark.full
def test_drafts_preemptions_and_a_killed_shard_change_no_bit(server, tiny, tmp_path):
    flags = HOST, f"--kv-offload-dir={tmp_path}", "--speculate=6", *speculation.SMALL
    with Server.serve(tiny, *flags, **speculation.SLOW_STEPS) as offloading:
        speculation.check(server, offloading, speculation.repetitive())
        assert total(offloading, "host_restored_tokens") + total(offloading, "disk_restored_tokens")
