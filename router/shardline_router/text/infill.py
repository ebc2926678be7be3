"""Fill-in-the-middle: the marker tokens with which code models are asked for what goes between."""

from collections.abc import Callable
from typing import NamedTuple

# Before the prefix, before the suffix, and before the reply.
_MARKERS = [
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Refact, MiniMax
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek Coder
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
]
_ENDS = (
    "<|endoftext|>", "<file_sep>", "<|file_sep|>", "<|file_separator|>", "<|fim_pad|>",
    "<|repo_name|>", "<|EOT|>", "▁<EOT>",
)  # fmt: skip


class InfillTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    ends: frozenset[int]  # besides the model's own

    @classmethod
    def find(cls, id_of: Callable[[str], int | None]) -> "InfillTokens | None":
        for names in _MARKERS:
            ids = [id for id in map(id_of, names) if id is not None]
            if len(ids) == 3:
                ends = frozenset(id for id in map(id_of, _ENDS) if id is not None)
                return cls(ids[0], ids[1], ids[2], ends.union(ids))
        return None
