"""`shardline batch`, on real servers and on a mock that fails on demand."""

import json
import random
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import psutil
import pytest
from openai.types import BatchError, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from shardline._errors import CommandError
from shardline._offline.batch import job, lines
from support import encoders
from support.server import SHARDLINE, Process, run, wait_for


def request(name, url="/v1/completions", **body):
    body = body or {"prompt": f"Prompt {name}", "max_tokens": 2, "temperature": 0}
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body})


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.flags = "-i", self.input, "-o", self.output

    def write(self, requests):
        self.input.write_text("".join(f"{line}\n" for line in requests))

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def names(self):
        return sorted(int(result["custom_id"]) for result in self.results())

    def feed(self, url, **changes):
        """Runs the job in this process, which is quicker than the command."""
        options = dict.fromkeys(("concurrency", "priority", "model"))
        options |= {"input": self.input, "output": self.output, "url": url, "key": ""}
        options |= {"retry_failed": False, "retry_timeout": 60, "has_bar": False}
        return job.run(job.BatchOptions(server_flags={}, **options | changes))


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def mock():
    """Echoes each body, after first giving the `faults`: statuses, or 0 to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"data": [{"id": "m"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.seen.append((time.monotonic(), body, self.headers["authorization"]))
            if status := server.faults.pop(0) if server.faults else 200:
                self.answer(status, body if status == 200 else {"error": {"message": "no"}})

        def answer(self, status, body):
            self.send_response(status)
            if status == 429:
                self.send_header("retry-after", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.faults = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_private_server_answers_a_file_made_for_openai(tiny, files):
    shared = {"model": "gpt-4o-mini", "temperature": 0}
    messages = [{"role": "user", "content": "Hi"}]
    files.write(
        [
            request("chat", "/v1/chat/completions", messages=messages, max_tokens=2, **shared),
            request("response", "/v1/responses", input="Hi", max_output_tokens=16, **shared),
            request("refused", prompt="word " * 100, **shared),
            *(request(i, prompt=f"{i}", max_tokens=2, n=1 + i % 3, **shared) for i in range(200)),
        ]
    )
    flags = "--threads=1", "--max-model-len=64", "--max-concurrent-requests=16"
    done = run("batch", "--model-id", tiny, *files.flags, *flags)
    assert done.returncode == 3, done.stderr
    assert "succeeded=202 failed=1 left=0" in done.stderr
    assert "running it on" in done.stderr
    assert len(done.stderr.splitlines()) < 10
    assert not done.stdout
    results = {result["custom_id"]: result for result in files.results()}
    bodies = {name: result["response"]["body"] for name, result in results.items()}
    assert ChatCompletion.model_validate(bodies["chat"]).model == str(tiny)
    assert bodies["response"]["object"] == "response"
    for i in range(200):
        assert len(Completion.model_validate(bodies[str(i)]).choices) == 1 + i % 3
    assert results["chat"]["error"] is None
    assert results["chat"]["response"]["request_id"]
    assert results["refused"]["response"]["status_code"] == 400
    assert BatchError.model_validate(results["refused"]["error"]).line == 3


@pytest.mark.full
@pytest.mark.parametrize("url", ["/v1/embeddings", "/v1/rerank"])
def test_pooling_models(files, tmp_path_factory, url):
    make = encoders.embedder if "embed" in url else encoders.reranker
    fields = {"input": "a"} if "embed" in url else {"query": "a", "documents": ["b", "c"]}
    files.write(request(i, url, **fields) for i in range(300))
    done = run("batch", make(tmp_path_factory.mktemp("model")), *files.flags, "--threads=1")
    assert done.returncode == 0, done.stderr
    assert files.names() == list(range(300))
    body = files.results()[0]["response"]["body"]
    assert CreateEmbeddingResponse.model_validate(body) if "embed" in url else body["results"]


@pytest.mark.parametrize("kills", [2, 15])
@pytest.mark.quick(kills=[2])
def test_killed_runs_lose_and_repeat_nothing(server, files, kills):
    # There are so many lines that no run ends before its kill, even if that comes late.
    files.write(map(request, range(200 * kills + 5000)))
    files.output.touch()
    command = "batch", *files.flags, "--url", server.url
    for kill in range(kills):
        target = files.output.stat().st_size + random.Random(kill).randrange(1, 20_000)
        with Process(*command, "--concurrency=2") as process:
            wait_for(lambda: files.output.stat().st_size > target)  # noqa: B023
            (running := psutil.Process(process.popen.pid)).suspend()
            wait_for(lambda: running.status() == psutil.STATUS_STOPPED)
            with pytest.raises(CommandError, match="another `shardline batch` is writing"):
                files.feed(server.url)
            process.popen.kill()
            process.popen.wait()
    kept, count = files.output.read_bytes(), max(200 * kills, files.names()[-1] + 200)
    files.write(map(request, range(count)))
    # This is more than the server takes, so it also meets 429s.
    assert files.feed(server.url, concurrency=40) == 0
    assert files.output.read_bytes().startswith(kept)
    assert files.names() == list(range(count))


def test_an_output_cut_at_any_byte_is_completed(mock, files):
    files.write([request(0), "bad", request(1)])
    files.feed(mock.url, concurrency=1)
    whole = files.output.read_bytes()
    first = whole.index(b"\n")
    for end in [*range(0, 70, 3), *range(first - 1, first + 70, 4), len(whole) - 1]:
        files.output.write_bytes(whole[:end] + b"\0" * 5 * (end % 2))
        assert files.feed(mock.url, concurrency=1) == 1
        assert files.output.read_bytes() == whole


def test_bad_lines_are_reported_with_their_numbers(server, files, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 6 << 20)
    cases = [
        (request("a", prompt="a", model=server.model), None),
        ('{"custom_id": ', "invalid_json_line"),
        ("[" * 100_000, "invalid_json_line"),
        ("[1]", "invalid_json_line"),
        (request("b").replace("Prompt", "caf\xe9"), "invalid_encoding"),
        (request("c", prompt="x" * (7 << 20)), "line_too_long"),
        (request("d", prompt="x" * (5 << 20)), "http_413"),
        (request("a", prompt="a", model=server.model), "duplicate_custom_id"),
        ('{"url": "/v1/completions", "body": {}}', "missing_required_parameter"),
        (request("e", "/v1/load_lora_adapter"), "invalid_value"),
        (request("f", prompt="a", stream=True), "invalid_value"),
        (request("g", prompt="a", model="other"), "http_404"),
        (request("h", prompt="a", n=10**30), "http_400"),
        (request("i", "/rerank", query="a", texts=["b"]), "http_4"),
        (request("j"), None),
    ]
    files.input.write_bytes("\n\n".join(text for text, _ in cases).encode("latin-1"))
    for _ in range(2):  # The second run adds nothing.
        assert files.feed(server.url) == len(cases) - 2
        errors = {e["line"]: e["code"] for r in files.results() if (e := r["error"])}
        assert len(files.results()) == len(cases)
    for index, (_, code) in enumerate(cases):
        assert errors.get(2 * index + 1, "fine").startswith(code or "fine")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows_is_the_same_input(mock, files, encoding):
    requests = [request(i).replace("Prompt", "é\u2028😀") for i in range(3)]
    files.input.write_text("\r\n\r\n".join(requests), encoding)
    assert files.feed(mock.url) == 0
    assert files.results()[0]["response"]["body"]["prompt"].startswith("é\u2028😀")
    files.write([request(3), *reversed(requests)])  # A line may be added or moved, too.
    files.feed(mock.url)
    assert files.names() == [0, 1, 2, 3]
    assert len(mock.seen) == 4


def test_other_files_are_left_alone(mock, files):
    files.write([request(0, prompt="another")])
    files.feed(mock.url)
    other = files.output.read_bytes()
    files.write([request(0)])
    for content in (other, other[:-9], b"notes", b"notes\n", b"{}\n", files.input.read_bytes()):
        for retry_failed in (False, True):
            files.output.write_bytes(content)
            with pytest.raises(CommandError, match=r"line 1 of --output .* name another file"):
                files.feed(mock.url, retry_failed=retry_failed)
            assert files.output.read_bytes() == content
    files.output.unlink()
    files.output.symlink_to(files.input)
    with pytest.raises(CommandError, match="is the input"):
        files.feed(mock.url)


def test_failed_lines_can_be_mended_and_run_again(mock, files):
    files.write([request(0), request(1), request(2)[:-1]])
    mock.faults.append(500)
    assert files.feed(mock.url) == 2
    files.write(map(request, range(3)))
    with pytest.raises(CommandError, match="--retry-failed"):
        files.feed(mock.url)
    assert files.feed(mock.url, retry_failed=True) == 0
    assert files.names() == [0, 1, 2]
    assert len(mock.seen) == 4
    assert sorted(files.output.parent.iterdir()) == [files.input, files.output]


def test_a_running_server_is_fed_politely(mock, monkeypatch):
    monkeypatch.setenv("SHARDLINE_API_KEY", "secret")
    text = request(0, prompt="a") + "\n" + request(1, prompt="b", priority=0, model="gpt-4o")
    mock.faults += [429, 200, 503, 0]
    flags = "--input=-", "--output=-", "--url", f"{mock.url}/v1/", "--concurrency=1"
    done = run("batch", "m", *flags, input=text)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["response"]["body"] for line in done.stdout.splitlines()] == [
        {"prompt": "a", "model": "m", "priority": 100},
        {"prompt": "b", "model": "m", "priority": 0},
    ]
    times, _, keys = zip(*mock.seen, strict=True)
    assert times[1] - times[0] >= 1  # Retry-After
    assert set(keys) == {"Bearer secret"}


@pytest.mark.parametrize(("status", "message"), [(401, "refuses the key"), (503, "has been down")])
def test_the_servers_troubles_are_no_results(mock, files, status, message):
    files.write(map(request, range(3)))
    mock.faults += [200, *[status] * 50]
    with pytest.raises(CommandError, match=message):
        files.feed(mock.url, concurrency=1, retry_timeout=0.1)
    assert files.names() == [0]
    with pytest.raises(CommandError, match="'gpt' is not served, only 'm'"):
        files.feed(mock.url, model="gpt")


def test_a_full_disk_stops_the_run_and_loses_nothing(mock, files):
    files.write(map(request, range(50)))
    # A `preexec_fn` would fork this process, which has gRPC's threads. And under the limit, of
    # 4 KiB, Python would leave cut-off bytecode for later imports.
    limited = "sh", "-c", 'ulimit -f 8 && PYTHONDONTWRITEBYTECODE=1 exec "$@"', "sh"
    command = *limited, SHARDLINE, "batch", *files.flags, "--url", mock.url
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert f"error: cannot write --output {files.output}: File too large" in done.stderr
    assert files.feed(mock.url) == 0
    assert files.names() == list(range(50))


def test_lines_with_a_common_prefix_run_together(mock, files):
    def chat(i):
        document = "The same opening. " * 300 + f"Document {i % 4}. " * 20 + f"Part {i % 8}. " * 20
        return request(i, "/v1/chat/completions", messages=[{"content": f"{document}{i}?"}], seed=i)

    files.write(map(chat, range(40)))
    files.feed(mock.url, concurrency=1)
    for kinds in (4, 8):
        assert len(list(groupby(body["seed"] % kinds for _, body, _ in mock.seen))) == kinds
