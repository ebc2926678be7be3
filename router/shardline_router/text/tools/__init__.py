"""Tool calls and reasoning: how each family of models writes them."""

from shardline_router.text.tools.format import Format
from shardline_router.text.tools.harmony import Harmony
from shardline_router.text.tools.json_calls import Hermes, Llama3, Mistral
from shardline_router.text.tools.minimax import MiniMax

# In the order in which a template is tested for them.
FORMATS: dict[str, type[Format]] = {
    format.name: format for format in (MiniMax, Harmony, Mistral, Llama3, Hermes)
}


def choose_format(template: str, name: str | None) -> Format:
    found = next((own for own in FORMATS.values() if own.telltale in template), Hermes)
    return (FORMATS[name] if name else found)(template)
