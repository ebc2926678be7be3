"""The interactive commands (`generate` and `chat`) and the web pages."""

import json
import os
import pty
import re
import select
import subprocess

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

from support import agents, models
from support.browser import browser_fixture, page_fixture, posted, say  # noqa: F401
from support.server import SHARDLINE, SLOW, Server, free_port, run, wait_for

HTML = ["<img/src=x/", 'onerror="window.hacked=1">', "<b>bold</b>"]
MARKDOWN = [
    "# Plan\n\n1. **one**\n2. [docs](https://example.com/a)\n\n```py\nprint(",
    '"<i>")\n```\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n',
    "[bad](javascript:alert(1)) ![pixel](https://example.com/p.png)",
]
CHAINS = [
    ["▁html", *HTML, "</s>"],
    ["▁title", "\x1b]0;mine\x07", "▁done", "</s>"],
    ["▁markdown", *MARKDOWN, "</s>"],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, adapter = tmp_path_factory.mktemp("scripted"), tmp_path_factory.mktemp("adapter")
    models.scripted(folder, CHAINS)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %} {{ m.content }}{% endfor %}"
    )
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    weights = {name.format("A"): torch.zeros(1, 384), name.format("B"): torch.zeros(384, 1)}
    safetensors.torch.save_file(weights, adapter / "adapter_model.safetensors")
    flags = (
        f"--lora-adapters=pirate={adapter}@main",
        "--api-key=sesame",
        "--served-model-name=<i>m</i>",
    )
    with Server.serve(folder, *flags, key="sesame", faults=True) as running:
        running.flags = f"--address={running.address}", "--api-key=sesame", "--temperature=0"
        yield running


def test_generate(server, tmp_path):
    assert run("generate", "title", *server.flags).stdout == "\x1b]0;mine\x07 done\n"
    (tmp_path / "schema").write_text('{"const": "é"}\r\n', "utf-16")
    piped = run("generate", *server.flags, f"--json-schema={tmp_path}/schema", input="\ufeffhtml")
    assert json.loads(piped.stdout) == "é"
    lost = run("generate", "a", f"--address=127.0.0.1:{free_port()}")
    assert (lost.returncode, lost.stdout) == (1, "") and "is a server ready" in lost.stderr


def test_chat_keeps_its_history_and_a_terminal_gets_no_escapes(server):
    ours, theirs = pty.openpty()
    before = server.metrics()["shardline_prompt_tokens_total"]
    command = [SHARDLINE, "chat", *server.flags]
    subprocess.run(command, input=b"title\n\nhtml\n/clear\nhtml\n", stdout=theirs, check=True)
    lines = os.read(ours, 4096).decode().splitlines()
    os.close(ours), os.close(theirs)
    assert lines == ["\\x1b]0;mine\\x07 done", "".join(HTML), "".join(HTML)]
    second = [
        {"role": "user", "content": text} for text in ("title", "\x1b]0;mine\x07 done", "html")
    ]
    length = len(server.client.tokenize(second).tokens)
    assert server.metrics()["shardline_prompt_tokens_total"] - before == 1 + length + 1


def test_chat_at_a_terminal_keeps_a_paste_as_one_message(server):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        [SHARDLINE, "chat", *server.flags], stdin=theirs, stdout=theirs, stderr=theirs,
        env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
    )  # fmt: skip
    screen = bytearray()

    def shown(pattern):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return re.search(pattern, screen, re.S)

    def send(keys, until):
        """Types the keys, and waits for this pattern and then the next prompt."""
        screen.clear()
        os.write(ours, keys)
        wait_for(lambda: shown(until + rb".*> $"))

    try:
        send(b"", b"Type /help")
        assert b"\x1b[?2004h" in screen  # This asks the terminal to mark pastes.
        for keys, message in [
            (b"\x1b[200~  a\r\r\tb \\\r/clear\r\x1b[201~c html\r", "  a\n\n\tb \\\n/clear\nc html"),
            (b"no marks \\\r\rc html\r", "no marks \\\n\nc html"),
        ]:
            before = server.metrics()["shardline_prompt_tokens_total"]
            send(keys, b"bold</b>")
            length = len(server.client.tokenize([{"role": "user", "content": message}]).tokens)
            assert server.metrics()["shardline_prompt_tokens_total"] - before == length
            assert screen.count(b"a second") == 1
            send(b"/clear\r", b"/clear")
        os.write(ours, b"typed\\\r")
        wait_for(lambda: shown(rb"typed\\.*  $"))
        send(b" html\r", b"bold</b>")
        send(b"/help\r", b"start a new conversation")
        os.write(ours, b"/exit\r")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours), os.close(theirs)


