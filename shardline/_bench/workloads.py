"""The standard workloads, and the prompts for them."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pydoc_data.topics import topics

from shardline._errors import CommandError
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Workload:
    """A set of requests that all have the same lengths and sampling settings."""

    name: str
    streams: int  # requests that are open at once
    requests: int
    unique_tokens: int  # of each prompt, after the shared prefix
    output_tokens: int
    shared_tokens: int = 0  # the length of a prefix that all prompts have
    temperature: float = 0
    top_p: float = 1
    fields: Mapping[str, object] = field(default_factory=dict)  # extra fields of the request body

    @property
    def counts_input(self) -> bool:
        """Whether throughput counts prompt tokens rather than generated ones."""
        return self.output_tokens == 1

    @property
    def length(self) -> int:
        """The tokens of one request: its prompt plus its output."""
        return self.shared_tokens + self.unique_tokens + self.output_tokens

    @property
    def counted_tokens(self) -> int:
        """The tokens that count towards throughput, over all requests."""
        return self.requests * (self.length - 1 if self.counts_input else self.output_tokens)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", 1, 3, 32, 128),
        Workload("prefill", 1, 3, 1024, 1),
        Workload("chat16", 16, 32, 128, 128, temperature=0.8, top_p=0.95),
        Workload("shared16", 16, 32, 32, 64, shared_tokens=1024, temperature=0.8, top_p=0.95),
        # For GPUs.
        *(Workload(f"batch{streams}", streams, streams, 128, 256) for streams in (1, 32, 256)),
        Workload("prefill16", 16, 32, 1024, 1),
    )
}


def named(text: str) -> list[Workload]:
    return [_workload(name.strip().lower()) for name in text.split(",")]


def _workload(name: str) -> Workload:
    if sizes := re.fullmatch("x".join(3 * [r"([1-9]\d{0,5})"]), name):
        streams, prompt_tokens, output_tokens = map(int, sizes.groups())
        return Workload(name, streams, streams, prompt_tokens, output_tokens)
    if name not in WORKLOADS:
        raise CommandError(
            f"--workloads has {name!r}; choose from {', '.join(WORKLOADS)}, or give the streams, "
            "prompt tokens and output tokens, such as 8x512x64"
        )
    return WORKLOADS[name]


class Prompts:
    """English text, cut from the language reference that comes with Python."""

    def __init__(self, tokenizer: Tokenizer, seed: int | None) -> None:
        paragraphs = (p for name in sorted(topics) for p in topics[name].split("\n\n"))
        prose = dict.fromkeys(
            " ".join(p.split()) for p in paragraphs if len(p) > 200 and p[0].isalpha()
        )
        self._ids = tokenizer.encode("\n\n".join(prose), add_special_tokens=False)
        self._random = random.Random(seed)
        self._openings: set[tuple[int, ...]] = set()

    def take(self, length: int) -> list[int]:
        """Returns `length` tokens. No two results start alike, so none hits a prefix cache."""
        if length >= len(self._ids):
            raise CommandError(f"a prompt can have at most {len(self._ids) - 1} tokens")
        while True:
            for _ in range(100):
                start = self._random.randrange(len(self._ids) - length)
                if (opening := tuple(self._ids[start : start + 3])) not in self._openings:
                    self._openings.add(opening)
                    return self._ids[start : start + length]
            self._openings.clear()  # few are left, and the server evicted most of these long ago

    def of(self, workload: Workload) -> list[list[int]]:
        shared = self.take(workload.shared_tokens) if workload.shared_tokens else []
        return [shared + self.take(workload.unique_tokens) for _ in range(workload.requests)]
