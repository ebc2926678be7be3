"""No single request, slow reader or blocked log can stall or crash the router."""

import contextlib
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardline import ShardlineError
from shardline_proto import generation_pb2 as pb
from support import raw_http, traffic
from support.raw_http import WORDY_CHAT, connect, request, response
from support.router_faults import sitecustomize as faults
from support.server import SHARDLINE, Server, wait_for


@pytest.fixture(scope="module")
def faulty(tiny):
    with Server.serve(tiny, env={"PYTHONPATH": str(Path(faults.__file__).parent)}) as running:
        yield running


@pytest.mark.parametrize("part", ["detokenizer", "tool parser", "rendering"])
def test_a_bug_fails_only_the_request_that_runs_into_it(faulty, part):
    tilde = faulty.client.tokenize(faults.BREAKS_PARSER).tokens[0].id
    triggers = {
        "detokenizer": faults.BREAKS_DETOKENIZER,
        "tool parser": tilde,
        "rendering": faults.BREAKS_RENDERING,
    }
    others = {"input": "a", "max_tokens": 1500, "seed": 1, "ignore_eos": True}
    others["logit_bias"] = dict.fromkeys(triggers.values(), -100)
    bystander = traffic.Streams(faulty.client, [others])
    wait_for(lambda: bystander.tokens)

    bias = {triggers[part]: 100}
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5, "logprobs": True}
    body |= {"tools": [{"type": "function", "function": {"name": "f"}}], "logit_bias": bias}
    status, reply = faulty.http("/v1/chat/completions", body)
    assert (status, reply["error"]["type"]) == (500, "server_error")
    stream = faulty.fetch("/v1/chat/completions", body | {"stream": True})[2]
    assert raw_http.events(stream.encode())[-2:] == [reply, b"[DONE]"]
    chat = pb.Chat(messages=body["messages"], tools=[pb.Tool(name="f")])
    with pytest.raises(ShardlineError, match="INTERNAL"):
        faulty.client.generate(chat, max_tokens=5, logit_bias=bias)

    assert bystander.finish() == traffic.one_by_one(faulty.client, [others])
    faulty.wait_idle()
    assert "failed with ArithmeticError" in faulty.log and faults.PRIVATE_TEXT not in faulty.log


def test_the_server_answers_while_it_tokenizes_a_huge_prompt(faulty, tmp_path):
    text = f"{faults.STALLS_TOKENIZER}{tmp_path / 'go'} " + "the list " * 400_000
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        stack.callback((tmp_path / "go").touch)
        huge = thread.submit(faulty.http, "/generate", {"inputs": text})
        wait_for(lambda: faulty.load.waiting_requests == 1)
        assert faulty.client.generate("the list " * 400, max_tokens=1).tokens
        assert not huge.done()
    assert huge.result()[0] == 422


def test_slow_masks_hold_up_only_their_own_requests(server):
    """If steps waited for the masks, each slow request would keep up with the plain one."""
    slow = {"input": "a", "max_tokens": 4000, "min_tokens": 4000}
    slow["constraint"] = pb.Constraint(grammar="start: x\nx: x x | /[a-z ]/")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(23) as threads:
        streams = [
            stack.enter_context(contextlib.closing(server.client.stream(**slow))) for _ in range(23)
        ]
        list(threads.map(lambda stream: [next(stream) for _ in range(20)], streams))
        before = server.metrics()["shardline_generated_tokens_total"]
        server.client.generate("a", max_tokens=500, ignore_eos=True)
        theirs = server.metrics()["shardline_generated_tokens_total"] - before - 500
        load = server.load
    assert load.running_requests + load.waiting_requests > 0 and theirs < 23 * 500 / 4
    server.wait_idle()


def test_a_mask_that_misses_its_step_does_not_change_the_reply(faulty):
    on_time = {
        "input": "a",
        "max_tokens": 48,
        "seed": 3,
        "constraint": pb.Constraint(regex="[a-z]{999}"),
    }
    late = on_time | {"stop_token_ids": [faults.SLOWS_MASKS]}
    (expected,) = traffic.one_by_one(faulty.client, [on_time])
    steps = faulty.load.steps
    assert traffic.one_by_one(faulty.client, [late]) == [expected]
    assert faulty.load.steps > steps + 48  # a step went without its mask, and was run again


def test_the_router_serves_on_while_nobody_reads_its_log(tiny, tmp_path, stack):
    os.mkfifo(pipe := tmp_path / "log")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    stack.callback(os.close, reader)
    program = "sh", "-c", 'pipe=$1; shift; exec "$0" "$@" >"$pipe" 2>&1', SHARDLINE, pipe
    server = stack.enter_context(Server.serve(tiny, program=program))
    connection = stack.enter_context(contextlib.closing(server.connect()))
    for _ in range(6000):  # 1.3 MB of log
        connection.request("POST", "/tokenize", '{"inputs": "a"}', {"x-request-id": "x" * 128})
        assert connection.getresponse().read()
    assert server.health("/health/live") == 200 and server.client.generate("a").tokens
    assert server.metrics()["shardline_dropped_log_lines_total"] > 0

    cat = stack.enter_context(
        subprocess.Popen(
            ["cat", pipe], stdout=(log := stack.enter_context((tmp_path / "read").open("w")))
        )
    )
    stack.callback(cat.kill)
    wait_for(
        lambda: server.client.tokenize("a") and "lines were dropped" in Path(log.name).read_text()
    )


def test_sigterm_gives_a_slow_reader_the_whole_grace_period(tiny, stack):
    server = stack.enter_context(Server.serve(tiny, "--graceful-termination-timeout=12"))
    data = request("/v1/chat/completions", WORDY_CHAT | {"stream": True})
    quick, slow = (response(stack.enter_context(connect(server, data))) for _ in range(2))
    server.wait_idle()  # so all that is left is the reading
    server.popen.send_signal(signal.SIGTERM)
    with ThreadPoolExecutor(2) as threads:
        whole = threads.submit(raw_http.read_slowly, quick, 300_000, seconds=5)
        cut = threads.submit(raw_http.read_slowly, slow, 300_000, seconds=13)
    assert len(raw_http.events(whole.result())) == 8 + 8000 + 1
    *tokens, error, done = raw_http.events(cut.result())
    assert len(tokens) > 1000 and "stopping" in error["error"]["message"] and done == b"[DONE]"
    assert server.popen.wait(30) == 0


def test_a_refused_request_is_logged_with_its_status_and_field(server):
    def logged(id):
        return wait_for(lambda: re.search(f"request_id={id} .*outcome=(.*) seconds", server.log))[1]

    server.fetch("/v1/completions", {"prompt": "a", "top_p": 7}, x_request_id="a")
    assert logged("a") == "invalid status=400 field=top_p"
    server.fetch("/generate", {"inputs": ""}, x_request_id="b")
    assert logged("b") == "invalid status=422 field=inputs"
    server.fetch("/v1/completions", json.dumps({"prompt": "a"})[:-1].encode(), x_request_id="c")
    assert logged("c") == "invalid status=400"
    with pytest.raises(ShardlineError):
        server.client.generate("a", min_p=7)
    wait_for(lambda: "outcome=invalid status=INVALID_ARGUMENT field=min_p" in server.log)