def test_chat_says_when_it_is_pointed_at_the_http_port(server):
    for address in (f"{server.host}:{server.port}", f"{server.url}/v1"):
        ended = run("chat", f"--address={address}", input="")
        assert ended.returncode == 1 and re.search("is an HTTP .* gRPC port", ended.stderr)


def test_only_a_browser_gets_the_playground_at_the_root(server):
    status, headers, text = server.fetch("/", accept="text/html,*/*;q=0.8")
    assert (status, text, headers["vary"]) == (200, server.fetch("/playground")[2], "accept")
    assert "default-src 'self'" in headers["content-security-policy"]
    for accept in ({}, {"accept": "*/*"}, {"accept": "application/json"}):
        assert server.fetch("/", **accept)[::2] == server.fetch("/health")[::2]
    body = {"inputs": "title", "parameters": {"max_new_tokens": 1}}
    assert "generated_text" in server.fetch("/", body, accept="text/html")[2]


def test_the_playground_and_the_docs(server, page):
    page.goto(f"{server.url}/playground")
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("API key").blur()
    expect(page.locator("[name=model] option")).to_have_text(["<i>m</i>", "pirate"])
    page.get_by_label("Model or adapter").select_option("pirate")
    page.get_by_label("Temperature").fill("0")

    say(page, "<u>a</u> html")
    expect(page.locator(".answer")).to_have_text("".join(HTML))
    expect(page.locator("#send")).to_have_text("Send")
    assert page.locator("#chat :is(img, b, u)").count() == 0
    page.get_by_label("Show tokens").check()
    expect(page.locator(".answer .token")).to_have_text(HTML)
    assert page.locator("#chat :is(img, b, u)").count() == 0 and not page.evaluate("window.hacked")
    (body,) = posted(page)
    assert (body["model"], body["temperature"]) == ("pirate", 0)
    title = page.locator(".token").first.get_attribute("title")
    colour = page.locator(".token").first.evaluate("e => getComputedStyle(e).backgroundColor")
    assert title == "0.4%" and "255, 120, 0, 0.5" in colour  # padding ids have the other 99.6%

    page.get_by_label("Seed").fill(str(SLOW))
    say(page, "on")
    expect(page.locator("#kv")).to_contain_text(re.compile(r"^[1-9]\d* of [1-9]"))
    expect(page.locator("#speed")).to_have_text(re.compile(r"^\d\.\d$"))
    page.get_by_role("button", name="Stop").click()
    server.wait_idle()
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Temperature").fill("2")  # Off its script, the greedy reply has no text.
    say(page, "on")
    expect(page.locator(".answer").nth(1)).not_to_be_empty()
    page.reload()  # What has arrived is kept, and the rest is cancelled.
    expect(page.locator(".answer").nth(1)).not_to_be_empty()
    expect(page.locator("#send")).to_have_text("Send")
    server.wait_idle()
    page.get_by_label("Temperature").fill("9999")
    say(page, "more")
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(page.locator("#message")).to_have_value("more")

    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("POST /generate_stream")).to_be_visible()
    page.get_by_role("link", name="ChatBody").first.click()
    expect(page.get_by_text("parallel_tool_calls").first).to_be_visible()


def test_the_playground_shows_markdown_and_survives_a_reload(server, page):
    page.goto(f"{server.url}/")
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("API key").blur()
    page.get_by_label("Model or adapter").select_option("pirate")
    page.get_by_label("Temperature").fill("0")
    say(page, "markdown")
    expect(page.locator(".answer")).to_contain_text("pixel")
    expect(page.locator("#send")).to_have_text("Send")
    page.locator("#message").fill("a draft")
    page.reload()

    expect(page.locator(".answer ol > li")).to_have_text(["one", "docs"])
    expect(page.locator(".answer pre")).to_have_text('print("<i>")')
    expect(page.locator(".answer td")).to_have_text(["1", "2"])
    links = page.locator(".answer a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://example.com/a", "https://example.com/p.png"]
    expect(page.locator("#message")).to_have_value("a draft")
    assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")
    say(page, "title")
    expect(page.locator(".answer").last).to_contain_text("done")
    body = posted(page)[-1]
    assert (body["model"], body["temperature"]) == ("pirate", 0)
    assert [m["content"] for m in body["messages"]] == ["markdown", "".join(MARKDOWN), "title"]

    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("option", has_text="<i>m</i>")).to_be_attached()
    expect(page.locator("#chat")).to_be_empty()


