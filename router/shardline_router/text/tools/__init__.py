"""Tool calls and reasoning: how each family of models writes them."""

from shardline_router.text.tools.format import ToolFormat
from shardline_router.text.tools.harmony import Harmony
from shardline_router.text.tools.json_calls import Hermes, Llama3, Mistral
from shardline_router.text.tools.minimax import MiniMax

# The first format whose signature is in the chat template is chosen.
FORMATS: dict[str, type[ToolFormat]] = {
    format.name: format for format in (MiniMax, Harmony, Mistral, Llama3, Hermes)
}


def choose_format(template: str, name: str | None) -> ToolFormat:
    """Uses the named format (--tool-format), or else detects one from the chat template."""
    found = next((format for format in FORMATS.values() if format.signature in template), Hermes)
    return (FORMATS[name] if name else found)(template)
