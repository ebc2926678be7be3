"""Families, formats and cache types, through a real server."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
import tokenizers

from shardline import ShardlineError
from support import families, gguf_files, models, oracle, quantizers, traffic
from support.server import Server, run, wait_for

PROMPT = list(range(2, 152))


def check(server, truth, tolerance):
    oracle.check(truth, PROMPT, oracle.through(server.client)(PROMPT, 20), tolerance)


@pytest.mark.full
@pytest.mark.parametrize("name", families.NAMES)
def test_every_family_on_two_shards(tmp_path, name):
    truth = families.write(name, tmp_path)
    with Server.serve(tmp_path, "--num-shard=2") as server:
        check(server, truth, 0.01)


def test_sliding_layers_and_experts_give_one_answer_under_any_load(tmp_path):
    families.write("gpt_oss", tmp_path / "float")
    folder = quantizers.quantize("mxfp4", tmp_path / "float", tmp_path / "mxfp4")
    flags = "--num-shard=2", "--kv-cache-dtype=int8", "--max-batch-prefill-tokens=32"
    requests = traffic.requests(8, (60, 120))
    with Server.serve(folder, *flags, "--kv-cache-tokens=256") as server:
        info = server.client.info()
        assert (info.architecture, info.quantization, info.kv_cache_dtype) == (
            "gpt_oss",
            "mxfp4",
            "int8",
        )
        check(server, oracle.load(tmp_path / "float"), 0.05)
        alone = traffic.one_by_one(server.client, requests)
        for first in range(len(requests)):  # Whether any is preempted depends on their order.
            streams = traffic.Streams(server.client, requests[first:] + requests[:first])
            assert streams.finish() == alone[first:] + alone[:first]
            if server.load.preemptions:
                break
        assert server.load.preemptions > 0

        # It fits only because the sliding layers give their pages back.
        first, again = (server.client.generate([7, 8, 9] * 120, max_tokens=5, seed=1) for _ in "12")
        assert again.usage.cached_tokens == 352 and again.tokens == first.tokens

        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: streams.tokens > 20)
        server.shards()[1].kill()
        assert streams.finish() == alone
        server.wait_idle()


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub as a download needs."""

    def do_HEAD(self):
        self.do_GET(body=False)

    def do_GET(self, body=True):
        path, files, commit = self.path.partition("?")[0], self.server.files, "a" * 40
        if name := re.search(r"/resolve/\w+/(.*)", path):
            data = files[name[1]]
            self.server.fetched.add(name[1])
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": n, "size": len(x), "oid": f"{hash(n) % 2**64:040x}"}
                for n, x in files.items()
            ]
            data = json.dumps(listed).encode()
        else:
            names = [{"rfilename": name} for name in files]
            data = json.dumps({"id": "a/b", "sha": commit, "siblings": names}).encode()
        self.send_response(200)
        etag = f'"{hash(name and name[1]) % 2**64:040x}"'
        for header in {"x-repo-commit": commit, "etag": etag, "content-length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data * body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched = {}, set()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_split_gguf_from_the_hub(tiny, tmp_path, hub, server):
    gguf_files.write(tiny, tmp_path / "Tiny-Q8_0.gguf", "llama", "Q8_0", split=9)
    wanted = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files |= wanted | {"Tiny-Q4_0.gguf": b"", "mmproj-Q8_0.gguf": b""}
    chat = [{"role": "user", "content": models.english()[:300]}]
    with Server.serve("a/b:q8_0", env=hub.env) as ours:
        assert hub.fetched == set(wanted) and len(wanted) == 3
        assert (ours.client.info().model_id, ours.client.info().quantization) == (
            "a/b:q8_0",
            "gguf",
        )
        assert ours.client.tokenize(chat) == server.client.tokenize(chat)
        check(ours, oracle.cached(tiny), 0.05)


def test_what_cannot_be_served_is_refused_before_its_weights_are_downloaded(hub, monkeypatch):
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    hub.files |= {"config.json": b'{"model_type": "mamba"}', "model.safetensors": b"huge"}
    assert "'mamba' is not supported" in run("serve", "--model-id=a/b").stderr
    assert "no GGUF file whose name ends in Q2_K" in run("serve", "--model-id=a/b:Q2_K").stderr
    assert hub.fetched == {"config.json"}


def test_fill_in_the_middle(tmp_path, server):
    marks = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"]
    chains = [
        ["<fim_middle>", "▁b", "<file_sep>", "▁never"],
        ["▁a", "<fim_prefix>", "<fim_suffix>"],
    ]
    tokenizer = models.scripted(tmp_path, chains)
    tokenizer.add_special_tokens([tokenizers.AddedToken(mark) for mark in marks])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with Server.serve(tmp_path) as code:
        reply = code.client.generate("a", suffix=" c", temperature=0, prompt_logprobs=True)
        assert (
            "".join(t.text for t in reply.prompt_tokens)
            == "<s><fim_prefix> a<fim_suffix> c<fim_middle>"
        )
        assert reply.text == " b"
        body = {"prompt": "a", "suffix": "", "temperature": 0}
        choice = code.http("/v1/completions", body)[1]["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == (" b", "stop")
        assert code.http("/v1/completions", body | {"echo": True})[1]["error"]["param"] == "suffix"
    with pytest.raises(ShardlineError, match="`suffix` needs a code model") as refusal:
        server.client.generate("a", suffix="c")
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert server.http("/v1/completions", body)[0] == 200


def test_a_folder_of_ggufs_must_have_only_one(tiny, tmp_path):
    shutil.copy(gguf_files.write(tiny, tmp_path / "a.gguf", "llama"), tmp_path / "B.GGUF")
    assert "could be any of B.GGUF, a.gguf" in run("serve", f"--model-id={tmp_path}").stderr
