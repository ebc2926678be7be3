"""Published chat templates, each with a small tokenizer, and replies parsed as the router does."""

import functools
import json
import random
import re
import tempfile
from pathlib import Path

import llguidance
import tokenizers

from shardline_proto.byte_level import BYTE_OF
from shardline_router.core.reply import Event, merge_parts
from shardline_router.core.request import Request
from shardline_router.generation.output_format import OutputFormat
from shardline_router.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
# llama.cpp's collection adds MiniMax-M2, Granite 4 and others.
FOLDERS = ROOT.parent / "shared/templates", ROOT / ".tools/llama.cpp/models/templates"
PUBLISHED = {path.stem: path for folder in FOLDERS[::-1] for path in folder.glob("*.jinja")}
SHARED = sorted(path.stem for path in FOLDERS[0].glob("*.jinja"))
# What real tokenizers have as special tokens, and some tags that they may have so.
_TOKEN = r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|</?think>|</?tool_call>"


@functools.cache
def load(source, special=True, name=None, settings="{}"):
    """A tokenizer of single bytes with this template. With `special`, its tags are tokens too."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(dict(BYTE_OF), []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(_TOKEN, source) * special))])
    config = {"chat_template": source, "bos_token": "<s>", "eos_token": "</s>"}
    with tempfile.TemporaryDirectory() as folder:
        inner.save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config | json.loads(settings)))
        return Tokenizer(Path(folder), tool_format=name)


def published(name, special=True):
    return load(PUBLISHED[name].read_text(), special)


def split(tokenizer, chat, deltas, prompt=None):
    """The parts of a reply that arrives in these deltas."""
    prompt = tokenizer.template.render(chat) if prompt is None else prompt
    splitter = OutputFormat(Request(chat), prompt, tokenizer).splitter()
    found = (splitter.push(delta, at == len(deltas) - 1) for at, delta in enumerate(deltas))
    return merge_parts(Event(0, "", None, 0, (), None, parts) for parts in found)


def summary(parts):
    return [(p.name, json.loads(p.text)) if p.name else (p.kind, p.text) for p in parts]


def every_split(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


class _Vocabulary:
    bos_token_id = None

    def __init__(self, tokenizer):
        self.tokens, self.eos_token_id = tokenizer.all_token_bytes(), min(tokenizer.eos_ids)
        self.special_token_ids = sorted(tokenizer.special_ids)

    def __call__(self, data):
        return []


@functools.cache
def _vocabulary(tokenizer):
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))


def matcher(tokenizer, chat, prompt=None):
    prompt = tokenizer.template.render(chat) if prompt is None else prompt
    grammar = OutputFormat(Request(chat), prompt, tokenizer).grammar()
    found = llguidance.LLMatcher(_vocabulary(tokenizer), grammar, log_level=0)
    assert not found.is_error(), found.get_error()
    return found


def accepts(tokenizer, chat, reply, prompt=None):
    found, ids = matcher(tokenizer, chat, prompt), tokenizer.encode(reply, False)
    taken = found.try_consume_tokens(ids)
    return taken == len(ids) and found.is_accepting()


def random_reply(tokenizer, chat, seed, start=""):
    """A reply that only the grammar decides. Free text is ended by trying the format's marks."""
    rng, found, format = random.Random(seed), matcher(tokenizer, chat), tokenizer.tool_format
    ids = tokenizer.encode(start, False)
    assert found.consume_tokens(ids)
    endings = re.findall(
        r"""<[^<>]+>|\[[^\[\]]+\]|["']""", format.call_marks + format.reasoning_marks + '"'
    )
    for _ in range(5000):
        allowed = [id for id, bias in enumerate(found.compute_logit_bias()) if bias]
        assert not found.is_error(), found.get_error()
        if found.is_accepting() and (rng.random() < 0.5 or set(allowed) <= tokenizer.eos_ids):
            return b"".join(map(tokenizer.token_bytes, ids)).decode()
        allowed = [id for id in allowed if id not in tokenizer.eos_ids]
        step = [
            rng.choice([id for id in allowed if id > 255 or 32 < id < 127 or id == 10] or allowed)
        ]
        if len(allowed) > 60 and rng.random() < 0.7:
            ending = tokenizer.encode(rng.choice(endings), False)
            step = ending[: found.validate_tokens(ending)] or step
        assert found.consume_tokens(step)
        ids += step
    raise AssertionError(f"it did not end: {b''.join(map(tokenizer.token_bytes, ids))}")
