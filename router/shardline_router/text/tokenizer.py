"""The model's tokenizer, with its chat template, EOS tokens and tool format."""

import copy
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from tokenizers import Encoding, decoders, normalizers

from shardline_proto.byte_level import BYTE_OF
from shardline_router.core.errors import StartupError, invalid
from shardline_router.text.chat_format import ChatFormat
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.gguf import from_gguf
from shardline_router.text.infill import InfillTokens
from shardline_router.text.sampling_defaults import read_sampling_defaults
from shardline_router.text.tools.choosing import Hints, Samples, choose_format
from shardline_router.text.tools.presets import TURN_ENDS
from shardline_router.text.vocabulary import from_folder


class Tokenizer:
    """Loads from a transformers folder or a GGUF file. Its methods may run on any thread."""

    def __init__(
        self,
        path: Path,
        settings: Path | None = None,
        tool_format: str | None = None,
        chat_template: Path | None = None,
    ) -> None:
        """`settings` replaces tokenizer_config.json, and `chat_template` the model's template."""
        if settings and path.is_file():
            raise StartupError("--tokenizer-config-path needs a model folder, not a GGUF file")
        vocabulary = from_gguf(path) if path.is_file() else from_folder(path, settings)
        self.path, self._inner = path, vocabulary.tokenizer
        self._inner.no_truncation()
        self._inner.no_padding()
        self.digest = vocabulary.digest
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        added = self._inner.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self._token_bytes = {id: added[id].content.encode() for id in self.special_ids}
        # Decoders trim the start of a text, so each token is decoded with this one before it.
        self._anchor = self._inner.encode("a", add_special_tokens=False).ids[-1:]

        self.sampling_defaults = read_sampling_defaults(path)
        self.eos_ids = frozenset(vocabulary.eos_ids)
        self.infill = InfillTokens.find(self._inner.token_to_id)
        self.special_tokens = vocabulary.special_tokens
        self._bos = self._inner.token_to_id(self.special_tokens.get("bos_token", ""))

        source = vocabulary.template
        if chat_template:
            source = ChatTemplate.from_file(chat_template, vocabulary.special_tokens)
        self.template_program = source
        texts = {token.content: id for id, token in added.items()}
        eos_tokens = [text for text, id in texts.items() if id in self.eos_ids]
        # The checkpoint's `response_template` describes its own chat template.
        described = None if chat_template else vocabulary.response_template
        hints = Hints(tool_format, described, texts.__contains__, eos_tokens)
        self.template = ChatFormat(source, hints) if source else None
        self.tool_format = format = (
            self.template.tool_format if self.template else choose_format("", Samples(), hints)[0]
        )
        special = {text: id for text, id in texts.items() if id in self.special_ids}
        self.special_in_calls = {t: id for t, id in special.items() if t in format.call_marks}
        self.special_in_reasoning = {
            t: id for t, id in special.items() if t in format.reasoning_marks
        }
        self.turn_end_ids = frozenset(special[end] for end in TURN_ENDS if end in special)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that releases the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # If the text began with a BOS, drop the one that the tokenizer added.
        if ids[:2] == [self._bos] * 2 and encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[0]
        return ids

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """Encodes many texts in one call, with no special tokens added."""
        return [e.ids for e in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def post_processed(self, text: str, second: str | None) -> Encoding:
        """A text or a pair, with the special tokens and token types that the tokenizer gives it."""
        return self._inner.encode(text, second)

    def end_of_token(self, text: str, count: int) -> int:
        """The offset at which the first `count` tokens end, or the length if there are no more."""
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=False)
        offsets = encoding.token_to_chars(count - 1) if count < len(encoding) else None
        return int(offsets[1]) if offsets else len(text)

    def lower_casing(self) -> "Tokenizer":
        """A copy that puts texts in lower case, after it has found their special tokens."""
        other = copy.copy(self)
        other._inner = inner = copy.deepcopy(self._inner)
        steps = [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
        inner.normalizer = normalizers.Sequence(steps)
        return other

    def encode_infill(self, prefix: str, suffix: str, add_special_tokens: bool) -> list[int]:
        if not (infill := self.infill):
            raise invalid(
                "suffix", "needs a code model, with fill-in-the-middle tokens; leave it out"
            )
        bos = [id for id in self.encode("", add_special_tokens)[:1] if id == self._bos]
        return [
            *bos,
            infill.prefix,
            *self.encode(prefix, False),
            infill.suffix,
            *self.encode_continuation(suffix),
            infill.middle,
        ]

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that follows other text, without SentencePiece's leading space."""
        ids, lead = self.encode("☺" + text, False), self.encode("☺", False)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text, False)

    def encode_with_offsets(
        self, text: str, add_special_tokens: bool
    ) -> tuple[int, Iterator[tuple[int, int, int]]]:
        """Returns the token count, and each token's id and start and stop offset in the UTF-8."""
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)
        byte_offsets = array(
            "I", accumulate((len(character.encode()) for character in text), initial=0)
        )
        # These are read one by one, because `encoding.offsets` holds the GIL for the whole list.
        offsets = (encoding.token_to_chars(index) or (0, 0) for index in range(len(encoding)))
        pairs = zip(encoding.ids, offsets, strict=True)
        return len(encoding), (
            (id, byte_offsets[start], byte_offsets[stop]) for id, (start, stop) in pairs
        )

    def truncate_left(self, ids: list[int], count: int) -> list[int]:
        """Keeps the last `count` tokens. A leading BOS stays among them, as the model needs it."""
        if len(ids) > count > 1 and ids[0] == self._bos:
            return ids[:1] + ids[1 - count :]
        return ids[-count:]

    def all_token_bytes(self) -> list[bytes]:
        """Returns `token_bytes` for every id in the vocabulary."""
        added, decoder = self._inner.get_added_tokens_decoder(), self._inner.decoder
        names = map(self._inner.id_to_token, range(self.vocab_size))
        return [
            bytes(map(BYTE_OF.__getitem__, name))  # much faster than decoding it
            if isinstance(decoder, decoders.ByteLevel)
            and name
            and id not in added
            and BYTE_OF.keys() >= set(name)
            else self._token_bytes.get(id) or self._decode_token(id)
            for id, name in enumerate(names)
        ]

    def token_bytes(self, id: int) -> bytes:
        """The bytes that a token adds to a text. They may be only part of a character."""
        if (data := self._token_bytes.get(id)) is None:
            data = self._token_bytes[id] = self._decode_token(id)
        return data

    def first_token_bytes(self, id: int) -> bytes:
        """The bytes of a text's first token, from which SentencePiece drops its leading space."""
        data = self.token_bytes(id)
        return data[1:] if data == b" " + self._decode([id]).encode() else data

    def display(self, id: int) -> str:
        """The token's text for lists of tokens. Part of a character shows as U+FFFD."""
        return self.token_bytes(id).decode(errors="replace")

    def _decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def _decode_token(self, id: int) -> bytes:
        name = self._inner.id_to_token(id) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        text = self._decode([*self._anchor, id]).removeprefix(self._decode(self._anchor))
        if "\ufffd" in text and all(character in BYTE_OF for character in name):
            return bytes(BYTE_OF[character] for character in name)
        return text.encode()
