"""Starting and stopping a server, and the errors that end a start-up."""

import re
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from shardline import ShardlineError
from support import models, oracle, traffic
from support.server import SLOW, Process, Server, gone, run, wait_for

HIDE_CPU_KERNELS = """
import sys
class Finder:
    def find_spec(name, *_):
        if name.endswith("._kernels"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Finder)
"""


def fails(*flags, words, command="serve"):
    """Checks that the command exits with one error that has these words, and leaves no process."""
    ports = ["--port=0", "--grpc-port=0"] if command != "shard" else []
    done = run(command, *ports, *flags)
    lines = [line for line in (done.stdout + done.stderr).splitlines() if " INFO " not in line]
    assert done.returncode == 1 and len(lines) == 1, done.stderr
    assert lines[0].startswith("error: ") and all(word in lines[0] for word in words), lines
    model = next(str(flag) for flag in flags if "--model-id" in str(flag))
    assert not [p for p in psutil.process_iter(["cmdline"]) if model in (p.info["cmdline"] or ())]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_a_missing_checkpoint(tmp_path):
    fails(f"--model-id={tmp_path}/nothing", words=["nothing", "no such folder"])


def test_a_model_that_is_not_cached_while_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    fails("--model-id=nobody/nothing", words=["nobody/nothing", "not cached"])


def test_a_cut_off_checkpoint_is_reported_once_for_all_shards(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    fails(f"--model-id={folder}", "--num-shard=2", words=[str(weights), "cut off"])


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    fails(f"--model-id={folder}", words=["pickled", "save_pretrained"])


def test_an_unsupported_checkpoint(folder):
    (folder / "config.json").write_text('{"model_type": "mamba"}')
    fails(f"--model-id={folder}", words=["config.json", "mamba", "llama"])


def test_a_missing_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    fails(f"--model-id={folder}", words=["tokenizer.json"])


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port(folder, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        fails(f"--model-id={folder}", f"{flag}={port}", words=[str(port), "in use", flag])


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--kv-cache-tokens=2000000000", ["memory", "--kv-cache-tokens"]),
        ("--shard-weights=1,0", ["--shard-weights"]),
    ],
)
def test_impossible_flags_are_refused(folder, flag, words):
    fails(f"--model-id={folder}", flag, words=words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--rope-scaling=dynamic"], "use linear"),
        (["--quantize=exl2"], "choose from"),
        (["--sharded=false", "--num-shard=2"], "--sharded"),
        (["--api-key="], "--api-key"),
        (["--tls-cert=/dev/null", "--tls-key=/dev/null"], "PEM"),
        (["--otlp-endpoint=ftp://a"], "--otlp-endpoint"),
    ],
    ids=str,
)
def test_impossible_tgi_and_security_flags_are_refused(tiny, flags, words):
    ended = run("serve", f"--model-id={tiny}", "--port=0", "--grpc-port=0", *flags)
    assert ended.returncode == 1 and words in ended.stderr and "Traceback" not in ended.stderr


def test_more_of_tgis_flags_and_a_containers_hostname(tiny, folder):
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    models.edit_json(folder / "config.json", rope_parameters=linear)
    flags = "--rope-scaling=linear", "--rope-factor=2", "--quantize=eetq"
    flags += "--tool-format=mistral", "--disable-grammar-support", "--cors-allow-origin=*"
    with Server.serve(tiny, *flags, env={"HOSTNAME": "0f3a9c"}) as server:
        info, prompt = server.client.info(), list(range(2, 200))
        assert (info.limits.max_total_tokens, info.quantization) == (8192, "int8")
        assert info.tool_format == "mistral"
        refusal = server.http("/v1/completions", {"prompt": "a", "guided_regex": "a"})[1]
        assert "--disable-grammar-support" in refusal["error"]["message"]
        asked = {"origin": "https://app.example", "access_control_request_method": "DELETE"}
        assert server.fetch("/v1/responses/a", method="OPTIONS", **asked)[0] == 200
        scored = server.client.generate(prompt, max_tokens=0, prompt_logprobs=True).prompt_tokens
        assert "http://127.0.0.1" in server.log
    ours = [token.logprob for token in scored[1:]]
    oracle.assert_close(ours, oracle.logprobs(oracle.cached(folder), prompt), 0.05)
    assert oracle.distance(ours, oracle.logprobs(oracle.cached(tiny), prompt)) > 0.05


