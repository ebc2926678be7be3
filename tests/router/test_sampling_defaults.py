"""A checkpoint's sampling defaults, and how they combine with a caller's values."""

import json

import gguf
import pytest

from shardline_router.api.translation import sampling_settings
from shardline_router.text.sampling_defaults import read_sampling_defaults


@pytest.mark.parametrize(
    ("settings", "defaults", "num_warnings"),
    [
        ({"temperature": 0.6, "top_k": 20.0, "top_p": None}, {"temperature": 0.6, "top_k": 20}, 0),
        ({"do_sample": True, "top_k": -1, "max_new_tokens": 5}, {}, 0),
        (
            {"do_sample": False, "top_p": 0.5, "temperature": 0.7, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
            0,
        ),
        ({"temperature": float("nan"), "top_k": 1.5, "top_p": 2, "min_p": 0.1}, {"min_p": 0.1}, 3),
        ({"temperature": True, "top_k": 10**400, "top_p": "0.9", "repetition_penalty": 0}, {}, 4),
    ],
)
def test_generation_config(tmp_path, caplog, settings, defaults, num_warnings):
    assert read_sampling_defaults(tmp_path) == {}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    read = read_sampling_defaults(tmp_path)
    assert read == defaults and type(read.get("top_k", 0)) is int
    assert len(caplog.records) == num_warnings


def test_gguf(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_sampling_temp(0.5)
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(0.75)
    writer.add_sampling_min_p(0.25)
    writer.add_sampling_penalty_repeat(1.5)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert read_sampling_defaults(path) == {
        "temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5,
    }  # fmt: skip


def test_a_filter_asks_a_greedy_checkpoint_to_sample():
    greedy = {"temperature": 0}
    assert sampling_settings(greedy, top_p=None, seed=-1) == greedy
    assert sampling_settings(greedy, top_p=0.9) == {"top_p": 0.9}
    assert sampling_settings(greedy, top_p=0.9, temperature=0) == greedy | {"top_p": 0.9}
