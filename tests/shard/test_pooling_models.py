"""Embedding models and classifiers in the shard, against sentence-transformers and transformers."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from shardline_proto import pooling_files
from support import encoders, models
from support.encoders import MAX_LENGTH, WIDTH
from support.models import english
from support.pooling_shards import PoolingShards

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_WORDS = english().split()
TEXTS = [" ".join(_WORDS[7 * i :][:count]) for i, count in enumerate((1, 3, 8, 20, 2, 45, 300))]
TEXTS.append("[PAD] is in [PAD] this one")  # which RoBERTa and MPNet give no position
# On `cpu`, only --dtype float32 multiplies in floats.
EXACT = {"dtype": "float32"}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def error(ours, theirs):
    """The worst text's, relative to its size."""
    theirs = torch.as_tensor(theirs).view_as(ours)
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


def ids_of(oracle, texts, **options):
    return [oracle.preprocess([text], **options)["input_ids"][0].tolist() for text in texts]


def check_embeddings(folder, tolerance=1e-4, texts=TEXTS, **options):
    oracle, shards = SentenceTransformer(str(folder)), PoolingShards(folder, **options)
    ours = shards.pool(ids_of(oracle, texts))
    ours = torch.nn.functional.normalize(ours) if shards.models[0].pooling.normalize else ours
    assert error(ours, oracle.encode(texts)) < tolerance


def score(folder, **options):
    """Our logits, and the cross-encoder's."""
    oracle, pairs = CrossEncoder(str(folder)), [("what is a target", text) for text in TEXTS]
    features = [oracle.preprocess([pair]) for pair in pairs]
    seconds = [int((f["token_type_ids"] == 0).sum()) for f in features if "token_type_ids" in f]
    ours = PoolingShards(folder, **options).pool(ids_of(oracle, pairs), second_segments=seconds)
    theirs = oracle.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    return ours, theirs.view_as(ours)


def random_texts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(4, 400), k=length) for length in lengths]


@pytest.mark.parametrize(
    "kind", ["bert", "mpnet", "xlm-roberta", full("roberta"), full("camembert")]
)
def test_an_encoder_embeds_as_sentence_transformers_does(tmp_path, kind):
    encoders.embedder(tmp_path, kind, MODES, normalize=False)
    check_embeddings(tmp_path, **EXACT)
    check_embeddings(tmp_path, 2e-3)
    check_embeddings(tmp_path, kernels="reference")


def test_mpnet_has_the_right_bias_at_every_distance(tmp_path):
    changes = {"max_position_embeddings": 402}
    encoders.embedder(tmp_path, "mpnet", ("cls", "lasttoken"), changes, max_length=400)
    check_embeddings(tmp_path, **EXACT)


@pytest.mark.parametrize("mode", ["cls", "mean"])
@pytest.mark.parametrize(("kind", "count"), [full("bert", 2), ("mpnet", 3)])
def test_shards_divide_an_encoder(tmp_path, kind, count, mode):
    check_embeddings(encoders.embedder(tmp_path, kind, (mode,)), 2e-3, count=count)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        full({"dtype": "float16"}, 3e-3),
        ({"dtype": "bfloat16"}, 0.02),
        ({"quantize": "int8"}, 0.05),
        full({"quantize": "int8", "count": 2}, 0.05),
        full({"quantize": "int8", "kernels": "reference"}, 0.05),
    ],
)
def test_fewer_bits(tmp_path, options, tolerance):
    check_embeddings(encoders.embedder(tmp_path), tolerance, **options)


@pytest.mark.parametrize("modes", [("lasttoken",), MODES])
@pytest.mark.parametrize("options", [{}, full({"count": 2}), full({"kernels": "reference"})])
def test_a_decoder_embeds_a_long_text_in_chunks(tmp_path, modes, options):
    encoders.qwen3_embedder(tmp_path, modes, normalize=False)
    assert not any(name.startswith("model.") for name in load_file(tmp_path / "model.safetensors"))
    check_embeddings(tmp_path, step_tokens=100, **options)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma3_text", {"sliding_window": 9, "sliding_window_pattern": 2}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("llama", {"tie_word_embeddings": False}),
    ],
)  # fmt: skip
def test_a_language_model_of_any_family_can_embed(tmp_path, kind, settings):
    sizes = {
        "vocab_size": 400, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2,
    }  # fmt: skip
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
    oracle.save_pretrained(tmp_path)
    texts = random_texts(5, 1, 17, 82, 16, 30)
    with torch.no_grad():
        theirs = torch.stack([oracle.model(torch.tensor([ids]))[0][0, -1] for ids in texts])
    assert error(PoolingShards(tmp_path, task="embed", step_tokens=40).pool(texts), theirs) < 1e-4


