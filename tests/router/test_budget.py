"""The parts that limit the router's memory. Each shortcut is compared with a simple version."""

import asyncio
import contextlib
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.core import parsing
from shardline_router.core.errors import RequestError
from shardline_router.core.reply import Event, Finish, Part, Token
from shardline_router.generation.packed import EventList, TokenList
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.text import length
from shardline_router.text.tokenizer import Tokenizer
from support import models

MIB = 1 << 20
TEXT = st.text('ab"\\[]{}:,')
JSON = st.recursive(TEXT | st.integers(), lambda x: st.lists(x) | st.dictionaries(TEXT, x))


def objects_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(objects_in, value.values()))
    return 1 + sum(map(objects_in, value)) if isinstance(value, list) else 0


@given(JSON)
def test_objects_are_counted_without_parsing(value):
    assert parsing._count_json_objects(json.dumps(value).encode()) == objects_in(value)


def test_a_packed_list_gives_back_what_it_was_given():
    rng, prompt = random.Random(0), TokenList()
    tokens = [Token(i, -i / 7, [(i, -0.5)] * rng.randrange(21), [0.25] * 4) for i in range(500)]
    for token in tokens:
        prompt.append(token)
    assert list(prompt) == tokens and [prompt[i] for i in (0, 200, -1)] == [
        *tokens[:201:200],
        tokens[-1],
    ]
    events = [
        Event(i % 3, "é" * i, token, i, prompt if i < 3 else (), rng.choice([None, *Finish]),
              [Part("tool_call", "{", i, None, "f")] * (i % 2), token.cost, i)
        for i, token in enumerate([*tokens])
    ]  # fmt: skip
    packed, popped = EventList(), []
    for event in events:
        packed.append(event)
    while packed:
        popped += packed.pop_batch()
    assert popped == events


@pytest.mark.parametrize("kind", ["real", "sentencepiece"])
def test_counting_in_windows_never_refuses_a_text_that_fits(kind, tmp_path):
    models.sentencepiece_tokenizer(tmp_path, ["▁the", "▁a"])
    tokenizer = Tokenizer(models.hub(models.SMOL_135M) if kind == "real" else tmp_path)
    for unit in (models.english(), "1,", " ", "-", "🙂é", "\n\n  x", "<|im_end|></s>"):
        text = (unit * 60_000)[:60_000]
        ids = tokenizer.encode(text, True)
        length.check_length(tokenizer, text, length.TokenLimit(len(ids), ""), "prompt")
        with pytest.raises(RequestError, match="has more than"):
            length.check_length(tokenizer, text, length.TokenLimit(len(ids) // 10, ""), "prompt")
        shortened = tokenizer.encode(length.shortened(tokenizer, text, 100), True)
        assert tokenizer.truncate_left(shortened, 100) == tokenizer.truncate_left(ids, 100)


def test_small_calls_displace_a_large_one_that_waits_for_its_client():
    async def run():
        budget, interrupted = MemoryBudget(100 * MIB), []
        with budget.allowance(interrupted.append) as large:
            large.reserve(70 * MIB)
            large.sending = True
            with budget.allowance(None) as another, pytest.raises(RequestError, match="is full"):
                another.reserve(2 * MIB)
            small = [budget.allowance(None) for _ in range(16)]
            for count, context in enumerate(small):
                assert not interrupted, count
                context.__enter__().reserve(MIB)
            assert len(interrupted) == 1 and budget.used == 16 * MIB
        assert budget.used == 16 * MIB

    asyncio.run(run())


def test_of_calls_that_fill_the_budget_together_some_go_on():
    async def run():
        budget = MemoryBudget(100 * MIB)
        with contextlib.ExitStack() as stack:
            calls = [stack.enter_context(budget.allowance(None)) for _ in range(17)]
            for call in calls:
                call.reserve(4 * MIB)
            for call in calls:
                with contextlib.suppress(RequestError):
                    call.reserve(30 * MIB)
            assert [call.held for call in calls if call.held] == [34 * MIB] * 2

    asyncio.run(run())
