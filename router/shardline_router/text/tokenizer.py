import hashlib
import re
from pathlib import Path

import tokenizers

from shardline_router.errors import StartupError
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.files import read_settings, read_text

# Byte-level BPE writes the printable bytes as themselves, and numbers the others from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise StartupError(
                f"{path} is missing; write it with transformers: "
                "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
            )
        source = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises no narrower type
            raise StartupError(f"{path} is not a tokenizer ({error}); download it again") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        added = self._inner.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self._pieces = {id: added[id].content.encode() for id in self.special_ids}
        # Decoders trim the start of a text, so a token is decoded after this one.
        self._anchor = self._inner.encode("a", add_special_tokens=False).ids[-1:]

        settings = read_settings(folder / "tokenizer_config.json")
        named = {
            name: text
            for source in (read_settings(folder / "special_tokens_map.json"), settings)
            for name, value in source.items()
            if name.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self.template = ChatTemplate.load(folder, settings, named)
        self._bos = self._id_of(named.get("bos_token"))
        ends = [self._id_of(named.get("eos_token"))]
        for name in ("generation_config.json", "config.json"):
            listed = read_settings(folder / name).get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        self.eos_ids = frozenset(id for id in ends if isinstance(id, int) and id >= 0)

    def _id_of(self, token: str | None) -> int | None:
        return self._inner.token_to_id(token) if token else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that releases the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # The text had written its own BOS.
        if ids[:2] == [self._bos] * 2 and encoding.special_tokens_mask[:2] == [1, 0]:
            del ids[0]
        return ids

    def piece(self, id: int) -> bytes:
        """The bytes that a token adds to a text. They may be only part of a character."""
        if (piece := self._pieces.get(id)) is None:
            piece = self._pieces[id] = self._decode_piece(id)
        return piece

    def opening_piece(self, id: int) -> bytes:
        """As a text's first token, where SentencePiece drops the space that it had put in."""
        piece = self.piece(id)
        return piece[1:] if piece == b" " + self._decode([id]).encode() else piece

    def display(self, id: int) -> str:
        return self.piece(id).decode(errors="replace")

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
