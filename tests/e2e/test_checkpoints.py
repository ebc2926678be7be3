"""Checkpoints that are quantized, odd or damaged, through a real server."""

import random
import shutil

import pytest
import torch

from shardline import _hub
from shardline._errors import CommandError
from support import families, gguf_files, gguf_tables, models, oracle, quantizers
from support.server import Server, run, wait_for

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_matrix(folder, edit):
    def change(name, tensor):
        if name == UP:
            edit(tensor.view(-1))
        return {name: tensor}

    families.rewrite(folder, change)


def _nan(folder):
    edit_matrix(folder, lambda values: values[12345].fill_(torch.nan))


def _setting(**changes):
    return lambda folder: models.edit_json(folder / "config.json", **changes)


def _dangling_template(folder):
    models.make_unreadable(folder / "chat_template.jinja", "which is missing")


def _full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (_nan, f"{UP} has values that are not finite"),
        (_dangling_template, "chat_template.jinja is a link to"),
        # These are reported in the same two ways, and the shard's and router's tests cover them.
        _full(_setting(num_hidden_layers=1), "does not use the tensor model.layers.1."),
        _full(_setting(num_hidden_layers=10**12), "config.json: `num_hidden_layers`"),
        _full(_setting(eos_token_id=10**30), "config.json: `eos_token_id`"),
    ],
    ids=["NaN", "dangling template", "too few layers", "absurd layers", "absurd EOS"],
)
def test_serve_refuses_in_one_line(folder, damage, named):
    damage(folder)
    done = run("serve", f"--model-id={folder}", "--port=0", "--grpc-port=0")
    lines = [line for line in (done.stdout + done.stderr).splitlines() if " INFO " not in line]
    assert done.returncode == 1 and len(lines) == 1 and named in lines[0], done.stderr


def test_a_shard_that_restarts_on_other_weights_is_refused(folder):
    with Server.serve(folder) as server:
        # 40% of the matrix, and none of it near its start, middle or end.
        edit_matrix(folder, lambda values: values[3000 : 3000 + len(values) * 2 // 5].neg_())
        server.shards()[0].kill()
        wait_for(lambda: "weights differ" in server.log, 120)
        assert server.popen.poll() is not None or server.health() != 200


def test_a_gguf_named_as_ollama_does_is_served_past_its_original_context_with_yarn(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    truth = families.write("qwen3", tmp_path, max_position_embeddings=64, rope_parameters=yarn)
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    keys = {f"rope.scaling.{key}": value for key, value in keys.items()}
    path = gguf_files.write(tmp_path, tmp_path / f"sha256-{'5e' * 32}", "qwen3", keys=keys)
    prompt = random.Random(0).choices(range(400), k=226)
    with Server.serve(path) as server:
        assert server.client.info().limits.max_total_tokens == 256
        oracle.check(truth, prompt, oracle.through(server.client)(prompt, 30), 0.01)


@pytest.mark.parametrize(
    ("method", "reported"),
    [
        ("mixed-precision", "compressed-tensors"),
        ("modelopt", "modelopt"),
        ("IQ4_XS", "gguf"),
        _full("fbgemm_fp8", "fbgemm_fp8"),
    ],
)
def test_a_quantized_checkpoint_is_served(folder, tmp_path, method, reported):
    if reported == "gguf":
        path, truth = gguf_tables.llama(tmp_path / "gguf", method)
    else:
        path, truth = quantizers.quantize(method, folder, tmp_path / "packed"), oracle.load(folder)
    prompt = list(range(2, 102))
    with Server.serve(path) as server:
        assert server.client.info().quantization == reported
        oracle.check(truth, prompt, oracle.through(server.client)(prompt, 20), 0.05)


def test_a_local_path_resolves_to_the_right_file(folder, tiny):
    def resolve(path):
        return _hub.resolve(str(path), None, weights=True)

    first = gguf_files.write(tiny, folder / "m.gguf", "llama", split=9)
    assert resolve(folder) == folder
    (folder / "model.safetensors").unlink()
    assert resolve(folder) == first
    whole = gguf_files.write(tiny, folder / "m.gguf", "llama")
    unfinished = shutil.copy(whole, folder / "other.gguf.part")
    assert resolve(folder) == whole
    unfinished.unlink()
    for part in folder.glob("m-*"):
        part.unlink()
    blob = whole.rename(folder / "blob")
    assert resolve(folder) == resolve(blob) == blob
    with pytest.raises(CommandError, match="not a GGUF one"):
        resolve(folder / "config.json")
    for damage in ("which is missing", "git lfs pull"):
        models.make_unreadable(blob, damage)
        with pytest.raises(CommandError, match=damage):
            resolve(blob)
