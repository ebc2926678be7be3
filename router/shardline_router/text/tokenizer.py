import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

from tokenizers import decoders

from shardline_router.core.errors import StartupError, invalid
from shardline_router.text.gguf import from_gguf
from shardline_router.text.infill import InfillTokens
from shardline_router.text.tools import choose_format
from shardline_router.text.vocabulary import from_folder

# Byte-level BPE writes the printable bytes as themselves, and numbers the others from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(
        self, path: Path, settings: Path | None = None, tool_format: str | None = None
    ) -> None:
        """`settings` replaces the model's tokenizer_config.json."""
        if settings and path.is_file():
            raise StartupError("--tokenizer-config-path needs a model folder, not a GGUF file")
        vocabulary = from_gguf(path) if path.is_file() else from_folder(path, settings)
        self._inner = vocabulary.tokenizer
        self._inner.no_truncation()
        self._inner.no_padding()
        self.digest = vocabulary.digest
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        added = self._inner.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self._pieces = {id: added[id].content.encode() for id in self.special_ids}
        # Decoders trim the start of a text, so a token is decoded after this one.
        self._anchor = self._inner.encode("a", add_special_tokens=False).ids[-1:]

        self.template = vocabulary.template
        self.tool_format = choose_format(self.template.source if self.template else "", tool_format)
        self.eos_ids = frozenset(vocabulary.eos_ids)
        self.infill = InfillTokens.find(self._inner.token_to_id)
        self._bos = self._inner.token_to_id(vocabulary.bos or "")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that releases the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # The text had written its own BOS.
        if ids[:2] == [self._bos] * 2 and encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[0]
        return ids

    def gap(self, prefix: str, suffix: str, add_special_tokens: bool) -> list[int]:
        if not (marks := self.infill):
            raise invalid(
                "suffix", "needs a code model, with fill-in-the-middle tokens; leave it out"
            )
        opening = [id for id in self.encode("", add_special_tokens)[:1] if id == self._bos]
        return [
            *opening,
            marks.prefix,
            *self.encode(prefix, False),
            marks.suffix,
            *self.continuation(suffix),
            marks.middle,
        ]

    def continuation(self, text: str) -> list[int]:
        """SentencePiece would put a space in front, unless the text follows something."""
        ids, lead = self.encode("☺" + text, False), self.encode("☺", False)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text, False)

    def spans(
        self, text: str, add_special_tokens: bool
    ) -> tuple[int, Iterator[tuple[int, int, int]]]:
        """The number of tokens; then each, and where in the text's UTF-8 it starts and stops."""
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)
        at = array("I", accumulate((len(character.encode()) for character in text), initial=0))
        # One by one, as `encoding.offsets` holds the GIL for all of them.
        offsets = (encoding.token_to_chars(index) or (0, 0) for index in range(len(encoding)))
        pairs = zip(encoding.ids, offsets, strict=True)
        return len(encoding), ((id, at[start], at[stop]) for id, (start, stop) in pairs)

    def last(self, ids: list[int], count: int) -> list[int]:
        """A model that was trained with a BOS needs it still."""
        if len(ids) > count > 1 and ids[0] == self._bos:
            return ids[:1] + ids[1 - count :]
        return ids[-count:]

    def special_among(self, texts: Iterable[str]) -> dict[str, int]:
        ids = ((text, self._inner.token_to_id(text)) for text in texts)
        return {text: id for text, id in ids if id in self.special_ids}

    def all_pieces(self) -> list[bytes]:
        added, plain = self._inner.get_added_tokens_decoder(), self._inner.decoder
        names = map(self._inner.id_to_token, range(self.vocab_size))
        return [
            bytes(map(_BYTE_OF.__getitem__, name))  # much faster than decoding it
            if isinstance(plain, decoders.ByteLevel)
            and name
            and id not in added
            and _BYTE_OF.keys() >= set(name)
            else self._pieces.get(id) or self._decode_piece(id)
            for id, name in enumerate(names)
        ]

    def token_bytes(self, id: int) -> bytes:
        """The bytes that a token adds to a text. They may be only part of a character."""
        if (piece := self._pieces.get(id)) is None:
            piece = self._pieces[id] = self._decode_piece(id)
        return piece

    def opening_token_bytes(self, id: int) -> bytes:
        """As a text's first token, where SentencePiece drops the space that it had put in."""
        piece = self.token_bytes(id)
        return piece[1:] if piece == b" " + self._decode([id]).encode() else piece

    def display(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def _decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def _decode_piece(self, id: int) -> bytes:
        name = self._inner.id_to_token(id) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        text = self._decode([*self._anchor, id]).removeprefix(self._decode(self._anchor))
        if "\ufffd" in text and all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        return text.encode()
