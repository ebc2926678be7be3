"""Images through a real server, on every HTTP API, against transformers."""

import base64
import functools
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from support import models, oracle, vision
from support.image_files import data_url, png_bomb, saved
from support.server import SLOW, Server, wait_for
from support.vision import picture

CHAT = "/v1/chat/completions"
# Steps are shorter than most images, and the caches hold only a few requests.
SMALL = "--max-batch-prefill-tokens=80", "--kv-cache-tokens=1024", "--max-total-tokens=1024"


@pytest.fixture(scope="module")
def website(tmp_path_factory):
    """A folder, and the host on loopback that serves it."""
    folder = tmp_path_factory.mktemp("website")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, website):
    folder = vision.write("idefics3", tmp_path_factory.mktemp("idefics3"))
    flags = "--dtype=float32", "--deterministic", "--speculate=0", "--max-images=4"
    allowed = f"--allowed-media-domains={website[1]}"
    with Server.serve(folder, *SMALL, *flags, allowed, faults=True) as server:
        yield server


def user(*parts):
    return {"role": "user", "content": list(parts)}


def for_openai(chat):
    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        data = given if isinstance(given, bytes) else saved(given)
        return {"type": "image_url", "image_url": {"url": data_url(data)}}

    return [m | {"content": list(map(part, m["content"]))} for m in chat]


def ask(server, *chat, **settings):
    body = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    status, reply = server.http(CHAT, body | {"messages": for_openai(chat)} | settings)
    assert status == 200, reply
    return reply


def token_ids(reply):
    return reply["choices"][0]["token_ids"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def encoded_tiles(server):
    return sum(v for name, v in server.metrics().items() if "encoded_tiles_total" in name)


def errors(server, folder, *chat, **settings):
    """How far the reply's logprobs are from transformers'. The prompts must be equal."""
    reply = ask(server, *chat, logprobs=True, **settings)
    prompt, theirs = vision.logprobs(folder, chat, token_ids(reply))
    assert reply["prompt_token_ids"] == prompt
    ours = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    return abs(theirs[len(prompt) - 1 :] - ours)


def check_against_transformers(server, folder):
    one = user("What is in ", picture(70, 45), "?")
    later = {"role": "assistant", "content": ["Fog."]}, user(picture(20, 50, 1), picture(9, 9, 2))
    for chat in ([one], [one, *later], [user("Before it: ", picture(70, 45))]):
        assert errors(server, folder, *chat).max() < 0.01


def test_logprobs_are_those_of_transformers(seeing):
    check_against_transformers(seeing, seeing.model)


@pytest.mark.full
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", [*vision.FAMILIES, "gemma4_moe"])
def test_every_family(name, shards, tmp_path):
    folder = vision.write(name, tmp_path)
    with Server.serve(folder, *SMALL, "--dtype=float32", f"--num-shard={shards}") as server:
        check_against_transformers(server, folder)


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_smolvlm():
    folder = models.hub(vision.SMOL_VLM)
    one = user(picture(640, 150), "What colours do you see?")
    several = user("Compare ", picture(100, 420, 1), " with ", picture(300, 70, 2), ".")
    with Server.serve(folder) as server:
        for message in (one, several):
            found = errors(server, folder, message, max_tokens=16)
            print(f"mean {found.mean():.4f}, max {found.max():.4f}")
            assert found.max() < 0.05
        red = user(Image.new("RGB", (400, 90), "red"), "What colour is this? Answer briefly.")
        choice = ask(server, red, ignore_eos=False, max_tokens=40)["choices"][0]
        assert "red" in choice["message"]["content"].lower() and choice["finish_reason"] == "stop"
    oracle.cached.cache_clear()


def test_two_images_of_one_size_share_only_the_blocks_before_them(seeing):
    intro = "A long introduction, which fills a few blocks of the cache by itself. " * 2
    first, other, again = (
        ask(seeing, user(intro, picture(50, 50, seed), "Well?")) for seed in (10, 11, 10)
    )
    ids = first["prompt_token_ids"]
    assert other["prompt_token_ids"] == ids
    image_id = max(set(ids), key=ids.count)
    assert 0 < cached(other) == ids.index(image_id) // 16 * 16
    assert cached(again) == (len(ids) - 1) // 16 * 16 and token_ids(again) == token_ids(first)
    assert errors(seeing, seeing.model, user(intro, picture(50, 50, 11), "Well?")).max() < 0.01


def test_a_second_question_skips_the_tower(seeing):
    before = encoded_tiles(seeing)
    ask(seeing, user(picture(64, 64, 20), "What is it?"), n=2)
    assert encoded_tiles(seeing) == before + 5
    # The question comes first, so the prefix cache cannot be what spares the tower.
    assert cached(ask(seeing, user("Where is it?", picture(64, 64, 20)))) == 0
    assert encoded_tiles(seeing) == before + 5


def test_a_seeded_reply_survives_preemption_and_a_killed_shard(seeing):
    def reply(number, seed=1, max_tokens=330):
        message = user(picture(64, 64, 30 + number), "Describe it.")
        return token_ids(ask(seeing, message, temperature=1, seed=seed, max_tokens=max_tokens))

    alone, slow = list(map(reply, range(4))), reply(4, SLOW, 6)
    load, tiles = seeing.load, encoded_tiles(seeing)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reply, range(4))) == alone
        assert seeing.load.preemptions > load.preemptions

        steps, interrupted = seeing.load.steps, threads.submit(reply, 4, SLOW, 6)
        wait_for(lambda: seeing.load.steps > steps)
        seeing.shards()[0].kill()
        assert interrupted.result() == slow
    assert seeing.load.recoveries == load.recoveries + 1 and encoded_tiles(seeing) == tiles + 5


