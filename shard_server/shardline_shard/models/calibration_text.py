"""The built-in text that `--quantize int4` measures a model's activations on."""

from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.vocabulary import read_vocabulary

_MAX_TOKENS = 320
_TEXT = """The ferry left at dawn, but by nine the fog had grown so thick that the captain turned \
back. "We'll try again on Thursday," she told the 140 passengers, most of whom had expected it.

Why does bread rise? Yeast feeds on sugar and releases carbon dioxide, which is trapped by gluten. \
At 27 °C, the volume doubles in about 1.5 hours.

def merge(left: list[int], right: list[int]) -> list[int]:
    out = []
    while left and right:
        out.append((left if left[0] < right[0] else right).pop(0))
    return out + left + right

Can you help me plan a trip? Sure! Here are two ideas:
1. **Lisbon** is cheap in March.
2. {"city": "Kyoto", "nights": 4}

Le marché ferme à midi, et les pêcheurs rentrent chez eux. Im Winter fahren wir oft mit dem Zug. \
Mañana lloverá en el norte. 图书馆周末不开门。Завтра будет тепло.

If x^2 - 5x + 6 = 0, then x = 2 or x = 3. The court found that the contract had been signed under \
pressure, and ordered the company to repay its former employees in full.
"""


def calibration_tokens(path: Path, vocab_size: int, first: int | None) -> list[int]:
    """The text's ids, after the model's BOS token `first`.

    Taking the longest token that matches is close enough to the real tokenizer for statistics, and
    needs only the vocabulary, which GGUF files have too.
    """
    try:
        vocab = {text: id for id, text in read_vocabulary(path).items() if id < vocab_size}
    except LoadError:  # a shard needs no tokenizer; the lowest ids are usually common tokens
        return [index * 7 % vocab_size for index in range(_MAX_TOKENS)]
    model = tokenizers.models.WordPiece(
        vocab | {"": vocab_size}, unk_token="", continuing_subword_prefix=""
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel(add_prefix_space=False)
        if "Ġ" in vocab and "▁" not in vocab
        else pre_tokenizers.Sequence(
            [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace()]
        )
    )
    ids = [first, *tokenizer.encode(_TEXT).ids]
    return [id for id in ids if isinstance(id, int) and 0 <= id < vocab_size][:_MAX_TOKENS] or [0]
