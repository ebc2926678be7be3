"""Tiny random embedding models and rerankers, with sentence-transformers' files."""

import json

import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

from support.models import byte_level_tokenizer, english

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

WIDTH, MAX_LENGTH = 96, 128
QUERY_PROMPT = "Instruct: find passages that answer this\nQuery:"
_OLD_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def embedder(folder, kind="bert", modes=("mean",), changes=None, **files):
    """`kind` is a `model_type`, `changes` go into its config, and `files` to `write_modules`."""
    _save(transformers.AutoModel, _encoder_config(folder, kind, changes or {}), folder)
    return write_modules(folder, modes, **files)


def reranker(folder, kind="bert", labels=1, **changes):
    """A cross-encoder, whose score is the sigmoid of its logit if it has one label."""
    if kind == "qwen3":
        config = _qwen3_config(folder, changes | {"num_labels": labels, "pad_token_id": 0})
    else:
        config = _encoder_config(folder, kind, changes | {"num_labels": labels})
    return _save(transformers.AutoModelForSequenceClassification, config, folder)


def qwen3_embedder(folder, modes=("lasttoken",), changes=None, **files):
    """Laid out as Qwen3-Embedding is: no head and no prefix, and a tokenizer that appends EOS."""
    _save(transformers.AutoModel, _qwen3_config(folder, changes or {}), folder)
    config = json.loads((folder / "config.json").read_text())
    _write(folder / "config.json", config | {"architectures": ["Qwen3ForCausalLM"]})
    defaults = {"prompts": {"query": QUERY_PROMPT, "document": ""}, "max_length": None}
    return write_modules(folder, modes, **defaults | files)


def write_modules(
    folder, modes, *, normalize=True, include_prompt=True, prompts=None, default_prompt_name=None,
    max_length=MAX_LENGTH,
):  # fmt: skip
    """Writes the older layout, which most published models have."""
    names = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (name, path) in enumerate(names[: 2 + normalize])
    ]
    _write(folder / "modules.json", modules)
    pooling = {f"pooling_mode_{key}": mode in modes for mode, key in _OLD_SWITCHES.items()}
    pooling |= {"word_embedding_dimension": WIDTH, "include_prompt": include_prompt}
    _write(folder / "1_Pooling/config.json", pooling)
    settings = {"prompts": prompts or {}, "default_prompt_name": default_prompt_name}
    _write(folder / "config_sentence_transformers.json", settings)
    if max_length:
        _write(folder / "sentence_bert_config.json", {"max_seq_length": max_length})
    return folder


def _write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _save(auto_class, config, folder):
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(0, 1 if "relative" in name else 0.1)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.1)
    model.save_pretrained(folder)
    return folder


def _encoder_config(folder, kind, changes):
    _word_piece_tokenizer(folder, with_types=kind == "bert")
    settings = {
        "vocab_size": 400, "hidden_size": WIDTH, "intermediate_size": 160, "num_hidden_layers": 2,
        "num_attention_heads": 3, "pad_token_id": 1,
        # All but BERT count their positions from after the padding token's id.
        "max_position_embeddings": MAX_LENGTH + 2 * (kind != "bert"),
    }  # fmt: skip
    if kind not in ("bert", "mpnet"):
        settings["type_vocab_size"] = 1
    return transformers.AutoConfig.for_model(kind, **settings | changes)


def _qwen3_config(folder, changes):
    byte_level_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<s>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A $B </s>", [("</s>", 1)]
    )
    tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    settings = {
        "vocab_size": 400, "hidden_size": WIDTH, "intermediate_size": 160, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
        "max_position_embeddings": 2048, "bos_token_id": 0, "eos_token_id": 1,
    }  # fmt: skip
    return transformers.Qwen3Config(**settings | changes)


def _word_piece_tokenizer(folder, with_types):
    """Every letter, and the first words of a text. A trainer would give other ids on each run."""
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = [word for word in english().lower().split() if word.isalpha()]
    pieces = list(dict.fromkeys([*special, *letters, *(f"##{c}" for c in letters), *words]))[:400]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if with_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, cls_token="[CLS]", pad_token="[PAD]", sep_token="[SEP]",
        unk_token="[UNK]", model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * with_types],
    ).save_pretrained(folder)  # fmt: skip
