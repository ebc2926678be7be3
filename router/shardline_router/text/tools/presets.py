"""The formats that --tool-format names, which also serve templates that never write a call."""

from collections.abc import Callable

from shardline_router.text.tools.format import Marks
from shardline_router.text.tools.json_calls import JsonArguments, JsonObject
from shardline_router.text.tools.literals import Literals
from shardline_router.text.tools.marked import CallSyntax
from shardline_router.text.tools.tagged import Tagged

_OBJECT = JsonObject()
SYNTAXES = {
    "hermes": CallSyntax(
        "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", _OBJECT
    ),
    "llama3": CallSyntax("", "; ", "", JsonObject(after_name='", "parameters": ')),
    "mistral": CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS]", "", JsonArguments("[ARGS]")),
    "minimax-m2": CallSyntax(
        '<minimax:tool_call>\n<invoke name="',
        '\n</invoke>\n<invoke name="',
        "\n</invoke>\n</minimax:tool_call>",
        Tagged('">', '\n<parameter name="', '">', "</parameter>"),
    ),
    "qwen3-coder": CallSyntax(
        "<tool_call>\n<function=",
        "\n</function>\n</tool_call>\n<tool_call>\n<function=",
        "\n</function>\n</tool_call>",
        Tagged(">", "\n<parameter=", ">\n", "\n</parameter>"),
    ),
    "lfm2": CallSyntax("<|tool_call_start|>[", ", ", "]<|tool_call_end|>", Literals()),
    "phi4-mini": CallSyntax("<|tool_call|>[", ", ", "]<|/tool_call|>", _OBJECT),
    "granite": CallSyntax("<|tool_call|>[", ", ", "]", _OBJECT),
}
OLDER_MISTRAL = CallSyntax("[TOOL_CALLS][", ", ", "]", _OBJECT)  # before `[ARGS]`
NAMES = (*SYNTAXES, "gpt-oss")

# The first of these that a template has, or else its vocabulary, chooses the format.
SIGNATURES = {
    "<minimax:tool_call>": "minimax-m2",
    "<|channel|>": "gpt-oss",
    "[TOOL_CALLS]": "mistral",
    "ipython": "llama3",
    "<function=": "qwen3-coder",
    "<|tool_call_start|>": "lfm2",
    "<|tool_list_start|>": "lfm2",
    "<|/tool_call|>": "phi4-mini",
    "<|/tool|>": "phi4-mini",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
}
REASONING_MARKS = (
    Marks("<think>", "</think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),
)
# These end a turn that has calls, but some checkpoints do not list them as EOS tokens.
TURN_ENDS = (
    "<|eom_id|>",
    "<|call|>",
    "<|return|>",
    "<|tool_response>",
    "<|observation|>",
    "<|calls|>",
)


def by_signature(has: Callable[[str], bool]) -> str | None:
    return next((name for signature, name in SIGNATURES.items() if has(signature)), None)
