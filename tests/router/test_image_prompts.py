"""Tiles and prompts equal those of transformers' processors, and no template drops an image."""

import json
import random
import re

import pytest
import transformers

from shardline_router.core.errors import RequestError, StartupError
from shardline_router.core.request import Chat, Image, Tool, chat_message
from shardline_router.images import prompt
from shardline_router.images.processors import load_processor
from shardline_router.text.tokenizer import Tokenizer
from support import templates, vision


@pytest.fixture(scope="module", params=["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def folder(request, tmp_path_factory):
    return vision.write(request.param, tmp_path_factory.mktemp(request.param))


def test_tiles_and_tokens_are_those_of_transformers(folder):
    processor, tokenizer, rng = load_processor(folder), Tokenizer(folder), random.Random(0)
    sizes = [(1, 1), (32, 32), (64, 63), (600, 3), (3, 600), (12, 20), (300, 200)]
    for size in sizes + [(rng.randint(1, 150), rng.randint(1, 150)) for _ in range(25)]:
        image, layout = vision.picture(*size), processor.layout(*size)
        tiles = layout.tiles(image, processor.resample, b"")
        assert [(t.height, t.width, t.rgb) for t in tiles] == [
            (*tile.shape[:2], tile.numpy().tobytes()) for tile in vision.tiles(folder, image)
        ], size
        chat = Chat([chat_message("user", ["See ", Image(b""), "\nthis"], [], None, None)])
        text = prompt.expanded(tokenizer.template.render(chat), [layout], processor)
        theirs = vision.inputs(folder, [{"role": "user", "content": ["See ", image, "\nthis"]}])
        assert tokenizer.encode(text, False) == theirs["input_ids"][0].tolist(), size


def processor_for(folder, model_type, settings, nested=False):
    config = {"model_type": model_type, "vision_config": {"patch_size": 16}, "scale_factor": 4}
    (folder / "config.json").write_text(json.dumps(config))
    name = "processor_config.json" if nested else "preprocessor_config.json"
    (folder / name).write_text(json.dumps({"image_processor": settings} if nested else settings))
    return load_processor(folder)


def test_sizes_at_the_published_settings(tmp_path):
    models, rng = transformers.models, random.Random(0)
    smart_resize = models.qwen2_vl.image_processing_pil_qwen2_vl.smart_resize
    gemma_size = models.gemma4.image_processing_pil_gemma4.get_aspect_ratio_preserving_size
    edges = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    their_smol = transformers.Idefics3ImageProcessorPil(**edges)
    smol = processor_for(tmp_path, "idefics3", edges)
    areas = {"shortest_edge": 65536, "longest_edge": 16777216}
    qwen = processor_for(tmp_path, "qwen3_5", {"size": areas, "patch_size": 16, "min_pixels": None})
    gemma = processor_for(tmp_path, "gemma4", {"max_soft_tokens": 280}, nested=True)
    for _ in range(3000):
        width, height = (int(2 ** rng.uniform(5.4, 13)) for _ in range(2))
        _, rows, columns = their_smol.get_number_of_image_patches(height, width)
        assert smol.layout(width, height).resizes[-1] == (512 * columns, 512 * rows)
        size = qwen.layout(width, height).cuts[0].size
        assert size[::-1] == smart_resize(height, width, 32, *areas.values())
        size = gemma.layout(width, height).cuts[0].size
        assert size[::-1] == gemma_size(height, width, 16, 280 * 9, 3)


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl", "gemma4"])
def test_a_limit_on_tokens_scales_a_photo_down(tmp_path, model_type):
    settings = {"max_image_size": {"longest_edge": 512}, "size": {"longest_edge": 1 << 24}}
    for limit in (1, 64, 200, 1000):
        processor = processor_for(tmp_path, model_type, settings)
        unlimited = processor.layout(4000, 4000).num_tokens
        processor.limit_tokens(limit)
        for size in [(4000, 4000), (3000, 4000), (4000, 3000)]:
            assert 0 < processor.layout(*size).num_tokens <= max(limit, 64)
        assert processor.layout(4000, 4000).num_tokens > min(limit, unlimited) // 4


@pytest.mark.parametrize("settings", [{}, {"size": 7}, {"size": {"width": 0}}, {"resample": 99}])
def test_a_broken_processor_file_is_named(tmp_path, settings):
    with pytest.raises(StartupError, match=r"preprocessor_config\.json"):
        processor_for(tmp_path, "gemma3", settings)


def test_text_that_spells_a_placeholder_stays_text(folder):
    processor, tokenizer = load_processor(folder), Tokenizer(folder)
    layout, (image_id,) = processor.layout(9, 9), tokenizer.encode(processor.image_token, False)
    spelled = f"{processor.placeholder} {processor.image_token}"
    messages = [
        chat_message("user", [spelled, Image(b""), spelled], [], None, None),
        chat_message("assistant", spelled, [("1", "look", {spelled: spelled})], None, None),
    ]
    chat = Chat(messages, tools=[Tool("look", spelled)])
    text = prompt.expanded(
        tokenizer.template.render(prompt.escaped(chat, processor)), [layout], processor
    )
    assert tokenizer.encode(text, False).count(image_id) == layout.num_tokens
    assert text.replace("\u200b", "").count(spelled) == 6
    with pytest.raises(RequestError, match="did not write one"):
        prompt.expanded(tokenizer.template.render(chat), [layout], processor)


PLACEHOLDERS = {
    "Qwen3.5-4B": "<|image_pad|>", "trl-qwen3_vl": "<|image_pad|>", "trl-idefics3": "<image>",
    "trl-gemma3": "<start_of_image>", "google-gemma-4-31B-it": "<|image|>",
}  # fmt: skip


@pytest.mark.parametrize("name", [name for name in PLACEHOLDERS if name in templates.PUBLISHED])
def test_published_templates_show_the_images_of_every_role_in_order(name):
    def say(role, number, calls=(), id=None):
        return chat_message(role, [f"word{number}", Image(b"")], calls, None, id)

    calls = [("a", "look", {}), ("b", "look", {})]
    messages = [say("system", 0), say("user", 1), say("assistant", 2), say("user", 3)]
    messages += [chat_message("assistant", "", calls, None, None)]
    messages += [say("tool", 4, id="a"), say("tool", 5, id="b")]
    template = templates.published(name).template
    text, order = template.render_with_images(Chat(messages, tools=[Tool("look")]))
    assert order == list(range(6)) and text.count(PLACEHOLDERS[name]) == 6
    before = text.split(PLACEHOLDERS[name])
    assert all(f"word{number}" in "".join(before[: number + 1]) for number in order)
    assert not re.search(r"[0-9a-f]{32}|'type'", text)


def test_images_follow_their_results_when_the_history_is_reordered():
    source = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('one call') if not loop.first }}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}[{{ m.role }}]"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ p.text or '<image>' }}{% endfor %}{% endif %}{% endfor %}"
    )
    messages = [
        chat_message("user", "Look.", [], None, None),
        chat_message("assistant", "", [("a", "look", {}), ("b", "look", {})], None, None),
        *(chat_message("tool", [id, Image(b"")], [], None, id) for id in "ba"),
    ]
    text, order = templates.load(source).template.render_with_images(Chat(messages))
    assert re.findall(r"\[tool](\w)<image>", text) == ["a", "b"] and order == [1, 0]
