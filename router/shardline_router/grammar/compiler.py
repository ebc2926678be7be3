"""From a grammar's source to a matcher, without holding anything else up."""

import asyncio
import contextlib
import json
import signal
import sys
import threading
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shardline_router.errors import invalid
from shardline_router.grammar import trial
from shardline_router.grammar.guide import refusal
from shardline_router.text.tokenizer import Tokenizer

_AT_ONCE, _CACHED = 4, 64
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)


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
        self._cache: OrderedDict[str, LLMatcher] = OrderedDict()
        self._compiling: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        threading.stack_size(8 * trial.STACK_BYTES)
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._idle: Process | None = None

    async def compile(self, source: str) -> LLMatcher:
        """The result is shared; use a copy."""
        if self._vocabulary is None:
            raise invalid("constraint", f"needs a grammar, but {self._lack}")
        async with self._compiling.setdefault(source, asyncio.Lock()):
            if (matcher := self._cache.pop(source, None)) is None:
                async with self._turns:
                    matcher = await asyncio.get_running_loop().run_in_executor(
                        self._threads, _build, self._vocabulary, await self._try(source)
                    )
            self._cache[source] = matcher
            if len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
        return matcher

    def close(self) -> None:
        _kill(self._idle)

    async def _try(self, source: str) -> str:
        process, self._idle = self._idle, None
        if process is None or process.returncode is not None:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", trial.__name__, str(self._seconds),
                stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=1 << 30,
            )  # fmt: skip
        assert process.stdin and process.stdout
        try:
            process.stdin.write(source.encode() + b"\n")
            if not (line := await process.stdout.readline()).endswith(b"\n"):
                if await process.wait() == -signal.SIGALRM:
                    raise refusal(f"it takes more than {self._seconds:g} s to compile")
                raise refusal("it is too deep or too large to compile")
            process, self._idle = self._idle, process
        finally:
            _kill(process)
        answer = json.loads(line)
        if "error" in answer:
            raise refusal(answer["error"])
        return str(answer["grammar"])


def _build(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # finds a grammar that nothing matches, and warms the lexer
    if matcher.is_error():
        raise refusal(matcher.get_error())
    return matcher


def _kill(process: Process | None) -> None:
    if process:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
