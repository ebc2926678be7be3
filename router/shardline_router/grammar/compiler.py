"""From a grammar's source to a matcher, without holding anything else up."""

import asyncio
import contextlib
import hashlib
import json
import signal
import sys
import threading
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shardline_router.core.errors import invalid
from shardline_router.grammar import trial
from shardline_router.grammar.matcher import Grammar, refusal
from shardline_router.runtime.budget import Allowance
from shardline_router.runtime.memory import bytes_touched_by_thread
from shardline_router.text.tokenizer import Tokenizer

# Quick grammars compile several at once. Slow ones go one by one, and hold up only each other.
_QUICK_AT_ONCE, _QUICK_SECONDS, _QUICK_BYTES = 3, 0.1, 64 << 20
_SLOW_BYTES = 192 << 20
_CACHED_CHARACTERS = 8 << 20
_BUILD_OVER_TRIAL = 3  # the router's matcher needs up to this many times the trial's memory
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)


class _Tried(NamedTuple):
    """A grammar that compiled in the trial process."""

    text: str
    trial_bytes: int
    quick: bool


class _Vocabulary:
    """As llguidance reads one. Its bytes are those that the detokenizer will give."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens, self.eos_token_id = tokenizer.all_pieces(), min(tokenizer.eos_ids)
        self.special_token_ids = sorted(tokenizer.special_ids | tokenizer.eos_ids)

    def __call__(self, data: bytes) -> list[int]:
        """Would tokenize forced text, which our grammars turn off."""
        return []


class Compiler:
    def __init__(self, tokenizer: Tokenizer, enabled: bool, seconds: float) -> None:
        self._vocabulary, self._lack = None, "the server runs with --disable-grammar-support"
        ends = [id for id in sorted(tokenizer.eos_ids) if id < tokenizer.vocab_size]
        if enabled and ends:
            # Now, because llguidance holds the GIL for it.
            plain = _Vocabulary(tokenizer)
            self._vocabulary = LLTokenizer(TokenizerWrapper(plain), eos_token=ends)
            plain.tokens.clear()  # llguidance has its own copy
        elif enabled:
            self._lack = "the model has no end-of-sequence token"
        self._seconds = seconds
        self._cache: OrderedDict[bytes, _Tried] = OrderedDict()  # by the digest of the source
        self._cached_characters = 0
        self._trying: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._quick_turn, self._slow_turn = asyncio.Semaphore(_QUICK_AT_ONCE), asyncio.Semaphore(1)
        threading.stack_size(8 * trial.STACK_BYTES)
        self._quick_threads = ThreadPoolExecutor(_QUICK_AT_ONCE, "grammars")
        self._slow_thread = ThreadPoolExecutor(1, "slow-grammars")
        self._idle: Process | None = None

    async def compile(self, source: str, allowance: Allowance) -> Grammar:
        if self._vocabulary is None:
            raise invalid("constraint", f"needs a grammar, but {self._lack}")
        tried = await self._tried(source)
        async with self._quick_turn if tried.quick else self._slow_turn:
            allowance.take(estimate := _BUILD_OVER_TRIAL * tried.trial_bytes)
            threads = self._quick_threads if tried.quick else self._slow_thread
            matcher, used = await asyncio.get_running_loop().run_in_executor(
                threads, _build, self._vocabulary, tried.text
            )
        allowance.grow(max(0, used - estimate))
        return Grammar(matcher)

    async def close(self) -> None:
        await _kill(self._idle)

    async def _tried(self, source: str) -> _Tried:
        key = hashlib.sha256(source.encode()).digest()
        async with self._trying.setdefault(key, asyncio.Lock()):
            if tried := self._cache.get(key):
                self._cache.move_to_end(key)
                return tried
            async with self._quick_turn:
                tried = await self._try(source, quick=True)
            if not tried:
                async with self._slow_turn:
                    tried = await self._try(source, quick=False)
            assert tried
            self._cache[key] = tried
            self._cached_characters += len(tried.text)
            while self._cached_characters > _CACHED_CHARACTERS:
                self._cached_characters -= len(self._cache.popitem(last=False)[1].text)
            return tried

    async def _try(self, source: str, quick: bool) -> _Tried | None:
        """None if a quick try runs out of time or memory."""
        seconds = min(_QUICK_SECONDS, self._seconds) if quick else self._seconds
        size = _QUICK_BYTES if quick else _SLOW_BYTES
        process, self._idle = self._idle, None
        if process is None or process.returncode is not None:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", trial.__name__,
                stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=1 << 30,
            )  # fmt: skip
        assert process.stdin and process.stdout
        try:
            process.stdin.write(f"{seconds} {size} {source}\n".encode())
            if not (line := await process.stdout.readline()).endswith(b"\n"):
                if quick:
                    return None
                if await process.wait() == -signal.SIGPROF:
                    raise refusal(f"it takes more than {seconds:g} s to compile")
                raise refusal("it is too deep or too large to compile")
            process, self._idle = self._idle, process
        finally:
            await _kill(process)
        answer = json.loads(line)
        if "error" in answer:
            raise refusal(answer["error"])
        return _Tried(answer["grammar"], answer["bytes"], quick)


def _build(vocabulary: LLTokenizer, grammar: str) -> tuple[LLMatcher, int]:
    """Also gives the memory that it took."""
    touched = bytes_touched_by_thread()
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # finds a grammar that nothing matches, and warms the lexer
    if matcher.is_error():
        raise refusal(matcher.get_error())
    return matcher, bytes_touched_by_thread() - touched


async def _kill(process: Process | None) -> None:
    if process:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