@pytest.mark.parametrize("modes", [("cls",), MODES])
def test_pooling_can_leave_the_prompt_out(tmp_path, modes):
    encoders.embedder(tmp_path, modes=modes, include_prompt=False, normalize=False)
    oracle, prompt = SentenceTransformer(str(tmp_path)), "the target is "
    skipped = [oracle.preprocess(TEXTS, prompt=prompt)["prompt_length"]] * len(TEXTS)
    ids = ids_of(oracle, TEXTS, prompt=prompt)
    ours = PoolingShards(tmp_path, **EXACT).pool(ids, skipped=skipped)
    assert error(ours, oracle.encode(TEXTS, prompt=prompt)) < 1e-4


def with_dense_modules(folder):
    """Saved in sentence-transformers' current layout."""
    transformer = SentenceTransformer(str(encoders.embedder(folder / "old")))[0]
    modules = [
        transformer,
        Pooling(WIDTH, ("mean", "cls")),
        Dense(2 * WIDTH, 50),
        Dense(50, 50, activation_function=torch.nn.GELU(), use_residual=True),
        Dense(50, 21, bias=False, activation_function=None, use_residual=True),
        Normalize(),
    ]
    SentenceTransformer(modules=modules).save(str(folder / "new"), create_model_card=False)
    return folder / "new"


def test_dense_modules_follow_the_pooling(tmp_path):
    folder = with_dense_modules(tmp_path)
    check_embeddings(folder, **EXACT)
    check_embeddings(folder, kernels="reference")
    assert pooling_files.read(folder).max_length == MAX_LENGTH

    before = PoolingShards(folder).models[0].fingerprint
    tensors = load_file(path := folder / "2_Dense/model.safetensors")
    save_file({name: 2 * x for name, x in tensors.items()}, path)
    assert PoolingShards(folder).models[0].fingerprint != before


@pytest.mark.parametrize(
    ("kind", "labels", "count"),
    [("bert", 1, 1), ("bert", 3, 2), ("xlm-roberta", 1, 1), full("mpnet", 2, 1), ("qwen3", 1, 1)],
)
def test_a_classifier_gives_the_cross_encoders_logits(tmp_path, kind, labels, count):
    ours, theirs = score(encoders.reranker(tmp_path, kind, labels), count=count, **EXACT)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_decoders_classifier_reads_the_last_token_that_is_not_padding(tmp_path):
    encoders.reranker(tmp_path, "qwen3", 2)
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    texts = [[5, 6, 0, 0], [0, 7, 0, 8], [0, 0, 0, 0]]
    assert error(PoolingShards(tmp_path).pool(texts), oracle(torch.tensor(texts))[0].data) < 1e-4


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda folder: encoders.embedder(folder, "mpnet", MODES), {}),
        (encoders.embedder, EXACT),
        (encoders.embedder, {"quantize": "int8"}),
        (encoders.reranker, {}),
        (encoders.qwen3_embedder, {"step_tokens": 100}),
        (lambda folder: encoders.qwen3_embedder(folder, MODES), {"quantize": "int8"}),
    ],
)
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(tmp_path, write, options):
    shards = PoolingShards(write(tmp_path), **options)
    texts = random_texts(1, 2, 128, 17, 63, 5, 111, 33, 128, 90)
    alone = torch.cat([shards.pool([text]) for text in texts])
    shards = PoolingShards(tmp_path, threads=2, **options)
    # The run of short texts has more of them than one pass takes.
    for order in range(10), range(9, -1, -1), [3, *[0, 1] * 150, 4, 2]:
        assert torch.equal(shards.pool([texts[i] for i in order]), alone[list(order)])


def test_a_text_that_overflows_spoils_no_other(tmp_path):
    shards = PoolingShards(models.overflow_on(models.llama(tmp_path), 3), task="embed")
    first, last = random_texts(20, 9)
    expected, mixed = shards.pool([first, last]), shards.pool([first, [5, 3, 5], last])
    assert not mixed[1].isfinite().all() and torch.equal(mixed[::2], expected)
    assert torch.equal(shards.pool([last, last, first])[1:], expected.flip(0))


@pytest.mark.parametrize("lengths", [(3, 0), (MAX_LENGTH + 1,)])
def test_a_step_with_an_impossible_text_never_reaches_the_kernels(tmp_path, lengths):
    with pytest.raises(ValueError, match=f"1 to {MAX_LENGTH} tokens"):
        PoolingShards(encoders.embedder(tmp_path)).pool(random_texts(*lengths))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "quantize", "cosine"),
    [
        (encoders.MINI_LM, None, 0.9999),
        (encoders.MINI_LM, "int8", 0.999),
        (encoders.MPNET, None, 0.9999),
        (encoders.E5, None, 0.9999),
        (encoders.MULTILINGUAL, None, 0.9999),
    ],
)
def test_real_embeddings(name, quantize, cosine):
    folder, texts = models.hub(name), [*TEXTS, "Grüße aus Köln, 你好世界 <pad>"]
    oracle = SentenceTransformer(str(folder))
    ours = PoolingShards(folder, quantize=quantize).pool(ids_of(oracle, texts))
    assert torch.cosine_similarity(ours, torch.tensor(oracle.encode(texts))).min() >= cosine


@pytest.mark.full
def test_real_scores():
    torch.testing.assert_close(*score(models.hub(encoders.MS_MARCO)), atol=0.01, rtol=0)
