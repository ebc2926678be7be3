"""`LLM`, and the private server behind it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import yaml
from jupyter_client.manager import KernelManager

from shardline import LLM, Client, ShardlineError
from support import encoders
from support.server import START_SECONDS, free_port, gone, wait_for

GREEDY = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "progress": False}
PROMPTS = [f"{'A common start. ' * 9 * (i % 3)}Prompt number {i}" for i in range(60)]


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm")
    embedder = encoders.embedder(tmp_path_factory.mktemp("embedder"))
    config = {"port": 1, "models": [{"model": str(tiny)}, {"model": str(embedder)}]}
    (folder / "models.yaml").write_text(yaml.safe_dump(config))
    flags = {"threads": 1, "max_concurrent_requests": 8, "enable_prefix_caching": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("API_KEY", "for another server")
        with LLM(config=folder / "models.yaml", **flags) as running:
            patch.undo()
            yield running


def ids(reply):
    return [token.id for token in reply.tokens]


def test_more_inputs_than_the_server_takes_come_back_in_order(llm, capsys):
    alone = [ids(llm.generate(prompt, **GREEDY)) for prompt in PROMPTS]
    assert len(set(map(tuple, alone))) > 10
    assert not capsys.readouterr().err
    replies = llm.generate(iter(PROMPTS), **GREEDY | {"progress": True})
    assert list(map(ids, replies)) == alone
    assert "60/60" in capsys.readouterr().err
    # Each thread fills the server by itself, so these meet 429s.
    with ThreadPoolExecutor(3) as pool:
        for replies in pool.map(lambda n: llm.generate(PROMPTS, n=n, **GREEDY), [1, 1, 3]):
            assert list(map(ids, replies)) == alone
    assert llm.generate([]) == []


def test_chats_and_options_for_each_input(llm):
    messages = [{"role": "user", "content": "Hi"}]
    one = llm.chat(messages, **GREEDY)
    assert one.usage.prompt_tokens > llm.generate("Hi", **GREEDY).usage.prompt_tokens
    replies = llm.chat(
        ["Hi", messages, "Hi"], [{"max_tokens": 1}, None, {"max_tokens": 2}], **GREEDY
    )
    assert list(map(ids, replies)) == [ids(one)[:1], ids(one), ids(one)[:2]]
    assert llm.generate([5, 6, 7], **GREEDY).usage.prompt_tokens == 3


def test_embeddings_keep_their_order_around_a_bad_one(llm):
    texts = [f"the value {'of a name ' * (i % 7)}{i}" for i in range(70)]
    texts[41] = "word " * 5000
    each = [{"dimensions": 4 + i % 2} for i in range(70)]
    vectors = llm.embed(texts, each, return_exceptions=True, progress=False)
    assert vectors[41].index == 41
    for i in set(range(70)) - {41}:
        assert vectors[i] == pytest.approx(llm.embed(texts[i], each[i]), abs=1e-4)


@pytest.mark.parametrize("bad", [None, "word " * 5000, [["nested"]], b"bytes"], ids=range(4))
def test_a_bad_input_fails_early_or_in_its_place(llm, bad):
    inputs = [*PROMPTS, bad]
    with pytest.raises(ShardlineError, match="input 60: ") as caught:
        llm.generate(inputs, **GREEDY | {"max_tokens": 200})
    assert caught.value.index == 60
    assert sum(map(bool, llm.partial_results)) < 30
    *replies, error = llm.generate(inputs, return_exceptions=True, **GREEDY)
    assert error.index == 60
    assert [len(reply.tokens) for reply in replies] == [3] * 60


def test_a_late_failure_keeps_what_was_finished(llm):
    with pytest.raises(ShardlineError, match="input 60: "):
        llm.generate([f"Prompt {i}" for i in range(60)] + [[10**6]], **GREEDY)
    assert ids(llm.partial_results[20]) == ids(llm.generate("Prompt 20", **GREEDY))


def test_bad_options_are_named(llm):
    with pytest.raises(ShardlineError, match="did you mean `max_tokens`"):
        llm.generate("a", max_token=1)
    with pytest.raises(ShardlineError, match="has 1 entries, for 2 inputs"):
        llm.generate(["a", "b"], [{}])


def test_the_server_needs_its_key_which_is_on_no_command_line(llm):
    server = llm._server
    assert server.grpc_address.startswith("127.0.0.1:")
    with Client(server.grpc_address) as client, pytest.raises(ShardlineError) as caught:
        client.generate("a")
    assert caught.value.code is grpc.StatusCode.UNAUTHENTICATED
    serve = psutil.Process(server._process.pid)
    assert all(server.key not in str(p.cmdline()) for p in [serve, *serve.children()])


def test_a_call_outlasts_the_router(llm):
    expected = list(map(ids, llm.generate(PROMPTS[:9], **GREEDY)))
    children = psutil.Process(llm._server._process.pid).children()
    next(child for child in children if "router" in child.cmdline()).kill()
    assert list(map(ids, llm.generate(PROMPTS[:9], **GREEDY))) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_length": 5}, "no setting 'max_model_length'; did you mean max-model-len"),
        ({"threads": "many"}, "threads: .*integer"),
        ({"host": "127.0.0.1"}, "host cannot be set"),
        ({"max_model_len": 10**6}, "--max-total-tokens"),
    ],
    ids=["name", "value", "address", "shard"],
)
@pytest.mark.quick(message=["no setting 'max_model_length'; did you mean max-model-len"])
def test_a_server_that_does_not_start_says_why(tiny, flags, message):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ShardlineError, match=message):
        LLM(tiny, **flags)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_importing_the_client_leaves_the_launcher_out():
    program = "import shardline, sys; assert not {'tqdm', 'shardline._launcher'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_notebook_can_interrupt_a_call_and_its_death_ends_the_server(tiny, tmp_path, stack):
    env = os.environ | {"TQDM_MININTERVAL": "0", "IPYTHONDIR": str(tmp_path)}
    # Any process may be given the ports that Jupyter would pick, before the kernel binds them.
    ports = {f"{name}_port": free_port() for name in ("shell", "iopub", "stdin", "hb", "control")}
    manager = KernelManager(kernel_name="python", cache_ports=False, **ports)
    manager.start_kernel(env=env)
    stack.callback(manager.shutdown_kernel, now=True)
    (kernel := manager.client()).start_channels()
    stack.callback(kernel.stop_channels)
    kernel.wait_for_ready(START_SECONDS)

    def cell(code, interrupt_at=None):
        shown = []

        def show(message):
            shown.append(text := message["content"].get("text", ""))
            if interrupt_at and interrupt_at in text and "".join(shown).count(interrupt_at) == 1:
                manager.interrupt_kernel()

        reply = kernel.execute_interactive(code, output_hook=show, timeout=300, stop_on_error=False)
        print(*reply["content"].get("traceback", ()))
        return reply["content"].get("ename"), "".join(shown)

    cell("from shardline import LLM")
    error, shown = cell(f"llm = LLM({str(tiny)!r}, threads=1, swap_space=4)")
    assert not error
    assert "swap_space is ignored" in shown  # The server's log reaches the cell.
    lengths = "[{'max_tokens': 1}] + [{'max_tokens': 4000}] * 999"
    endless = f"llm.generate(['a'] * 1000, {lengths}, ignore_eos=True)"
    assert cell(endless, interrupt_at=" 1/1000")[0] == "KeyboardInterrupt"
    assert cell("print(len(llm.partial_results[0].tokens))") == (None, "1\n")
    address, key = cell("print(llm._server.grpc_address, llm._server.key)")[1].split()
    with Client(address, api_key=key) as client:
        wait_for(lambda: not client.info().load.running_requests, 20)
    assert cell("print(len(llm.generate('a', max_tokens=7, ignore_eos=True).tokens))")[1] == "7\n"

    process = psutil.Process(manager.provisioner.pid)
    family = process.children(recursive=True)
    assert len(family) >= 3
    # A forked worker must not keep the server alive.
    cell("import os, time\nif not os.fork(): time.sleep(300); os._exit(0)")
    (worker,) = set(process.children()) - set(family)
    stack.callback(worker.kill)
    process.send_signal(signal.SIGKILL)
    wait_for(lambda: all(map(gone, family)))


@pytest.mark.full
def test_a_server_that_has_ended_is_reported(tiny):
    llm = LLM(tiny, threads=1)
    llm._server._process.kill()
    with pytest.raises(ShardlineError, match=r"the server has stopped: .* signal 9"):
        llm.generate(PROMPTS, max_tokens=1000, ignore_eos=True)
    llm = LLM(tiny, threads=1)
    serve = psutil.Process(llm._server._process.pid)
    family = [serve, *serve.children(recursive=True)]
    del llm
    wait_for(lambda: all(map(gone, family)))


def test_a_closed_llm_says_so(llm):
    serve = psutil.Process(llm._server._process.pid)
    family = [serve, *serve.children()]
    llm.close()
    assert all(map(gone, family))
    with pytest.raises(ShardlineError, match="has been closed"):
        llm.generate("a")
