"""What speculation gains on one stream, and what it costs where it cannot help."""

import argparse
import asyncio
import contextlib
import re
import urllib.request
from dataclasses import replace

from serving import serving
from shardline import _hub
from shardline._bench.load import Measurement, measure, throughput
from shardline._bench.turns import take_turns
from shardline._bench.workloads import WORKLOADS, Prompts, Workload
from shardline._cli.flags import DEFAULT_MODEL
from shardline_router.text.tokenizer import Tokenizer

_SERVERS = {
    "off": {},
    "n-grams": {"speculate": 16},
    "draft model": {"draft_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "speculate": 8},
}
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_COPY = "Repeat this text exactly, word for word:\n\n{}"
_EDIT = "Rename the variable `total` to `amount` in this code. Reply with the code only.\n\n{}"
_CODE = """```python
def invoice(orders, tax_rate, discount):
    total = 0
    for order in orders:
        if order.cancelled or order.quantity <= 0:
            continue
        total += order.price * order.quantity
    if discount is not None:
        total -= discount.value_for(orders)
    shipping = max(order.weight for order in orders) * RATE_PER_KILO
    logger.info("billing %d orders", len(orders))
    return round(total * (1 + tax_rate) + shipping, 2)
```"""


def _draft_counts(url: str) -> list[float]:
    """Returns how many tokens the server has drafted, and how many of them it accepted."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        pattern = r"^shardline_(?:drafted|accepted)_tokens_total (.*)"
        return [float(n) for n in re.findall(pattern, reply.read().decode(), re.MULTILINE)]


def _run_case(
    name: str, workload: Workload, prompts: list[list[int]], urls: dict[str, str]
) -> None:
    """Runs one turn for each prompt, and prints every server's speed-up over "off"."""

    def run(side: str, turn: int) -> Measurement:
        return asyncio.run(measure(urls[side], workload, [prompts[turn]]))

    def decode_speed(result: Measurement) -> float:
        seconds = workload.output_tokens / result.tokens_per_second
        return 1 / (seconds - result.first_token_seconds[0])

    before = {side: _draft_counts(url) for side, url in urls.items()}
    results = take_turns(urls, len(prompts), run)
    for side, url in urls.items():
        drafted, accepted = (a - b for a, b in zip(_draft_counts(url), before[side], strict=True))
        print(
            f"{name}, {side}: {results.median(side, throughput):.1f} tokens/s, "
            f"{results.paired_ratio(side, 'off', throughput):.2f}x; "
            f"{results.paired_ratio(side, 'off', decode_speed):.2f}x after the first token; "
            f"{accepted:.0f} of {drafted:.0f} draft tokens accepted",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--bfloat16", action="store_true", help="keep the weights in bfloat16, not int4"
    )
    parser.add_argument("--cases", nargs="+", default=["copy", "edit", "single", "sampled"])
    options = parser.parse_args()
    quantize = None if options.bfloat16 else "int4"
    tokenizer = Tokenizer(_hub.resolve(DEFAULT_MODEL, None, weights=False))
    prompts, single = Prompts(tokenizer, 0), replace(WORKLOADS["single"], requests=1)
    sampled = replace(single, temperature=1, fields={"seed": 1})

    def chat(text: str) -> list[int]:
        return tokenizer.encode(_CHAT.format(text), add_special_tokens=False)

    def excerpt() -> str:
        return b"".join(map(tokenizer.token_bytes, prompts.take(128))).decode(errors="ignore")

    cases = {
        "copy": (single, lambda: chat(_COPY.format(excerpt()))),
        "edit": (single, lambda: chat(_EDIT.format(_CODE))),
        "single": (single, lambda: prompts.take(32)),
        "sampled": (sampled, lambda: prompts.take(32)),
    }
    with contextlib.ExitStack() as stack:
        urls = {
            side: stack.enter_context(serving(quantize=quantize, no_prefix_caching=True, **flags))
            for side, flags in _SERVERS.items()
        }
        for url in urls.values():
            asyncio.run(measure(url, replace(single, output_tokens=16), prompts.of(single)))
        for name in options.cases:
            workload, make_prompt = cases[name]
            _run_case(name, workload, [make_prompt() for _ in range(options.turns)], urls)


if __name__ == "__main__":
    main()
