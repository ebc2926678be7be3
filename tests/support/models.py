"""Checkpoints for tests: small ones written by transformers, and real ones from the Hub."""

import functools
import json
import os
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, pre_tokenizers, processors

from shardline._hub import resolve

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1700M = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOL_3B = "HuggingFaceTB/SmolLM3-3B"
GPT2 = "openai-community/gpt2"
QUANTIZED = [
    "awq-4bit-g128",
    "compressed-tensors-fp8-block",
    "compressed-tensors-w4a16-g128",
    "gptq-3bit-g64",
    "gptq-4bit-g128-sym",
    "gptq-4bit-g32-asym-actorder",
    "gptq-8bit-g64",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('no such role') }}"
    "{% endif %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker or 'assistant' }}]{% endif %}"
)

transformers.logging.disable_progress_bar()


@functools.cache
def hub(name):
    return resolve(name, None, weights=True)


def reference_checkpoint(name):
    """Returns a checkpoint that a real quantizer wrote, and its cases; skips if it is absent."""
    folder = Path(__file__).parents[3] / "shared/checkpoints" / name
    if not folder.is_dir():
        pytest.skip("the reference checkpoints are not beside the checkout")
    return folder, json.loads((folder / "expected.json").read_text())["cases"]


def english(topic="assignment"):
    return " ".join(topics[topic].split())


def _save_tokenizer(folder, tokenizer, **settings):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
        **settings,
    ).save_pretrained(folder)
    return tokenizer


def byte_level_tokenizer(folder):
    """Writes a tokenizer of 400 tokens, trained on English. It adds no BOS."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([english()], trainer)
    return _save_tokenizer(folder, tokenizer)


def sentencepiece_tokenizer(folder, words):
    """Writes a tokenizer like Llama 2's: these words, byte fallback, and a leading BOS."""
    names = ["<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocab = {name: id for id, name in enumerate(dict.fromkeys(names))}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, [], byte_fallback=True, ignore_merges=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return _save_tokenizer(folder, tokenizer)


def _save_random(model, folder, dtype, **saving):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(0, 0.06)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.1)
    model.to(dtype).save_pretrained(folder, **saving)
    byte_level_tokenizer(folder)
    return folder


def _llama(**changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": 400, "hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 4096,
        "bos_token_id": 0, "eos_token_id": 1,
    }  # fmt: skip
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))


def llama(folder, dtype=torch.float16, max_shard_size="1GB", **changes):
    return _save_random(_llama(**changes), folder, dtype, max_shard_size=max_shard_size)


def gpt2(folder, **changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": 400,
        "n_embd": 100,
        "n_head": 5,
        "n_layer": 2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings | changes))
    return _save_random(model, folder, torch.float32)


def scripted(folder, chains, **changes):
    """Writes a model that follows each token of a chain with the next. Returns its tokenizer.

    Its vocabulary has 40 padding ids, whose logits are higher than those of all real tokens.
    """
    words = [name for chain in chains for name in chain]
    tokenizer = sentencepiece_tokenizer(folder, words)
    size = tokenizer.get_vocab_size()
    model = _llama(vocab_size=size + 40, hidden_size=384, num_hidden_layers=1, **changes)
    for parameter in model.parameters():
        parameter.data.fill_(parameter.ndim == 1)
    model.model.embed_tokens.weight.data.copy_(torch.eye(size + 40, 384))
    for before, after in (pair for chain in chains for pair in pairwise(chain)):
        model.lm_head.weight.data[tokenizer.token_to_id(after), tokenizer.token_to_id(before)] = 2
    model.lm_head.weight.data[size:] = 2.1
    model.save_pretrained(folder)
    return tokenizer


def overflow_on(folder, token):
    """Makes a Llama's activations overflow at this token, and no other, with finite weights."""
    tensors = load_file(folder / "model.safetensors")
    embedding, norm = "model.embed_tokens.weight", "model.layers.0.input_layernorm.weight"
    tensors[embedding][:, 0] = 0
    tensors[embedding][token, 0] = 100
    tensors[norm] = tensors[norm].float()
    tensors[norm][0] = 3e38
    save_file(tensors, folder / "model.safetensors")
    return folder


# Ways to make a file unreadable, keyed by words that the error message must contain.
UNREADABLE = {
    "which is missing": lambda path: path.symlink_to("../blobs/gone"),
    "levels of symbolic links": lambda path: path.symlink_to(path.name),
    "not a regular file": os.mkfifo,
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
}


def make_unreadable(path, damage):
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    UNREADABLE[damage](path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
