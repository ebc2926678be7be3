"""OpenAI's own clients, unchanged, finish a tool loop on the scripted model."""

import json
import re
import select
import socket

from support import agents
from support.server import ROOT


def test_the_openai_client_and_openai_agents(agent):
    printed = agents.run_client(
        agents.CLIENT_PYTHON,
        ROOT / "tests/clients/openai_tool_loops.py",
        OPENAI_BASE_URL=f"{agent.url}/v1",
        OPENAI_API_KEY="dummy",
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )
    expected = {"calls": [agents.CALLS["get_weather"]], "answer": agents.ANSWER}
    assert list(json.loads(printed).values()) == [expected] * 6


def test_codex_with_the_configuration_in_the_docs(agent, tmp_path, stack):
    config = re.search("```toml\n(.*?)```", (ROOT / "docs/responses.md").read_text(), re.S)[1]
    config = config.replace("http://127.0.0.1:3000", agent.url).replace("MODEL", "agent")
    (tmp_path / "config.toml").write_text(config)
    # Whatever Codex sends to another host would come here instead.
    trap = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
    printed = agents.run_client(
        agents.NODE_MODULES / ".bin/codex", "exec", "--json", "--skip-git-repo-check", "Say ok.",
        CODEX_HOME=str(tmp_path), SHARDLINE_API_KEY="dummy",
        http_proxy=proxy, https_proxy=proxy, no_proxy="127.0.0.1",
    )  # fmt: skip
    events = list(map(json.loads, printed.splitlines()))
    items = {e["item"]["type"]: e["item"] for e in events if e["type"] == "item.completed"}
    assert "echo shardline-ok" in items["command_execution"]["command"], printed
    assert items["agent_message"]["text"] == agents.ANSWER
    assert events[-1]["type"] == "turn.completed" and events[-1]["usage"]["cached_input_tokens"]
    assert not select.select([trap], [], [], 0)[0]
