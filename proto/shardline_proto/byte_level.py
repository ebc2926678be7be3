"""The characters in which byte-level BPE spells its tokens' bytes."""

import codecs

# It writes the printable bytes as themselves, and numbers the others from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_ALPHABET = "".join(sorted(BYTE_OF, key=BYTE_OF.__getitem__))


def spell(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _ALPHABET)[0]
