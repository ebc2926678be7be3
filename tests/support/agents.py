"""A scripted model that works through a tool loop, and the real clients that drive it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import models

ROOT = Path(__file__).parents[2]
CLIENT_PYTHON = ROOT / ".tools/clients/bin/python"
NODE_MODULES = ROOT / ".tools/node/node_modules"

# The model calls the first of a request's tools that is listed here, with these arguments.
CALLS = {
    "get_weather": {"city": "São Paulo", "days": 2},
    "exec_command": {"cmd": "echo shardline-ok"},
    "apply_patch": {"input": "*** Begin Patch\n*** End Patch"},
    "crm__lookup": {"id": 7},
}
CALL_REASONING, ANSWER_REASONING = "I need {}.", "That is all I need."
ANSWER = "It is sunny today."
# It answers after a tool's result, unless the result has this text. Then it calls again.
AGAIN = "try again"

# The model sees only its last token, so each assistant turn opens with the word of its script.
# Long system texts are cut, as every byte is a token here.
_TEMPLATE = """
{%- set known = (tools or []) | map(attribute='function.name') | select('in', CALLS) | list %}
{%- macro opening(before) %}
  {%- set answered = before and before.role == 'tool' and AGAIN not in before.content %}
  {{- '[assistant]{' + (known[0] if known and not answered else 'answer') + '}' }}
{%- endmacro %}
{%- for tool in tools or [] %}{{ '[tool] ' + (tool.function | tojson)[:400] + '\\n' }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {{- opening(loop.previtem) }}
    {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
      {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
  {%- else %}
    {{- '[' + m.role + '] ' + (m.content[:2000] if m.role == 'system' else m.content) }}
  {%- endif %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ opening(messages[-1]) }}{% endif %}
"""


def agent_model(folder):
    """Writes a model that reasons and calls a tool, and then reasons and answers. Serve it with
    any temperature up to 1."""
    chains = [["{answer}", f"<think>{ANSWER_REASONING}</think>", "It is", " sunny", " today."]]
    for name, arguments in CALLS.items():
        text = json.dumps(arguments, ensure_ascii=False)
        chains.append(
            [
                f"{{{name}}}",
                f"<think>{CALL_REASONING.format(name)}</think>",
                f'<tool_call>{{"name": "{name}", "arguments": {text[:7]}',
                f"{text[7:]}}}</tool_call>",
            ]
        )
    tokenizer = models.scripted(
        folder, [[*chain, "</s>"] for chain in chains], max_position_embeddings=32768
    )
    tokenizer.add_tokens([token for chain in chains for token in chain])
    tokenizer.save(str(folder / "tokenizer.json"))
    constants = f"{{% set CALLS = {list(CALLS)} %}}{{% set AGAIN = {AGAIN!r} %}}"
    (folder / "chat_template.jinja").write_text(constants + _TEMPLATE)
    return folder


def run_client(*command, timeout=120, **variables):
    """Runs a real client with a new home and only these variables. Returns what it printed."""
    if not Path(command[0]).exists():
        pytest.skip("the real clients are not installed; run `make clients`")
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "DO_NOT_TRACK": "1"} | variables
        done = subprocess.run(
            list(map(str, command)), env=env, cwd=home, stdin=subprocess.DEVNULL,
            capture_output=True, text=True, timeout=timeout,
        )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
