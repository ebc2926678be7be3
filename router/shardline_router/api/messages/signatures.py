"""The signatures of thinking blocks. They prove nothing here, but clients drop unsigned blocks."""

import base64
import secrets

_CARRIES_TEXT = "text:"


def new_signature(omitted: str) -> str:
    """If the caller asked not to see the thinking, the signature carries it to the next turn."""
    if omitted:
        return _CARRIES_TEXT + base64.b64encode(omitted.encode()).decode()
    return secrets.token_hex(8)  # Some clients take blocks with one signature for duplicates.


def omitted_thinking(signature: str) -> str:
    """The text that a signature carries, if any. Raises ValueError if it was damaged."""
    if not signature.startswith(_CARRIES_TEXT):
        return ""
    return base64.b64decode(signature.removeprefix(_CARRIES_TEXT), validate=True).decode()
