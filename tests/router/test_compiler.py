"""Compiling grammars, and the limits on their time and memory."""

import asyncio
import itertools
import json
import random

import pytest

from shardline_router.core.errors import RequestError
from shardline_router.core.request import Constraint
from shardline_router.grammar import compiler as compiler_module
from shardline_router.grammar import matcher as matcher_module
from shardline_router.grammar.compiler import Compiler
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.schema import work
from shardline_router.text.tokenizer import Tokenizer
from support import models


def source(kind, value):
    builder = GrammarBuilder({})
    return builder.finish(builder.constraint(Constraint(kind, value)))


async def compiled(compiler, source, request_memory=1 << 30):
    with MemoryBudget(request_memory).allowance(None) as allowance:
        return await compiler.compile(source, allowance)


def test_a_slow_grammar_holds_no_other_up_and_ends_at_the_limit(tiny):
    rules = "".join(f'r{i} ::= "a" r{i + 1} r{i + 1}\n' for i in range(5000))
    slow = source("grammar", f'root ::= r0\n{rules}r5000 ::= "b"')

    async def race():
        compiler = Compiler(Tokenizer(tiny), True, 60)
        waiting = asyncio.create_task(compiled(compiler, slow))
        await asyncio.sleep(0)
        await compiled(compiler, source("regex", "a"))
        assert not waiting.done()
        waiting.cancel()
        await compiler.close()
        with pytest.raises(RequestError, match=r"more than 0\.01 s"):
            await compiled(Compiler(Tokenizer(tiny), True, 0.01), slow)
        with pytest.raises(RequestError, match="--disable-grammar-support"):
            await compiled(Compiler(Tokenizer(tiny), False, 1), slow)

    asyncio.run(race())


def test_a_grammar_that_overflows_the_stack_gets_one_trial(tiny, monkeypatch):
    monkeypatch.setattr(compiler_module, "_QUICK_SECONDS", 60)
    monkeypatch.setattr(Compiler, "_slow_trial", None)  # Calling it would raise a TypeError.
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(10_000))
    deep = source("grammar", f'start: r0\n{rules}r10000: "b"')
    with pytest.raises(RequestError, match="too deep"):
        asyncio.run(compiled(Compiler(Tokenizer(tiny), True, 60), deep))


def test_the_memory_for_compiling_grows_with_request_memory(tiny, monkeypatch):
    monkeypatch.setattr(compiler_module, "_MIN_SLOW_BYTES", 0)
    # Each reference copies the long text, and the second half of `allOf` then drops them all.
    options = [{"$ref": "#/$defs/a", "type": "string"}] * 2000 + [{"type": "null"}]
    schema = {"$defs": {"a": {"const": "x" * 50_000}}, "allOf": [{"anyOf": options}, options[-1]]}
    monkeypatch.setattr(GrammarBuilder, "normalize", lambda _, schema: schema)
    large = source("json_schema", schema)

    async def run():
        compiler = Compiler(Tokenizer(tiny), True, 60)
        with pytest.raises(RequestError, match=r"more than 64 MiB.*--request-memory"):
            await compiled(compiler, large, 128 << 20)
        assert not (await compiled(compiler, large, 4 << 30)).matcher.is_error()
        await compiler.close()

    asyncio.run(run())


def test_a_call_that_exhausts_a_grammar_does_not_spoil_it_for_the_next(tiny):
    async def run():
        compiler, rng = Compiler(Tokenizer(tiny), True, 60), random.Random(0)
        lengths = []
        for _ in range(2):
            grammar = await compiled(compiler, source("regex", "[a-z]*[a-m][a-z]{24}"))
            matcher = grammar.matcher.deep_copy()
            rng.seed(0)
            lengths.append(0)
            while allowed := [
                id for id, ok in enumerate(matcher.compute_logit_bias()) if ok and id > 1
            ]:
                matcher.consume_token(rng.choice(allowed))
                lengths[-1] += 1
            assert matcher.is_error()
        await compiler.close()
        return lengths

    first, second = asyncio.run(run())
    assert first == second > 100


@pytest.mark.parametrize(
    "definition", [{"const": "x" * 10**5}, {"allOf": [{}] * 200}], ids=["text", "work"]
)
def test_shared_definitions_count_each_time_that_they_are_copied(definition, monkeypatch):
    monkeypatch.setattr(work, "MAX_STEPS", 30_000)
    builder, schema = GrammarBuilder({}), {"$ref": "#/$defs/a", "$defs": {"a": definition}}
    builder.json(schema)
    with pytest.raises(RequestError, match="too long a grammar"):
        for _ in range(100):
            builder.json(schema)


def test_a_call_whose_masks_are_slow_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(matcher_module.time, "thread_time", itertools.count(step=0.3).__next__)
    monkeypatch.setattr(matcher_module.GrammarMatcher, "_mask", lambda *_: b"1")
    slow = matcher_module.GrammarMatcher(matcher_module.Grammar(None), 0, 0)
    *given, refusal = (slow.compute([], at, (), 8) or slow.ready(at) for at in range(5))
    assert given == [b"1"] * 4 and "10 ms" in str(refusal)


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece", "real"])
def test_forced_text_is_spelled_exactly(tiny, tmp_path, kind):
    models.sentencepiece_tokenizer(tmp_path, ["▁a", "ab"])
    folder = {"byte level": tiny, "sentencepiece": tmp_path}.get(kind) or models.hub(
        models.SMOL_135M
    )
    tokenizer, text = Tokenizer(folder), json.dumps("ab  a</s><|im_end|>\t▁ÿ🙂", ensure_ascii=False)
    assert tokenizer.all_token_bytes() == list(
        map(tokenizer.token_bytes, range(tokenizer.vocab_size))
    )

    async def spell():
        compiler = Compiler(tokenizer, True, 60)
        matcher, ids = (await compiled(compiler, source("choice", [text]))).matcher, []
        await compiler.close()
        while not matcher.is_stopped():
            ids.append(matcher.compute_logit_bias().index(200))
            matcher.consume_token(ids[-1])
        return ids

    ids = asyncio.run(spell())
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text
    assert tokenizer.special_ids.isdisjoint(ids)
