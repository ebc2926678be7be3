import json
import re
import subprocess
import sys

import pytest
from pytest import approx

from shardline._bench import report
from shardline._bench.load import Measurement
from shardline._bench.turns import take_turns
from shardline._bench.workloads import WORKLOADS, Prompts
from shardline_router.text.tokenizer import Tokenizer
from support.server import ROOT, SHARDLINE, free_port, run


def test_every_workload_is_reported_as_json(server):
    done = run("bench", f"--url={server.url}/v1", "--turns=1", "--json")
    rows = {row["workload"]: row["server"] for row in json.loads(done.stdout)}
    assert list(rows) == ["single", "prefill", "chat16", "shared16"]
    assert rows["prefill"]["between_tokens_ms"] is None
    for row in rows.values():
        assert row["tokens_per_second"] > 0
        assert 0 < row["first_token_ms"]["p50"] <= row["first_token_ms"]["p99"]


def test_a_workload_of_any_size_over_http_and_over_grpc(server):
    urls = f"--url={server.url}", f"--peer-url=grpc://{server.address}"
    before = server.metrics()["shardline_generated_tokens_total"]
    (row,) = json.loads(run("bench", *urls, "--workloads=3x9x200", "--turns=1", "--json").stdout)
    assert row["server"]["decode_tokens_per_second"] > 0 and row["peer"]["tokens_per_second"] > 0
    warm_up = 4
    assert server.metrics()["shardline_generated_tokens_total"] - before == 6 * (warm_up + 200)


def test_the_decoding_rate_leaves_out_the_time_when_only_some_streams_run():
    assert Measurement(arrivals=[[0, 4, 5, 6], [4, 5, 6, 99]]).decode_tokens_per_second == 2
    assert Measurement(arrivals=[[0, 1], [2, 3]]).decode_tokens_per_second is None


def test_a_race_starts_both_servers_and_takes_turns(tiny, tmp_path):
    peer = tmp_path / "llama-server"
    peer.write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\nshift 10\n'
        f'exec {SHARDLINE} serve --model-id {tiny} --grpc-port 0 "$@"\n'
    )
    peer.chmod(0o755)
    done = run(
        "bench",
        f"--model-id={tiny}",
        f"--llama-server={peer}",
        f"--gguf={peer}",
        "--workloads=single",
        "--turns=2",
        "--threads=1",
    )
    sides = [line.split(", ")[1].split(":")[0] for line in done.stderr.splitlines()]
    assert sides == ["server", "peer", "peer", "server"]
    assert "ratio" in done.stdout and "-t 1 -np 1 -c 1280" in (tmp_path / "arguments").read_text()


def test_contestants_alternate_their_order_and_medians_ignore_an_outlier():
    speeds, order = {"a": [10, 20, 900], "b": [30, 20, 40], "c": [1, 1, 1]}, []

    def run_turn(name, turn):
        order.append(name)
        return speeds[name][turn]

    results = take_turns(speeds, 3, run_turn)
    assert "".join(order) == "abccbaabc" and results.runs == speeds
    assert (results.median("a", float), results.ratio("b", "a", float)) == (20, 1.5)
    assert results.paired_ratio("b", "a", float) == 1


def test_prompts_are_english_and_share_only_what_they_should(tiny):
    tokenizer = Tokenizer(tiny)
    prompts = Prompts(tokenizer, seed=0)
    chat, shared = prompts.of(WORKLOADS["chat16"]), prompts.of(WORKLOADS["shared16"])
    assert len({tuple(p[:3]) for p in chat}) == 32 and {len(p) for p in chat} == {128}
    assert len({tuple(p[:1024]) for p in shared}) == 1 and len({tuple(p) for p in shared}) == 32
    assert " the " in "".join(map(tokenizer.display, shared[0]))


@pytest.mark.parametrize(
    ("flag", "word"), [("--workloads=chat", "chat16"), ("--turns=1", "/v1/models")]
)
def test_a_bad_workload_or_url_is_one_error(flag, word):
    done = run("bench", f"--url=127.0.0.1:{free_port()}", flag)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and word in done.stderr


def test_the_router_benchmarks_idle_shard_still_speaks_the_protocol():
    command = [sys.executable, ROOT / "benchmarks/router.py", "--streams=2", "--tokens=16"]
    rows = subprocess.check_output(command, text=True, timeout=300).splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["completions", "chat", "tgi", "grpc", "coalesced"]


def test_a_profile_counts_each_operations_work(tiny, capsys):
    done = run("profile", f"--model-id={tiny}", "--workloads=single", "--threads=1", "--json")
    profile = json.loads(done.stdout)
    ((single,), config) = profile["workloads"], json.loads((tiny / "config.json").read_text())
    prompt, decode = single["steps"]
    assert (prompt["count"], decode["count"]) == (3, 3 * 127)
    hidden, vocab, layers = (config[k] for k in ("hidden_size", "vocab_size", "num_hidden_layers"))
    assert decode["operations"][f"linear {hidden} to {vocab}"]["floats"] == approx(hidden * vocab)
    # The decoded tokens attend to 33 to 159 positions, 96 on average.
    attention = decode["operations"]["attention"]
    assert attention["floats"] + attention["shorts"] == approx(layers * 2 * 96 * hidden)
    assert layers <= round(attention["barriers"]) < attention["tasks"]
    python = decode["operations"]["Python between calls"]
    assert python["serial_seconds"] == python["seconds"] > 0 == python["barriers"]
    assert min(profile["limits_per_second"].values()) > 0
    report.print_profile(profile)
    assert re.search(r"mean of 381 decode steps: .* serial, \d+ barriers", capsys.readouterr().out)
