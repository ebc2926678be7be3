"""What a pooling model's files may hold, and how the shard refuses the rest."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_proto import pooling_files
from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.runner.load import check_config
from shardline_shard.serving.checkpoint_watch import CheckpointWatch
from shardline_shard.serving.info import describe
from support import encoders, models
from support.encoders import MAX_LENGTH, WIDTH
from support.models import edit_json
from support.pooling_shards import PoolingShards

TEXT = [[0, 17, 45, 2]]
QUERY = "encoder.layer.1.attention.self.query.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return encoders.embedder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bert")


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def insert_module(folder, name, path, at=2):
    modules = json.loads((folder / "modules.json").read_text())
    modules.insert(at, {"type": name, "path": path})
    (folder / "modules.json").write_text(json.dumps(modules))


def add_dense(folder, weight=None, **config):
    insert_module(folder, "sentence_transformers.models.Dense", "2_Dense")
    (dense := folder / "2_Dense").mkdir()
    config = {"in_features": WIDTH, "out_features": 8, "bias": False} | config
    (dense / "config.json").write_text(json.dumps(config))
    if weight is not None:
        save_file({"linear.weight": torch.full((8, WIDTH), weight)}, dense / "model.safetensors")


def test_the_task_follows_from_the_files(folder, tmp_path):
    def task(path, flag="auto"):
        pooling = pooling_files.read(path, flag)
        return pooling and (pooling.task, *pooling.modes)

    llama, qwen = models.llama(tmp_path / "llama"), encoders.qwen3_embedder(tmp_path / "qwen")
    reranker = encoders.reranker(tmp_path / "reranker")
    assert task(llama) is task(qwen, "generate") is task(llama / "model.safetensors") is None
    assert task(qwen) == task(llama, "embed") == ("embed", "lasttoken")
    assert task(reranker) == task(reranker, "classify") == ("classify", "cls")
    (folder / "modules.json").unlink()
    assert task(folder) == task(reranker, "embed") == ("embed", "mean")
    assert PoolingShards(reranker, task="embed").pool(TEXT).shape == (1, WIDTH)
    for flag in "generate", "classify":
        with pytest.raises(LoadError, match="--task"):
            check_config(folder, flag)


def test_the_shard_describes_a_pooling_model(tmp_path):
    info = describe(PoolingShards(encoders.reranker(tmp_path, "roberta", 3)).models[0], None)
    assert (info.task, info.pooled_size, info.context_length) == (2, 3, MAX_LENGTH)
    assert not info.cache_groups


def test_a_scores_activation_is_read_from_any_version(tmp_path):
    config, identity = encoders.reranker(tmp_path) / "config.json", "torch.nn.Identity"
    assert pooling_files.read(tmp_path).activation == "sigmoid"
    edit_json(config, sbert_ce_default_activation_function=identity)
    assert pooling_files.read(tmp_path).activation == "identity"
    edit_json(config, sentence_transformers={"activation_fn": "torch.nn.Sigmoid"})
    assert pooling_files.read(tmp_path).activation == "sigmoid"
    newest = tmp_path / "config_sentence_transformers.json"
    newest.write_text(json.dumps({"activation_fn": identity}), "utf-8-sig")
    assert pooling_files.read(tmp_path).activation == "identity"


def test_labels_that_do_not_exclude_each_other_get_a_sigmoid(tmp_path):
    assert pooling_files.read(encoders.reranker(tmp_path, labels=3)).activation == "identity"
    edit_json(tmp_path / "config.json", problem_type="multi_label_classification")
    assert pooling_files.read(tmp_path).activation == "sigmoid"


def test_a_pretraining_checkpoint_with_tensorflows_names_gives_the_same(original, folder):
    def renamed(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    extras = {
        "bert.embeddings.position_ids": torch.arange(MAX_LENGTH)[None],
        "cls.predictions.bias": torch.ones(400),
        "lm_head.dense.weight": torch.ones(WIDTH, WIDTH),
    }
    edit_tensors(folder, lambda tensors: {renamed(k): x for k, x in tensors.items()} | extras)
    assert torch.equal(PoolingShards(folder).pool(TEXT), PoolingShards(original).pool(TEXT))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {QUERY: t[QUERY] / 0}, f"{QUERY} has values that are not finite"),
        (lambda t: t | {QUERY: t[QUERY][1:]}, f"{QUERY} has shape"),
        (lambda t: {k: x for k, x in t.items() if k != QUERY}, f"no tensor {QUERY}"),
        (lambda t: t | {"linear.weight": torch.ones(2, 2)}, "does not use the tensor linear"),
    ],
)
def test_bad_tensors_are_refused(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(LoadError, match=message):
        PoolingShards(folder)


@pytest.mark.parametrize(("kind", "name"), [("bert", "classifier"), ("qwen3", "score")])
def test_a_classifiers_own_tensors_are_checked(tmp_path, kind, name):
    encoders.reranker(tmp_path, kind)
    edit_tensors(tmp_path, lambda t: t | {f"{name}.weight": t[f"{name}.weight"] / 0})
    with pytest.raises(LoadError, match="not finite"):
        PoolingShards(tmp_path)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"hidden_size": 2**40}),
        ("config.json", {"num_attention_heads": 5}),
        ("config.json", {"num_hidden_layers": "two"}),
        ("config.json", {"type_vocab_size": 2**30}),
        ("config.json", {"hidden_act": "mish"}),
        ("config.json", {"is_decoder": True}),
        ("config.json", {"position_embedding_type": "relative_key"}),
        ("config.json", {"pad_token_id": 500, "model_type": "roberta"}),
        ("config.json", {"pad_token_id": -1, "model_type": "roberta"}),
        ("config.json", {"model_type": "modernbert"}),
        ("config.json", {"model_type": ["bert"]}),
        ("config.json", {"architectures": "BertModel"}),
        ("1_Pooling/config.json", {"pooling_mode": "median"}),
        ("1_Pooling/config.json", {"pooling_mode": [{}]}),
        ("1_Pooling/config.json", {"include_prompt": "no"}),
        ("sentence_bert_config.json", {"max_seq_length": -1}),
        ("config_sentence_transformers.json", {"prompts": {"query": 3}}),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}),
    ],
)
def test_a_bad_setting_is_named_before_any_weights_are_there(folder, file, changes):
    (folder / "model.safetensors").unlink()
    check_config(folder)
    edit_json(folder / file, **changes)
    with pytest.raises(LoadError, match=f"{file}: .*`{next(iter(changes))}`"):
        check_config(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: insert_module(f, "sentence_transformers.models.CNN", ""), "CNN.* not supported"),
        (lambda f: insert_module(f, "custom.Dense", ""), "custom.Dense.* not supported"),
        (lambda f: insert_module(f, "sentence_transformers.Dense", "../x"), "not in the model's"),
        (lambda f: (f / "modules.json").write_text("[3]"), "must list modules"),
        (lambda f: shutil.rmtree(f / "1_Pooling"), "is missing"),
        (lambda f: add_dense(f, 1.0, in_features=7), f"`in_features` must be {WIDTH}"),
        (lambda f: add_dense(f, 1.0, activation_function="own.Tanh"), "`activation_function`"),
        (lambda f: add_dense(f, torch.nan), "not finite"),
        (add_dense, "pickled weights are never loaded"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=1), "does not use the tensor"),
    ],
)
def test_bad_modules_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(LoadError, match=message):
        check_config(folder)
        PoolingShards(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "use int8"),
        ({"rope_factor": 2}, "needs RoPE"),
        ({"count": 4}, "only 3 attention heads"),
    ],
)
def test_flags_that_do_not_fit_an_encoder_are_refused(original, options, message):
    with pytest.raises(LoadError, match=message):
        PoolingShards(original, **options)


def test_a_decoders_longest_text_must_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2_000_000)
    with pytest.raises(LoadError, match="lower --max-input-tokens"):
        PoolingShards(encoders.qwen3_embedder(tmp_path))


def test_the_fingerprint_covers_all_that_changes_a_vector(original, folder):
    def fingerprints(path, **options):
        return {model.fingerprint for model in PoolingShards(path, **options).models}

    seen = fingerprints(original)
    assert fingerprints(folder, count=2) == seen
    seen |= fingerprints(folder, quantize="int8") | fingerprints(folder, dtype="float32")
    watch = CheckpointWatch(folder)
    edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    assert watch._versions() != watch._loaded
    seen |= fingerprints(folder)
    edit_tensors(folder, lambda tensors: tensors | {QUERY: -tensors[QUERY]})
    assert len(seen | fingerprints(folder)) == 5
