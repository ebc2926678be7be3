"""The interactive commands (`generate` and `chat`) and the web pages."""

import json
import os
import pty
import re
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect, sync_playwright

from support import models
from support.server import SHARDLINE, SLOW, Server, free_port, run

HTML = ["<img/src=x/", 'onerror="window.hacked=1">', "<b>bold</b>"]
CHAINS = [["▁html", *HTML, "</s>"], ["▁title", "\x1b]0;mine\x07", "▁done", "</s>"]]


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


@pytest.fixture
def page(server):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.sent, errors = [], []
        page.on("request", lambda request: page.sent.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors and all(request.url.startswith(server.url) for request in page.sent)


def test_the_playground_and_the_docs(server, page):
    page.goto(f"{server.url}/playground")
    page.get_by_label("API key").fill("sesame")
    page.get_by_label("API key").blur()
    expect(page.locator("option")).to_have_text(["<i>m</i>", "pirate"])
    page.get_by_label("Model or adapter").select_option("pirate")
    page.get_by_label("Temperature").fill("0")

    def say(text):
        page.locator("#message").fill(text)
        page.locator("#message").press("Enter")

    say("<u>a</u> html")
    expect(page.locator(".answer .token")).to_have_text(HTML)
    expect(page.locator("#send")).to_have_text("Send")
    assert page.locator("#chat :is(img, b, u)").count() == 0 and not page.evaluate("window.hacked")
    (body,) = [request.post_data_json for request in page.sent if request.method == "POST"]
    assert (body["model"], body["temperature"]) == ("pirate", 0)
    title = page.locator(".token").first.get_attribute("title")
    colour = page.locator(".token").first.evaluate("e => getComputedStyle(e).backgroundColor")
    assert title == "0.4%" and "255, 120, 0, 0.5" in colour  # padding ids have the other 99.6%

    page.get_by_label("Seed").fill(str(SLOW))
    say("on")
    expect(page.locator("#kv")).to_contain_text(re.compile(r"^[1-9]\d* of [1-9]"))
    expect(page.locator("#speed")).to_have_text(re.compile(r"^\d\.\d$"))
    page.get_by_role("button", name="Stop").click()
    server.wait_idle()
    page.get_by_label("Max tokens").fill("9999")
    say("more")
    expect(page.get_by_role("alert")).to_contain_text("max_tokens")
    expect(page.locator("#message")).to_have_value("more")

    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("POST /generate_stream")).to_be_visible()
    page.get_by_role("link", name="ChatBody").first.click()
    expect(page.get_by_text("parallel_tool_calls")).to_be_visible()


def test_cors_is_off(server):
    headers = server.fetch("/info", origin="https://app.example")[1]
    assert "access-control-allow-origin" not in headers
