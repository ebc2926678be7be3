"""`shardline quantize`, and its checkpoints as read by a real server and by gptqmodel."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import quantize as benchmark
from shardline._cli.interrupts import interruptible
from shardline._errors import CommandError
from shardline._quantize.output import staged
from shardline._quantize.text import passages, read
from shardline_router.text.tokenizer import Tokenizer
from support import families, models, oracle
from support.server import ROOT, Process, Server, run, wait_for
from support.shards import Shards

TEXT = topics["assignment"]
IN_GPTQMODEL = [
    "mistral", "mixtral", "gemma", "gemma2", "gemma3", "phi2", "phi3", "starcoder", "starcoder2",
    "qwen2", "qwen3", "qwen3_moe",
]  # fmt: skip


@pytest.fixture
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "notes.txt").write_text(TEXT)
    return path


def command(model, text, output, *flags):
    required = f"--model-id={model}", f"--text={text}", f"--output={output}", "--threads=1"
    return "quantize", *required, *flags


def quantize(model, text, output, *flags):
    result = run(*command(model, text, output, *flags))
    assert result.returncode == 0, result.stderr
    return result


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_checkpoint_serves_and_is_more_accurate_than_int4(tmp_path, text):
    source, output = models.llama(tmp_path / "float"), tmp_path / "new folder/gptq"
    wanted = contents(source).keys() | {"quantize_config.json"}
    for name in ("modeling_llama.py", "pytorch_model.bin"):
        (source / name).write_text("raise SystemExit")
    result = quantize(source, text, output)
    assert "100% done" in result.stderr and f"serve --model-id '{output}'" in result.stdout
    assert contents(output).keys() == wanted and list(output.parent.iterdir()) == [output]
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1

    with Server.serve(output, "--quantize=int8") as server:  # so that both have an 8-bit head
        assert server.client.info().quantization == "gptq and int8"
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
        assert server.http("/v1/chat/completions", chat)[0] == 200
        prompt = [token.id for token in server.client.tokenize(topics["objects"]).tokens][:512]
        scores = oracle.through(server.client)(prompt, 1)[0]
    truth = oracle.logprobs(oracle.load(source), prompt)
    plain = Shards(source, quantize="int4", threads=1).generate(prompt, 1)[0]
    oracle.assert_close(scores, truth, tolerance=0.8 * oracle.distance(plain, truth))


@pytest.mark.full
def test_the_same_text_gives_the_same_bytes_also_in_an_empty_folder(tmp_path, tiny, text):
    quantize(tiny, text, tmp_path / "first")
    (tmp_path / "second").mkdir()
    text.write_text(TEXT, "utf-8-sig", newline="\r\n")
    quantize(tiny, text, tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_an_interruption_leaves_nothing(tmp_path, tiny, text, number):
    text.write_text(TEXT * 30)
    with Process(*command(tiny, text, tmp_path / "gptq", "--tokens=65536")) as process:
        wait_for(lambda: any(tmp_path.glob("*/config.json")))
        process.popen.send_signal(number)
        assert process.popen.wait(60) != 0
        assert "Traceback" not in process.log
    assert not any(tmp_path.iterdir())


def test_an_interruption_that_native_code_replaces_or_drops_still_counts():
    class Interrupted(list):
        def __getitem__(self, _):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as raised, interruptible():
        torch.tensor(Interrupted([1]))
    assert isinstance(raised.value.__context__, ValueError)  # what torch made of it

    with interruptible() as check:
        check()
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            check()
    with pytest.raises(ZeroDivisionError), interruptible():
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text=missing.txt"], "cannot read --text missing.txt"),
        (["--bits=5"], "--bits must be"),
        (["--model-id=org/name:Q4_0"], "is GGUF"),
        (["--passage-tokens=16384"], "notes.txt, and at least 16,384 are needed"),
    ],
)
def test_errors_are_one_line_and_leave_nothing(tmp_path, tiny, text, flags, message):
    result = run(*command(tiny, text, tmp_path / "gptq", *flags))
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("exists", [False, True])
def test_files_in_the_output_folder_are_never_replaced(tmp_path, exists):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    with pytest.raises(CommandError, match=r"it is in .*partial-"), staged(output) as stage:
        (stage / "config.json").write_text("new")
        output.mkdir(exist_ok=True)
        (output / "config.json").write_text("theirs")
    with pytest.raises(CommandError, match="already holds"), staged(output):
        pass
    assert (output / "config.json").read_text() == "theirs"
    assert (stage / "config.json").read_text() == "new"


def test_text_and_chats_become_passages(tmp_path):
    models.sentencepiece_tokenizer(tmp_path, [])
    tokenizer, path = Tokenizer(tmp_path), tmp_path / "data.JSONL"
    records = [{"text": f"note {i}\u2028é"} for i in range(200)]
    records += [{"messages": [{"role": "user", "content": f"chat {i}"}]} for i in range(200)]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    asked = {"role": "user", "content": "Call it", "tool_calls": None}
    records += [{"messages": [asked, {"role": "assistant", "tool_calls": [call]}]}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]

    path.write_text("\n".join(lines))
    found = passages(read(path), tokenizer, 2100, 128)
    assert [(len(passage), passage[0]) for passage in found] == [(128, 0)] * 16  # 0 is the BOS
    first = b"".join(map(tokenizer.token_bytes, found[0]))
    assert b"note" in first and b"[user]" in first
    path.write_text("\n\n".join(["", *lines, " "]), "utf-8-sig", newline="\r\n")
    assert passages(read(path), tokenizer, 2100, 128) == found


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.txt", b"Too little.", r"tokens in .*a\.txt, and at least 2,048"),
        ("a.txt", "café".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text"', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1 has no text"),
        ("a.jsonl", b'{"messages": [{"role": "x", "content": ""}]}', "line 1: .*no such role"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', "line 1 has no text"),
        ("a.jsonl", b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "line 1: .*tool"),
    ],
)
def test_bad_text_is_refused_with_its_file_and_line(tmp_path, tiny, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CommandError, match=message):
        passages(read(tmp_path / name), Tokenizer(tiny), 4096, 512)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_gptqmodel_reads_the_same_weights(tmp_path, tiny, text):
    """$GPTQMODEL_PYTHON may name a Python that has gptqmodel, which saves the install."""
    if not (python := os.environ.get("GPTQMODEL_PYTHON")):
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
        python = tmp_path / "venv/bin/python"
        for wanted in ("torch==2.13.0", "gptqmodel==7.6.0"):
            subprocess.run([python, "-m", "pip", "install", "-q", wanted], check=True)

    gpt2 = models.gpt2(tmp_path / "gpt2", n_embd=96, n_head=6)
    families.rewrite(gpt2, lambda name, x: {name.removeprefix("transformer."): x})  # as on the Hub
    cases = [(tiny, flags) for flags in ([], ["--symmetric"], ["--group-size=128"])]
    cases += [(tiny, [f"--bits={bits}"]) for bits in (2, 3)]
    cases += [(tiny, ["--bits=8", "--group-size=-1"]), (gpt2, [])]
    for name in IN_GPTQMODEL:
        changes = {
            "qwen3_moe": {"mlp_only_layers": []},
            "qwen2": {"vocab_size": 416},
        }  # fits a pad id
        families.write(name, tmp_path / name, **changes.get(name, {}))
        cases.append((tmp_path / name, []))
    folders = [tmp_path / str(index) for index in range(len(cases))]
    for (source, flags), folder in zip(cases, folders, strict=True):
        quantize(source, text, folder, *flags)

    prompt = list(range(2, 152))
    switches = ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "TORCHDYNAMO_DISABLE"]
    script = Path(ROOT, "tests/support/gptqmodel_scores.py")
    subprocess.run(
        [python, "-P", script, json.dumps(prompt), *folders],
        check=True,
        cwd=tmp_path,
        env=os.environ | dict.fromkeys(switches, "1"),
    )
    for (source, _), folder in zip(cases, folders, strict=True):
        ours = Shards(folder, "reference").generate(prompt, 1)[0]
        theirs = json.loads((folder / "scores.json").read_text())
        # gptqmodel computes in float16, so it may send a token to another expert.
        is_moe = source.name in ("mixtral", "qwen3_moe")
        oracle.assert_close(ours, theirs, 0.005, oracle.MAX_REROUTED_FRACTION if is_moe else 0)


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_a_real_model_has_a_fifth_less_error_than_with_plain_rounding(tmp_path):
    # The errors of 4-bit groups of 32 with a search over where to clip, and no calibration.
    rounded = {"reference": 0.439, "licence": 0.475, "code": 0.305}
    results = benchmark.main(str(tmp_path), models.SMOL_135M, "--tokens=8192")
    for kind, found in results.items():
        assert max(found["GPTQ"], found["GPTQ, 8-bit tables"]) < 0.8 * rounded[kind]
    # On the kind of text that it was calibrated on, it beats int4 by as much.
    assert results["reference"]["GPTQ, 8-bit tables"] < 0.8 * results["reference"]["int4"]