def test_more_shards_than_query_heads(tmp_path):
    models.gpt2(tmp_path, n_head=2)
    fails(f"--model-id={tmp_path}", "--num-shard=3", words=["is 3", "2 query heads"])


def test_a_shard_on_tcp_needs_a_secret(folder):
    fails(
        f"--model-id={folder}",
        "--listen=127.0.0.1:0",
        command="shard",
        words=["SHARDLINE_SHARD_SECRET"],
    )


def test_a_vllm_command_line_the_printed_command_and_that_only_loopback_is_open(tiny):
    flags = "--port 0 --grpc-port 0 -tp 2 --max_model_len 2K --dtype half --enable-auto-tool-choice"
    with Process("serve", tiny, *flags.split()) as serve:
        command = wait_for(lambda: re.search(r"curl .*", serve.log))[0]
        assert f"Serving {tiny}: float16 on 2 x " in serve.log and "context 2048 " in serve.log
        assert serve.log.count("--enable-auto-tool-choice is ignored") == 1
        assert '"assistant"' in subprocess.check_output(command, shell=True, text=True)
        listening = [
            c.laddr.ip
            for p in serve.children()
            for c in p.net_connections()
            if c.status == "LISTEN"
        ]
        assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_serve(tiny, number):
    with Server.serve(tiny) as server:
        children = server.children()
        assert len(children) == 2
        server.popen.send_signal(number)
        assert server.popen.wait(30) == (-number if number == signal.SIGKILL else 0)
        wait_for(lambda: all(map(gone, children)))
        assert "Traceback" not in server.log


def test_sigterm_finishes_open_requests_and_refuses_new_ones(tiny):
    with Server.serve(tiny, faults=True) as server:
        streams = traffic.Streams(
            server.client, [{"input": "a", "seed": SLOW, "max_tokens": 12, "ignore_eos": True}]
        )
        wait_for(lambda: streams.tokens)
        server.popen.terminate()
        wait_for(lambda: server.health() == 503)
        assert server.health("/health/live") == 200
        assert server.fetch("/", accept="text/html")[0] == 503  # Some probes ask for HTML.
        assert server.http("/v1/completions", {"prompt": "a"})[0] == 503
        assert len(streams.finish()[0]) == 12 and server.popen.wait(30) == 0


def test_draining_ends_at_its_timeout(tiny):
    with Server.serve(tiny, "--graceful-termination-timeout=0.5", faults=True) as server:
        stream = server.client.stream("a", seed=SLOW, ignore_eos=True)
        next(stream)
        server.popen.terminate()
        with pytest.raises(ShardlineError, match=r"UNAVAILABLE.*stopping"):
            list(stream)
        assert server.popen.wait(30) == 0


def test_logits_that_are_not_finite_fail_only_their_request(folder):
    models.overflow_on(folder, 77)
    good = {
        "input": [5, 6],
        "max_tokens": 300,
        "logit_bias": {77: -100},
        "seed": 1,
        "ignore_eos": True,
    }
    with Server.serve(folder) as server:
        streams = traffic.Streams(server.client, [good])
        with pytest.raises(ShardlineError, match=r"INTERNAL.*not finite"):
            server.client.generate([5] * 9 + [77])
        assert streams.finish() == traffic.one_by_one(server.client, [good])


def test_a_second_start_reads_its_quantized_weights_from_the_cache(tiny, tmp_path):
    def start():
        with Server.serve(tiny, "--quantize=int4", f"--weight-cache-dir={tmp_path}") as server:
            reply = server.client.generate("a", max_tokens=4, temperature=0)
        return reply.text, {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/*")}

    first = start()
    assert len(first[1]) == 10 and start() == first


def test_a_server_needs_no_compiled_kernels_unless_it_runs_them(tiny, tmp_path):
    """`make gpu-check` runs from a checkout in which nothing was compiled."""
    (tmp_path / "sitecustomize.py").write_text(HIDE_CPU_KERNELS)
    flags = "--kernels=reference", "--quantize=int8", f"--weight-cache-dir={tmp_path}"
    with Server.serve(tiny, *flags, "--num-shard=2", env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.client.generate("a", max_tokens=4, temperature=0).text
        assert server.client.info().collective == "gloo"
