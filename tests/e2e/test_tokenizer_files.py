"""Models with no tokenizer.json, through a real server."""

import json

import pytest

from support import models, vocabularies
from support.hub import Hub
from support.server import Server


@pytest.mark.parametrize("name", vocabularies.WRITERS)
@pytest.mark.quick(name=["tokenizer.model"])
def test_a_model_is_served(tmp_path, name):
    folder = models.llama(tmp_path / "model", vocab_size=1200, eos_token_id=None)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    theirs = vocabularies.WRITERS[name](folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    text, wanted = "The list's 日本 2026", "é 日本🙂 the list"
    bos = [] if name == "tiktoken.model" else [1]
    with Hub(tmp_path / "cache") as hub:
        hub.add(folder)
        # One model from the Hub is enough, as its checks before the download take seconds.
        with Server.serve("a/b" if name == "tekken.json" else folder, env=hub.env) as server:
            tokens = server.http("/tokenize", {"inputs": text})[1]
            assert [token["id"] for token in tokens] == bos + theirs.encode(text)

            # A random model spells the text with all kinds of tokens, and then it must end.
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 60, "seed": 0}
            body |= {"structured_outputs": {"choice": [wanted]}}
            reply = server.http("/v1/chat/completions", body)[1]
            assert reply["usage"]["prompt_tokens"] == 1 + len(theirs.encode(text))
            assert reply["choices"][0]["message"]["content"] == wanted
            assert reply["choices"][0]["finish_reason"] == "stop"

            events = server.fetch("/v1/chat/completions", body | {"stream": True})[2].split("\n\n")
            deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events[:-2]]
            assert "".join(delta.get("content") or "" for delta in deltas) == wanted