def test_every_api_gives_the_model_the_same_image(seeing):
    data = saved(picture(40, 30, 40), "JPEG")
    expected = ask(seeing, user(data, "What?"), ignore_eos=False)
    text, count = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    _, counted = seeing.http("/tokenize", {"messages": for_openai([user(data, "What?")])})
    assert counted["tokens"] == expected["prompt_token_ids"]

    image = {"type": "input_image", "image_url": data_url(data)}
    body = {"input": [user(image, {"type": "input_text", "text": "What?"})], "temperature": 0}
    assert seeing.http("/v1/responses/input_tokens", body)[1]["input_tokens"] == count
    _, response = seeing.http("/v1/responses", body | {"max_output_tokens": 6})
    assert response["output"][0]["content"][0]["text"] == text
    follow_up = {"previous_response_id": response["id"], "input": "And?", "max_output_tokens": 1}
    usage = seeing.http("/v1/responses", follow_up)[1]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= count // 16 * 16

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    message = user({"type": "image", "source": source}, {"type": "text", "text": "What?"})
    body = {"model": seeing.model, "messages": [message]}
    assert seeing.http("/v1/messages/count_tokens", body)[1]["input_tokens"] == count
    _, answer = seeing.http("/v1/messages", body | {"max_tokens": 6, "temperature": 0})
    assert answer["content"][0]["text"] == text


def test_a_photo_of_a_phones_size_comes_inline_or_from_a_listed_host(seeing, website):
    (folder, host), photo = website, saved(picture(4000, 3000, 45), "JPEG") + bytes(5 << 20)
    (folder / "photo.jpg").write_bytes(photo)
    inline = ask(seeing, user(photo))
    part = {"type": "image_url", "image_url": {"url": f"http://{host}/photo.jpg"}}
    fetched = ask(seeing, messages=[user(part)])
    assert token_ids(fetched) == token_ids(inline) and cached(fetched) > cached(inline)


def test_a_tools_result_may_be_an_image(seeing):
    def url(seed):
        return data_url(saved(picture(64, 64, seed)))

    source = {"type": "base64", "media_type": "image/png", "data": url(50).partition(",")[2]}
    result = {"tool_use_id": "a", "content": [{"type": "image", "source": source}]}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    question = {"role": "user", "content": "Look."}
    turns = [question, {"role": "assistant", "content": [call]}]
    items = [question, {"type": "function_call", "call_id": "a", "name": "look"}]
    output = {"call_id": "a", "output": [{"type": "input_image", "image_url": url(51)}]}
    bodies = {
        "/v1/messages": {"messages": [*turns, user({"type": "tool_result"} | result)]},
        "/v1/responses": {"input": [*items, {"type": "function_call_output"} | output]},
    }
    for path, body in bodies.items():
        before = encoded_tiles(seeing)
        limit = "max_tokens" if "messages" in body else "max_output_tokens"
        status, reply = seeing.http(path, body | {limit: 1, "model": seeing.model})
        assert status == 200 and encoded_tiles(seeing) == before + 5, reply


def test_bad_images_are_refused_by_name_and_reach_no_shard(seeing):
    small, steps = saved(picture(64, 64)), seeing.load.steps
    for parts, settings, message in [
        (["Hi", png_bomb()], {}, "`messages.0.content.1` is 24000 x 24000 pixels"),
        ([small[:-200]], {}, "`messages.0.content.0` is a damaged PNG file"),
        ([b"<svg/>"], {}, "is not a PNG, JPEG, WebP or GIF"),
        ([small] * 5, {}, "(--max-images) is 4"),
        ([small, "a b " * 500], {}, "context_length_exceeded"),
        ([small], {"truncate_prompt_tokens": 20}, "cannot be truncated"),
    ]:
        status, reply = seeing.http(CHAT, {"messages": for_openai([user(*parts)])} | settings)
        assert status == 400 and message in reply["error"]["message"]
    assert seeing.load.steps == steps


def test_a_text_model_refuses_an_image(server):
    status, reply = server.http(CHAT, {"messages": for_openai([user("Hi", picture(8, 8))])})
    assert status == 400
    assert "`messages.0.content.1` is an image, but this model takes only text" in json.dumps(reply)