def test_a_tool_loop_in_the_playground_on_a_phone(agent, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{agent.url}/")
    page.get_by_role("button", name="Settings").click()
    page.get_by_text("Tools", exact=True).click()
    page.get_by_role("button", name="Use an example").click()
    page.get_by_role("button", name="Settings").click()
    say(page, "Is it warm?")
    page.get_by_label("Result of get_weather").fill("<b>sunny</b>")
    page.reload()

    assert json.loads(page.locator(".arguments").inner_text()) == agents.CALLS["get_weather"]
    thoughts = page.get_by_text(agents.CALL_REASONING.format("get_weather"))
    expect(thoughts).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(thoughts).to_be_visible()
    page.get_by_role("button", name="Send results").click()
    expect(page.locator(".answer").last).to_have_text(agents.ANSWER)
    expect(page.locator(".result")).to_have_text("<b>sunny</b>")
    _, called, result = posted(page)[-1]["messages"]
    assert called["reasoning"] == thoughts.inner_text()
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360


RENDER = """async (texts) => {
    const { element, markdown } = await import("./markdown.js");
    return texts.map((text) => element("div", {}, markdown(text)).innerHTML);
}"""
RENDERED = {
    "a *b* **c *d*** ~~e~~": "<p>a <em>b</em> <strong>c <em>d</em></strong> <del>e</del></p>",
    "snake_case_name, 2*3*4 and \\*a\\*": "<p>snake_case_name, 2*3*4 and *a*</p>",
    "`` a`**b** ``": "<p><code>a`**b**</code></p>",
    "a\r\n- b\r\n  - c\r\n\r\n- d": "<p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li>"
    "<li><p>d</p></li></ul>",
    "3. a\n   ```\n   b\n\n    c": '<ol start="3"><li><p>a</p><figure><pre><code>b\n\n c</code>'
    "</pre></figure></li></ol>",
    "````\n```\n````\nb": "<figure><pre><code>```</code></pre></figure><p>b</p>",
    "> ## a\n\n* * *": "<blockquote><h3>a</h3></blockquote><hr>",
    "a | b\n:-:|-\n`c\\|d` | e": '<div class="wide"><table><tr><th class="center">a</th><th>b</th>'
    '</tr><tr><td class="center"><code>c|d</code></td><td>e</td></tr></table></div>',
    "see http://a.example/b.": '<p>see <a href="http://a.example/b">http://a.example/b</a>.</p>',
    "[a](http://b.example/c_(d))": '<p><a href="http://b.example/c_(d)">a</a></p>',
    "<script>a</script> &amp;": "<p>&lt;script&gt;a&lt;/script&gt; &amp;amp;</p>",
    **{
        f"[a]({target})": f"<p>[a]({target})</p>"
        for target in ("JaVaScRiPt:alert(1)", "data:text/html,a", "//b.example", "/metrics")
    },
}


def test_markdown(server, page):
    page.goto(f"{server.url}/docs")
    extras = r'<figcaption>.*?</figcaption>| (title|target|rel)="[^"]*"| class=""'
    found = [re.sub(extras, "", html) for html in page.evaluate(RENDER, list(RENDERED))]
    assert dict(zip(RENDERED, found, strict=True)) == RENDERED
    # A model that repeats itself overflows no stack, and loses none of its text.
    loops = [piece * 3000 + "end" for piece in ("> ", "- ", "*a ", "**a ", "[a](", "` ", "|", " ")]
    assert all("end" in html for html in page.evaluate(RENDER, loops))


def test_cors_is_off(server):
    headers = server.fetch("/info", origin="https://app.example")[1]
    assert "access-control-allow-origin" not in headers
