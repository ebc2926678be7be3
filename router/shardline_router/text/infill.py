"""The special tokens with which code models are prompted for infill (fill-in-the-middle)."""

from collections.abc import Callable
from typing import NamedTuple

# Each row has the tokens that go before the prefix, before the suffix and before the reply.
_INFILL_TOKENS = [
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Refact, MiniMax
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek Coder
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
]
_END_TOKENS = (
    "<|endoftext|>", "<file_sep>", "<|file_sep|>", "<|file_separator|>", "<|fim_pad|>",
    "<|repo_name|>", "<|EOT|>", "▁<EOT>",
)  # fmt: skip


class InfillTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    eos_ids: frozenset[int]  # tokens that end an infill, besides the model's EOS tokens

    @classmethod
    def find(cls, id_of: Callable[[str], int | None]) -> "InfillTokens | None":
        for names in _INFILL_TOKENS:
            ids = [id for id in map(id_of, names) if id is not None]
            if len(ids) == 3:
                eos_ids = frozenset(id for id in map(id_of, _END_TOKENS) if id is not None)
                return cls(ids[0], ids[1], ids[2], eos_ids.union(ids))
        return None
