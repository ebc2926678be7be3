"""A vision model, an embedder and a reranker on one server, as seen through gRPC, the Python
client, `shardline chat` and the playground."""

import asyncio
import base64
import io
import json
import math
import re
import shlex

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image, ImageOps
from playwright.sync_api import expect

from shardline import AsyncClient, Ranked, ShardlineError
from shardline._client import requests
from shardline._client.errors import rpc_errors
from shardline_proto import generation_pb2 as pb
from shardline_proto import generation_pb2_grpc
from shardline_router.core.parsing import parsed_message_bytes
from support import encoders, vision
from support.browser import browser_fixture, page_fixture, posted, say  # noqa: F401
from support.server import ROOT, Server, run, wait_for

ADMIN = (("authorization", "Bearer root"),)
# Their results are joined, so 2,048 vectors are over the 4 MiB that gRPC accepts by default.
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
DIMENSIONS = len(MODES) * encoders.WIDTH
TEXTS = ["the cat", "a much longer text about nothing", "é"]
LONG = "a " * 200
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
MAX_BYTES, MAX_IMAGES, MAX_PIXELS = 400_000, 3, 1_000_000


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """The Admin service loads all but the first model."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("sees", "embed", "rerank"):
        (folder / name).mkdir()
    vision.write("idefics3", folder / "sees")
    encoders.embedder(folder / "embed", modes=MODES, prompts={"query": "find: "})
    encoders.reranker(folder / "rerank")
    flags = (
        "--served-model-name=sees", f"--model-folder={folder}", f"--payload-limit={MAX_BYTES}",
        f"--max-images={MAX_IMAGES}", f"--max-image-pixels={MAX_PIXELS}",
    )  # fmt: skip
    with (
        Server.serve(folder / "sees", *flags, env={"SHARDLINE_ADMIN_KEY": "root"}) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        server.folder, server.channel = folder, channel
        server.stub = generation_pb2_grpc.GenerationStub(channel)
        for name in ("embed", "rerank"):
            admin(server, "LoadModel", source=name)
        yield server


def admin(server, method, key=ADMIN, **fields):
    call = getattr(generation_pb2_grpc.AdminStub(server.channel), method)
    with rpc_errors():
        return call(getattr(pb, f"{method}Request")(**fields), metadata=key)


def refusal(call, *args, **options):
    with pytest.raises(ShardlineError) as caught:
        call(*args, **options)
    return caught.value


def with_async_client(server, call):
    async def main():
        async with AsyncClient(server.address) as client:
            return await call(client)

    return asyncio.run(main())


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_info_describes_any_model_and_lists_all(app):
    info = app.client.info()
    assert list(info.models) == [
        pb.Model(id="sees", task=pb.MODEL_TASK_GENERATE, takes_images=True, ready=True),
        pb.Model(id="embed", task=pb.MODEL_TASK_EMBED, ready=True, dimensions=DIMENSIONS),
        pb.Model(id="rerank", task=pb.MODEL_TASK_CLASSIFY, ready=True),
    ]
    assert (info.model_id, info.takes_images, info.limits.max_images) == ("sees", True, MAX_IMAGES)
    other = with_async_client(app, lambda client: client.info("embed"))
    assert (other.architecture, other.task) == ("bert", pb.MODEL_TASK_EMBED)
    assert (other.limits.max_input_tokens, other.limits.max_images) == (encoders.MAX_LENGTH, 0)
    assert refusal(app.client.info, "nobody").code == grpc.StatusCode.NOT_FOUND


def test_a_model_with_another_task_is_refused(app):
    for error in (
        refusal(app.client.generate, "a", model="embed"),
        refusal(app.client.embed, "a", model="rerank"),
        refusal(app.client.rerank, "a", ["b"], model="sees"),
    ):
        assert (error.reason, error.field) == ("INVALID", "model")


def test_embed_gives_the_vectors_of_the_http_route(app):
    _, reply = app.http("/v1/embeddings", {"input": TEXTS, "encoding_format": "base64"})
    expected = [
        np.frombuffer(base64.b64decode(e["embedding"]), "<f4").tolist() for e in reply["data"]
    ]
    assert app.client.embed(TEXTS) == expected and type(app.client.embed(TEXTS)[0]) is list
    assert with_async_client(app, lambda client: client.embed(iter(TEXTS))) == expected
    ids = [token.id for token in app.client.tokenize(TEXTS[0], model="embed").tokens]
    assert app.client.embed(TEXTS[0]) == app.client.embed(ids) == expected[0]
    assert app.client.embed([np.array(ids), TEXTS[1]]) == expected[:2]
    request = pb.EmbedRequest(inputs=[{"text": text} for text in TEXTS])
    assert app.stub.Embed(request).usage.prompt_tokens == reply["usage"]["prompt_tokens"]


def test_the_options_of_embed(app):
    embed = app.client.embed
    raw = embed("a", normalize=False)
    assert math.hypot(*raw) > 2
    assert embed("a", dimensions=8) == pytest.approx(np.array(raw[:8]) / math.hypot(*raw[:8]))
    assert embed("a", prompt_name="query") == embed("find: a") != embed("a")
    assert embed(LONG, truncate=True) == embed("a " * (encoders.MAX_LENGTH - 2))
    assert refusal(embed, "a", dimensions=0).field == "dimensions"
    assert refusal(embed, "a", prompt_name="nothing").field == "prompt_name"
    assert refusal(embed, []).field == "inputs"


def test_a_refused_input_has_its_index(app):
    def send(*inputs):
        with rpc_errors():
            app.stub.Embed(pb.EmbedRequest(inputs=inputs))

    for error, expected in [
        (refusal(app.client.embed, ["a", "b", LONG]), ("CONTEXT_OVERFLOW", "inputs", 2)),
        (refusal(app.client.embed, [LONG]), ("CONTEXT_OVERFLOW", "inputs", 0)),
        (refusal(app.client.embed, ["a", [4000]]), ("INVALID", "inputs", 1)),
        (refusal(app.client.embed, ["a", None]), ("INVALID", "input", 1)),
        (refusal(send, {"text": "a"}, {}), ("INVALID", "inputs", 1)),
        (refusal(app.client.rerank, "a", ["b", LONG]), ("CONTEXT_OVERFLOW", "documents", 1)),
        (refusal(app.client.rerank, "a", "b"), ("INVALID", "documents", None)),
    ]:
        assert (error.reason, error.field, error.index) == expected


def test_a_reply_over_4_mib_reaches_both_clients(app):
    texts = [*["a"] * 2047, "b"]
    vectors = app.client.embed(texts)
    assert 4 * sum(map(len, vectors)) > 4 << 20 and vectors[-2:] == app.client.embed(["a", "b"])
    assert with_async_client(app, lambda client: client.embed(texts)) == vectors


def test_rerank_gives_the_scores_of_the_http_route(app):
    _, reply = app.http("/v1/rerank", {"query": "cat", "documents": TEXTS})
    expected = [
        Ranked(r["index"], pytest.approx(r["relevance_score"]), TEXTS[r["index"]])
        for r in reply["results"]
    ]
    assert app.client.rerank("cat", TEXTS) == expected and len(expected) == 3
    assert with_async_client(app, lambda c: c.rerank("cat", TEXTS, top_n=2)) == expected[:2]
    best = app.client.rerank("cat", TEXTS, raw_scores=True)[0]
    assert 1 / (1 + math.exp(-best.score)) == expected[0].score
    assert app.client.rerank("cat", [LONG], truncate=True)[0].document == LONG


def test_every_form_of_an_image_gives_the_same_reply(app, tmp_path):
    picture = vision.picture(50, 30)
    (path := tmp_path / "a.png").write_bytes(data := saved(picture))
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    reply = app.client.generate(user("Look.", data, "What?"), **GREEDY)
    chat = user("Look.", picture, "What?")
    prompt, logprobs = vision.logprobs(app.folder / "sees", chat, [t.id for t in reply.tokens])
    assert reply.usage.prompt_tokens == len(prompt)
    assert [token.logprob for token in reply.tokens] == pytest.approx(logprobs[-4:], abs=0.05)
    for image in (
        path,
        picture,
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "image": picture},
        pb.Part(image=pb.Image(url=url)),
    ):
        assert app.client.generate(user("Look.", image, "What?"), **GREEDY).tokens == reply.tokens
    assert with_async_client(app, lambda c: c.generate(chat, **GREEDY)).tokens == reply.tokens
    other = user("Look.", vision.picture(50, 30, seed=1), "What?")
    assert app.client.generate(other, **GREEDY).tokens != reply.tokens


def test_a_bad_image_is_named(app, server):
    good = vision.picture(20, 20)
    for image in (b"not an image", pb.Image(), {"image": f"{app.url}/a.png"}):
        assert refusal(app.client.generate, user(image, "a")).field == "messages"
    error = refusal(app.client.generate, [user(good), user(b"not an image")], max_tokens=1)
    assert (error.field, error.index) == ("inputs", 1)
    assert "image" in refusal(server.client.generate, user(good, "a")).message


def test_a_pil_image_keeps_its_look_and_loses_its_private_tags():
    def sent(image):
        (part,) = requests.generate(user(image), {}).chat.messages[0].parts
        return Image.open(io.BytesIO(part.image.data))

    picture = vision.picture(30, 20)
    for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "HSV"):
        image = picture.convert(mode)
        assert sent(image).convert("RGB").tobytes() == image.convert("RGB").tobytes()
    for mode in ("I", "I;16", "I;16B"):
        assert sent(Image.new(mode, (2, 2), 40_000)).getpixel((0, 0)) == 40_000
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "the camera's maker"
    photo = sent(Image.open(io.BytesIO(saved(picture, "JPEG", exif=exif))))
    assert dict(photo.getexif()) == {0x0112: 6} and ImageOps.exif_transpose(photo).size == (20, 30)
    assert sent(noise(1700, 1700)).format == "JPEG"
    broken = Image.open(io.BytesIO(saved(noise(50, 50))[:2000]))
    assert "cannot be encoded" in refusal(sent, broken).message


def test_an_image_s_bytes_are_not_charged_as_json():
    def estimate(**image):
        request = pb.GenerateRequest(chat={"messages": [{"parts": [{"image": image}]}]})
        return parsed_message_bytes(request.SerializeToString(), pb.GenerateRequest)

    size = 200_000  # more than the limit on objects
    assert 2 * size < estimate(data=b"{" * size) < 3 * size < estimate(url="a" * size)


def test_the_examples_of_the_guide(app, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vision.picture(40, 40).save("photo.png")
    guide = (ROOT / "docs/grpc-clients.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    first, second = [code for code in examples if ".embed(" in code or "photo.png" in code]
    for code in (first, second):
        exec(code.replace("localhost:50051", app.address), {})
    assert capsys.readouterr().out.startswith(f"2 vectors of {DIMENSIONS} numbers\n")


def chat(server, typed, *flags):
    flags = f"--address={server.address}", "--temperature=0", "--max-tokens=6", *flags
    return run("chat", *flags, input=typed)


def test_chat_takes_images_however_their_paths_are_written(app, tmp_path):
    (path := tmp_path / "it's my cat.png").write_bytes(saved(vision.picture(50, 30)))
    noise(1200, 900).save(large := tmp_path / "large.png")
    ways = str(path), shlex.quote(str(path)), re.sub("([ '])", r"\\\1", str(path)), path.as_uri()
    typed = "".join(f"/image {way} \nWhat?\n/clear\n" for way in ways)
    ended = chat(app, f"{typed}/image {ways[1]} {large}\nAnd?\nMore?\n", "--model=sees")
    expected = app.client.generate(user(path, "What?"), temperature=0, max_tokens=6).text
    assert expected != app.client.generate(user("What?"), temperature=0, max_tokens=6).text
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.startswith("".join(f"{expected}\n" for _ in ways).replace("\r", "\n"))
    assert ended.stderr.count("Attached it's my cat.png.") == 5
    assert "large.png, as a JPEG of" in ended.stderr


@pytest.mark.full
def test_chat_says_what_cannot_work(app, server):
    for ended, words in [
        (chat(app, f"/image {__file__}\n"), "is not a PNG, JPEG, WebP or GIF"),
        (chat(app, "/image\n"), "needs a file"),
        (chat(app, "", "--model=embed"), "embed does not generate text; give --model sees"),
        (chat(server, "/image a.png\n"), "does not take images"),
    ]:
        assert ended.returncode == 1 and words in ended.stderr


SEND_FILE = """([type, name, data]) => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
    transfer.items.add(new File([bytes], name, { type: "image/png" }));
    const options = { bubbles: true, dataTransfer: transfer, clipboardData: transfer };
    const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
    document.getElementById("message").dispatchEvent(event);
}"""


def give(page, how, name, data):
    if how == "button":
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image", exact=True).click()
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
    else:
        page.evaluate(SEND_FILE, [how, name, base64.b64encode(data).decode()])


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def open_playground(app, page):
    page.goto(f"{app.url}/")
    expect(page.locator("[name=model] option")).to_have_text(["sees"])
    page.get_by_label("Max tokens").fill("20")


def ask(page, text, num_replies):
    say(page, text)
    expect(page.locator(".assistant[aria-busy=false]")).to_have_count(num_replies)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_playground_takes_images_and_keeps_them_through_a_reload(app, page):
    open_playground(app, page)
    expect(page.locator("#kv")).to_contain_text(" of ")
    small, previews = saved(vision.picture(50, 30)), page.locator("#attached img")
    give(page, "drop", "<b>.png", b"not an image")
    expect(page.get_by_role("alert")).to_contain_text("<b>.png is not an image")
    give(page, "button", "small.png", small)
    give(page, "paste", "wide.png", saved(Image.new("RGBA", (2000, 1000))))
    give(page, "drop", "heavy.png", saved(noise(500, 500)))
    give(page, "drop", "fourth.png", small)
    expect(page.get_by_role("alert")).to_contain_text("may have 3 images")
    page.reload()
    expect(previews).to_have_count(3)
    ask(page, "What?", 1)
    first, wide, heavy = images_in(posted(page)[-1]["messages"][0])
    assert first == small and len(heavy) < MAX_BYTES / 2
    wide = Image.open(io.BytesIO(wide))
    assert (wide.size, wide.getpixel((0, 0))) == ((1414, 707), (255, 255, 255))

    page.reload()
    expect(page.locator(".user img")).to_have_count(3)
    assert page.locator(".user img").first.evaluate("image => image.naturalWidth") == 50
    ask(page, "More?", 2)
    assert posted(page)[-1]["messages"][0] == posted(page)[0]["messages"][0]
    page.get_by_role("button", name="New chat").click()
    give(page, "paste", "small.png", small)
    page.get_by_role("button", name="Remove small.png").click()
    expect(previews).to_have_count(0)
    assert "data:image" not in page.evaluate("JSON.stringify(localStorage)")


@pytest.mark.full
def test_the_playground_says_which_image_a_reload_loses(app, page):
    open_playground(app, page)
    page.evaluate("localStorage.filler = 'a'.repeat(5 * 2 ** 20 - 20000)")
    give(page, "drop", "heavy.png", saved(noise(150, 150)))
    expect(page.get_by_role("alert")).to_contain_text("a reload will lose heavy.png")
    ask(page, "What?", 1)
    assert len(images_in(posted(page)[-1]["messages"][0])) == 1
    page.reload()
    expect(page.locator(".user")).to_contain_text("heavy.png did not fit")
    ask(page, "More?", 2)
    assert posted(page)[-1]["messages"][0]["content"] == "What?"


def test_the_playground_offers_no_image_to_a_model_that_cannot_see(server, page):
    page.goto(f"{server.url}/")
    expect(page.locator("[name=model] option")).to_have_count(1)
    give(page, "drop", "a.png", saved(vision.picture(20, 20)))
    expect(page.get_by_role("alert")).to_contain_text("does not take images")
    expect(page.locator("#attach")).to_be_hidden()


def test_admin_swaps_and_unloads_a_model(app):
    """It changes the models, so it must come last."""

    def is_healthy(name):
        request = health_pb2.HealthCheckRequest(service=f"model/{name}")
        status = health_pb2_grpc.HealthStub(app.channel).Check(request).status
        return status == health_pb2.HealthCheckResponse.SERVING

    load = {"name": "embed", "source": "embed"}
    assert refusal(admin, app, "LoadModel", (), **load).reason == "UNAUTHENTICATED"
    assert refusal(admin, app, "LoadModel", **load).reason == "CONFLICT"
    for flags in ("[]", '{"max_input_tokns": 9}'):
        error = refusal(admin, app, "LoadModel", **load, replace=True, flags_json=flags)
        assert error.field == "flags_json"
    flags = json.dumps({"max_input_tokens": 9})
    assert admin(app, "LoadModel", **load, replace=True, flags_json=flags).ready
    assert app.client.info("embed").limits.max_input_tokens == 9 and is_healthy("embed")

    admin(app, "UnloadModel", name="embed")
    wait_for(lambda: not is_healthy("embed"))
    assert [model.id for model in app.client.info().models] == ["sees", "rerank"]
    assert refusal(app.client.embed, "a", model="embed").reason == "NOT_FOUND"
    assert refusal(admin, app, "UnloadModel", name="embed").field == "name"
    assert is_healthy("rerank") and app.client.rerank("a", ["b"])
