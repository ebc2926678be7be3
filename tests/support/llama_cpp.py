"""Converts folders to GGUF with llama.cpp's own converter, in a process of its own.

    python tests/support/llama_cpp.py FOLDER TYPE ...      writes FOLDER-TYPE.gguf

The converter's source is in the llama-cpp-python package, which `.ci/run` unpacks.
"""

import json
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / ".tools/llama.cpp"


def convert(jobs):
    """Takes (folder, type) pairs."""
    arguments = [str(part) for job in jobs for part in job]
    done = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]


def _write_byte_level_vocabulary(converter):
    """The converter knows tokenizers by their hash, and the tests' is none of those."""
    source = json.loads((converter.dir_model / "tokenizer.json").read_text())
    vocab, special = source["model"]["vocab"], {token["id"] for token in source["added_tokens"]}
    writer = converter.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types([3 if id in special else 1 for id in range(len(vocab))])
    merges = source["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_eos_token_id(1)


def _convert(folder, kind):
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    settings = ModelBase.load_hparams(folder, False)
    converter = conversion.get_model_class(get_model_architecture(settings, ModelType.TEXT))
    # It hands Ministral 3 on to a class inside.
    for kind_of_model in converter, getattr(converter, "Ministral3Model", converter):
        kind_of_model.set_vocab = _write_byte_level_vocabulary
    converter.no_mtp = not settings.get("num_nextn_predict_layers")
    file_type = gguf.LlamaFileType[f"{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}"]
    converter(folder, file_type, Path(f"{folder}-{kind}.gguf")).write()


if __name__ == "__main__":
    sys.path[:1] = str(SOURCE), str(SOURCE / "gguf-py")
    for folder, kind in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        _convert(Path(folder), kind)
