"""A small random model of each family that takes images, and transformers as their oracle.

A chat is a list of messages. A message's content is a string, or a list of strings and PIL images.
"""

import functools
import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from support import families, models, oracle

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_VOCAB_SIZE = 448
_TEXT = {
    "vocab_size": _VOCAB_SIZE, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 3,
    "num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 2048,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0,
}  # fmt: skip
_SIGLIP = {
    "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 32, "patch_size": 4,
}  # fmt: skip
_QWEN = {
    "hidden_size": 48, "intermediate_size": 80, "depth": 3, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": 96, "num_position_embeddings": 25,
}  # fmt: skip
_GEMMA4 = {
    "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "pooling_kernel_size": 2,
    "position_embedding_size": 160, "use_clipped_linears": True, "standardize": True,
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}}
_QWEN3_5 = {"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
_DEEPSTACK = _QWEN | {"deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}


def _text(name):
    return families.SETTINGS[name][1] | (
        {"vocab_size_per_layer_input": _VOCAB_SIZE} if name.startswith("gemma4") else {}
    )


# The start of its classes' names, the kind of its processor, and its text and vision configs.
_SETTINGS = {
    "idefics3": ("Idefics3", "idefics3", {"model_type": "llama"}, _SIGLIP),
    "smolvlm": ("SmolVLM", "idefics3", {"model_type": "llama"}, _SIGLIP),
    "qwen3_vl": ("Qwen3VL", "qwen", _QWEN3_VL, _DEEPSTACK),
    "qwen3_vl_moe": ("Qwen3VLMoe", "qwen", _QWEN3_VL | _EXPERTS, _DEEPSTACK),
    "qwen3_5": ("Qwen3_5", "qwen", _text("qwen3_5") | _QWEN3_5, _QWEN),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen", _text("qwen3_5_moe") | _QWEN3_5, _QWEN),
    "gemma3": ("Gemma3", "gemma3", _text("gemma3"), _SIGLIP | {"vision_use_head": False}),
    # Like the small Gemma 4 models, which are causal throughout, and like the large ones.
    "gemma4": ("Gemma4", "gemma4", _text("gemma4"), _GEMMA4),
    "gemma4_moe": (
        "Gemma4",
        "gemma4",
        _text("gemma4_moe") | _BIDIRECTIONAL | {"num_hidden_layers": 2},
        _GEMMA4 | {"use_clipped_linears": False},
    ),
}
NAMES = list(_SETTINGS)
FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]

_COLOURS = {
    "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "do_resize": True,
    "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4], "do_convert_rgb": True,
}  # fmt: skip
_ROWS_AND_COLUMNS = [f"<row_{i}_col_{j}>" for i in range(1, 7) for j in range(1, 7)]
# For each kind of processor: what a template writes for an image, the special tokens by the names
# that the tokenizer gives them, their ids' keys in config.json, and the two files of settings.
_PROCESSORS = {
    "idefics3": {
        "placeholder": "<image>",
        "tokens": {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_image_token": "<global-img>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
        "ids": {"image_token_id": "image_token"},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 16},
        "images": _COLOURS
        | {"image_processor_type": "Idefics3ImageProcessor", "resample": 1}
        | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        | {"do_image_splitting": True, "do_pad": True},
    },
    "qwen": {
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "tokens": {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
        "ids": {
            f"{name}_token_id": f"{name}_token"
            for name in ("image", "video", "vision_start", "vision_end")
        },
        "processor": {"processor_class": "Qwen3VLProcessor"},
        "images": _COLOURS
        | {"image_processor_type": "Qwen2VLImageProcessor", "resample": 3}
        | {"size": {"shortest_edge": 256, "longest_edge": 4096}}
        | {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2},
    },
    "gemma3": {
        "placeholder": "<start_of_image>",
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "ids": {f"{name}_token_index": f"{name}_token" for name in ("image", "boi", "eoi")},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "images": _COLOURS
        | {"image_processor_type": "Gemma3ImageProcessor", "resample": 2}
        | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
    },
    "gemma4": {
        "placeholder": "<|image|>",
        "tokens": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "video_token": "<|video|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "ids": {
            f"{name}_token_id": f"{name}_token"
            for name in ("image", "boi", "eoi", "video", "audio")
        },
        "processor": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
        "images": _COLOURS
        | {"image_processor_type": "Gemma4ImageProcessor", "resample": 3, "do_normalize": False}
        | {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write(name, folder, dtype=torch.float16, text=None, vision=None, **changes):
    """Writes a checkpoint with tokenizer and processor. The last three change its config."""
    folder = Path(folder)
    family, kind, text_settings, vision_settings = _SETTINGS[name]
    files = _PROCESSORS[kind]
    ids = _write_tokenizer(folder, files, _ROWS_AND_COLUMNS if kind == "idefics3" else [])
    settings = {key: ids[token] for key, token in files["ids"].items()}
    settings |= {"mm_tokens_per_image": 16} if kind == "gemma3" else {}
    settings["text_config"] = _TEXT | text_settings | (text or {})
    settings["vision_config"] = vision_settings | (vision or {})
    torch.manual_seed(0)
    # transformers edits what it gets.
    config = getattr(transformers, f"{family}Config")(**json.loads(json.dumps(settings | changes)))
    model = oracle.auto_class(config).from_config(config)
    for key, tensor in model.state_dict().items():
        _randomize(family, key, tensor)
    model.to(dtype).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(files["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(files["images"]))
    return folder


def _write_tokenizer(folder, files, more_tokens):
    tokenizer: tokenizers.Tokenizer = models.byte_level_tokenizer(folder)
    tokenizer.add_special_tokens([*files["tokens"].values(), *more_tokens])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_TEMPLATE.replace("PLACEHOLDER", files["placeholder"]),
        extra_special_tokens=files["tokens"],
    ).save_pretrained(folder)
    return {name: tokenizer.token_to_id(token) for name, token in files["tokens"].items()}


def _randomize(family, key, tensor):
    in_tower = any(part in key for part in ("vision", "visual"))
    if key.endswith("A_log"):
        tensor.uniform_(-5, 0.5)
    elif key.endswith(("_min", "_max")):  # Gemma 4's clamps, which must be reached
        # Matmuls that share their input also share its bounds.
        bound = 1.5 if "input" in key else torch.empty(()).uniform_(0.6, 1.2)
        tensor.fill_(bound if key.endswith("max") else -0.9 * bound)
    elif tensor.ndim == 1:
        adds_one = family in ("Gemma3", "Qwen3_5", "Qwen3_5Moe") and "linear_attn" not in key
        centre = 0 if key.endswith("bias") or (adds_one and not in_tower) else 1
        # Gemma 4 does not scale its scores, and so learns small norms.
        size = (0.4 if in_tower else 0.15) if family == "Gemma4" and "q_norm" in key else 1
        tensor.normal_(centre * size, 0.2 * size)
    elif key.endswith("conv1d.weight") or (in_tower and "pos" in key):
        tensor.normal_(0, 0.5)
    else:
        tensor.normal_(0, 0.15 if in_tower else 0.07)


def picture(width, height, seed=0):
    """Smooth blotches of colour, which differ for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@functools.cache
def processor(folder):
    """transformers' processor, without the parts for video and sound, which need torchvision."""
    folder = Path(folder)
    settings = json.loads((folder / "processor_config.json").read_text())
    images = json.loads((folder / "preprocessor_config.json").read_text())
    image_class = getattr(transformers, f"{images['image_processor_type']}Pil")
    base = getattr(transformers, settings.pop("processor_class"))

    class ForImages(base):
        @classmethod
        def get_attributes(cls):
            return base.get_attributes()

        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    template = tokenizer.chat_template
    if (folder / "chat_template.json").exists():
        template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    parts = dict.fromkeys(base.get_attributes())
    parts |= {"tokenizer": tokenizer, "image_processor": image_class.from_pretrained(folder)}
    return ForImages(**parts, chat_template=template, **settings)


def inputs(folder, chat):
    """What transformers gives its model for this chat: `input_ids`, `pixel_values` and more."""
    images, messages = [], []
    for message in chat:
        content = message["content"]
        parts = [content] if isinstance(content, str) else content
        images += [part for part in parts if not isinstance(part, str)]
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        messages.append(message | {"content": parts})
    process = processor(folder)
    text = process.apply_chat_template(messages, add_generation_prompt=True)
    return process(
        text=[text], images=[images] if images else None, add_special_tokens=False,
        padding=False, return_tensors="pt",
    )  # fmt: skip


@torch.inference_mode()
def logprobs(folder, chat, reply=()):
    """Gives the prompt's ids, and the logprob of each token but the first of prompt and reply."""
    given = dict(inputs(folder, chat))
    prompt = given["input_ids"][0].tolist()
    ids = given["input_ids"] = torch.tensor([[*prompt, *reply]])
    given["attention_mask"] = torch.ones_like(ids)
    for key in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
        given[key] = torch.nn.functional.pad(given[key], (0, len(reply)))
    logits = oracle.cached(folder)(**given).logits[0, :-1]
    return prompt, logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()


def tiles(folder, image):
    """The image's tiles as a shard gets them, uint8 [height, width, 3], cut by transformers."""
    process = processor(folder).image_processor
    out = process([image], do_rescale=False, do_normalize=False, return_tensors="pt")
    pixels = out["pixel_values"].round().to(torch.uint8)
    if "image_grid_thw" in out:
        merge, patch = process.merge_size, process.patch_size
        rows, columns = (out["image_grid_thw"][0, 1:] // merge).tolist()
        pixels = pixels.view(rows, columns, merge, merge, 3, -1, patch, patch)[:, :, :, :, :, 0]
        return [pixels.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * merge * patch, -1, 3)]
    if "image_position_ids" in out:
        patch = process.patch_size
        columns, rows = (out["image_position_ids"][0].amax(0) + 1).tolist()
        pixels = pixels[0, : rows * columns].view(rows, columns, patch, patch, 3)
        return [pixels.transpose(1, 2).reshape(rows * patch, -1, 3)]
    return [tile.permute(1, 2, 0).contiguous() for tile in pixels.flatten(0, -4)]


@torch.inference_mode()
def features(folder, image):
    """transformers' encoding of the image's tiles: [tokens, (1 + deepstack levels) * hidden]."""
    given = processor(folder).image_processor([image], return_tensors="pt")
    wanted = given.keys() & {"pixel_values", "image_grid_thw", "image_position_ids"}
    out = oracle.cached(folder).get_image_features(**{key: given[key] for key in wanted})
    levels = [out.pooler_output, *(getattr(out, "deepstack_features", None) or [])]
    return torch.cat([level[0] for level in levels], 1)


def relative_error(encodings, folder, image):
    """How far the encodings of the image's tiles are from `features`: the worst token's error, as
    a fraction of that token's length."""
    ours, truth = torch.cat(encodings).cpu(), features(folder, image)
    assert (ours.shape, ours.dtype) == (truth.shape, truth.dtype)
    return float(((ours - truth).norm(dim=1) / truth.norm(dim=1)).max())
