"""The statistics that --quantize int4 takes while loading."""

import pytest
import torch
import transformers

from shardline_shard.models.calibration import Calibration
from shardline_shard.models.calibration_text import calibration_tokens
from shardline_shard.models.loader import open_checkpoint
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.reference import ReferenceOps
from support import families, models, oracle

TOKENS = list(range(5, 60))


@pytest.mark.parametrize("create_ops", [lambda: CpuOps(2), ReferenceOps], ids=["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "matmuls"),
    [("gemma3", 12), ("phi2", 8), ("starcoder", 8), ("lfm2", 12), ("qwen3_5", 14), ("gemma4", 30)],
)
def test_each_matmuls_inputs_are_as_large_as_in_transformers(tmp_path, family, matmuls, create_ops):
    families.write(family, tmp_path)
    theirs, expected = oracle.load(tmp_path), {}
    for name, module in getattr(
        theirs.base_model, "language_model", theirs.base_model
    ).named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, x, name=name: expected.update({name: x[0][0].square().mean(0).sqrt()})
            )
    theirs(torch.tensor([TOKENS]))
    _, spec, checkpoint = open_checkpoint(tmp_path)
    measured = Calibration(spec, checkpoint, create_ops, lambda: TOKENS)._measured
    assert len(measured) == matmuls
    for name, rms in measured.items():
        assert (rms - expected[name]).norm() < 0.02 * rms.norm(), name


@pytest.mark.parametrize("name", [models.SMOL_135M, models.GPT2])
def test_the_text_is_cut_almost_as_the_real_tokenizer_would(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.hub(name))
    first, *ids = calibration_tokens(models.hub(name), len(tokenizer), 7)
    text = tokenizer.decode(ids)
    assert first == 7 and text.startswith("The ferry left") and "图书馆" in text
    real = tokenizer.encode(text)
    assert len(ids) == pytest.approx(len(real), rel=0.05)
    assert len(set(ids) & set(real)) > 0.75 * len(set(real))


def test_a_sentencepiece_vocabulary_or_none_at_all(tmp_path):
    assert set(calibration_tokens(tmp_path, 50, None)) <= set(range(50))
    tokenizer = models.sentencepiece_tokenizer(tmp_path, ["▁The", "▁fer", "ry", "▁left"])
    ids = calibration_tokens(tmp_path, 1000, None)
    assert [tokenizer.id_to_token(id) for id in ids[:4]] == ["▁The", "▁fer", "ry", "▁left"]
