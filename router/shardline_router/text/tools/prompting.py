"""For a chat template without tool support, writes tools and calls into the text, Hermes style."""

from typing import Any

from shardline_router.text.grammar_builder import dumps

_INSTRUCTION = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "its name", "arguments": {{...}}}}
</tool_call>

"""


def inline_tools(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    turns: list[tuple[dict[str, Any], list[str]]] = []
    for message in messages:
        texts = [message["content"]] if message["content"] else []
        if message["role"] == "tool":
            texts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
            if turns and turns[-1][0]["role"] == "tool":
                turns[-1][1].extend(texts)  # many templates insist on turns that alternate
                continue
        for call in message.get("tool_calls", ()):
            texts.append(f"<tool_call>\n{dumps(call['function'])}\n</tool_call>")
        turns.append((message, texts))
    plain = [
        message
        | {"content": "\n".join(texts)}
        | ({"role": "user"} if message["role"] == "tool" else {})
        for message, texts in turns
    ]
    if tools:  # in the first message, as some templates refuse a system role
        listed = "\n".join(map(dumps, tools))
        plain[0]["content"] = _INSTRUCTION.format(listed) + plain[0]["content"]
    return plain
