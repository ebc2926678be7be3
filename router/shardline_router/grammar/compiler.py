"""Compiles a grammar's source to a matcher, without delaying or endangering other calls."""

import asyncio
import contextlib
import enum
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

# Every grammar first gets a quick trial, with small limits. One that exceeds them is tried again
# with the full limits, one at a time, so that slow grammars delay only each other.
_MAX_QUICK_TRIALS, _QUICK_SECONDS, _QUICK_BYTES = 3, 0.1, 64 << 20
_MIN_SLOW_BYTES = 192 << 20  # A slow trial may use this, or half of --request-memory if larger.
_MAX_CACHED_CHARACTERS = 8 << 20
_BUILD_MEMORY_FACTOR = 3  # Building the matcher needs up to this many times the trial's memory.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)


class _CheckedGrammar(NamedTuple):
    """A grammar that compiled in the trial process."""

    text: str
    trial_bytes: int
    quick: bool = False  # whether it passed the quick trial


class _Exceeded(enum.Enum):
    """The limit that killed the trial process."""

    TIME = enum.auto()
    MEMORY = enum.auto()


class _GuidanceTokenizer:
    """The tokenizer in the form that llguidance reads, with the detokenizer's token bytes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens, self.eos_token_id = tokenizer.all_token_bytes(), min(tokenizer.eos_ids)
        self.special_token_ids = sorted(tokenizer.special_ids | tokenizer.eos_ids)

    def __call__(self, data: bytes) -> list[int]:
        """llguidance calls this only to tokenize forced text, which our grammars turn off."""
        return []


class Compiler:
    """Compiles each new grammar in a child process first, and only then in the router.

    A grammar can overflow llguidance's stack or run for minutes. A thread cannot be killed on a
    timeout, and its stack overflow would end the router. Trial results are cached, but every call
    gets a `Grammar` of its own.
    """

    def __init__(self, tokenizer: Tokenizer, enabled: bool, seconds: float) -> None:
        self._vocabulary = None
        self._why_disabled = "the server runs with --disable-grammar-support"
        eos_ids = [id for id in sorted(tokenizer.eos_ids) if id < tokenizer.vocab_size]
        if enabled and eos_ids:
            # Built at startup, because llguidance holds the GIL while it indexes the vocabulary.
            vocabulary = _GuidanceTokenizer(tokenizer)
            self._vocabulary = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=eos_ids)
            vocabulary.tokens.clear()  # llguidance has its own copy
        elif enabled:
            self._why_disabled = "the model has no end-of-sequence token"
        self._timeout = seconds
        self._cache: OrderedDict[bytes, _CheckedGrammar] = OrderedDict()  # by the source's hash
        self._cached_characters = 0
        self._trial_locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._quick_limit = asyncio.Semaphore(_MAX_QUICK_TRIALS)
        self._slow_limit = asyncio.Semaphore(1)
        threading.stack_size(8 * trial.STACK_BYTES)
        self._quick_threads = ThreadPoolExecutor(_MAX_QUICK_TRIALS, "grammars")
        self._slow_thread = ThreadPoolExecutor(1, "slow-grammars")
        self._idle_process: Process | None = None

    async def compile(self, source: str, allowance: Allowance) -> Grammar:
        """Reserves the grammar's memory from the allowance. Raises `RequestError` to refuse."""
        if self._vocabulary is None:
            raise invalid("constraint", f"needs a grammar, but {self._why_disabled}")
        max_bytes = max(_MIN_SLOW_BYTES, allowance.budget.capacity // 2)
        checked = await self._check(source, allowance.tenant.name, max_bytes)
        async with self._quick_limit if checked.quick else self._slow_limit:
            allowance.reserve(estimate := _BUILD_MEMORY_FACTOR * checked.trial_bytes)
            threads = self._quick_threads if checked.quick else self._slow_thread
            matcher, used = await asyncio.get_running_loop().run_in_executor(
                threads, _build, self._vocabulary, checked.text
            )
        allowance.charge(max(0, used - estimate))
        return Grammar(matcher)

    async def close(self) -> None:
        await _kill(self._idle_process)

    async def _check(self, source: str, tenant: str, max_bytes: int) -> _CheckedGrammar:
        """Calls that bring the same new grammar together share one trial. Tenants share none, or
        the time of a call would show which schemas the others use."""
        key = hashlib.sha256(f"{tenant}\0{source}".encode()).digest()
        async with self._trial_locks.setdefault(key, asyncio.Lock()):
            if checked := self._cache.get(key):
                self._cache.move_to_end(key)
                return checked
            checked = await self._quick_trial(source) or await self._slow_trial(source, max_bytes)
            self._cache[key] = checked
            self._cached_characters += len(checked.text)
            while self._cached_characters > _MAX_CACHED_CHARACTERS:
                self._cached_characters -= len(self._cache.popitem(last=False)[1].text)
            return checked

    async def _quick_trial(self, source: str) -> _CheckedGrammar | None:
        """Returns None if the grammar needs more time or memory than a quick trial gives."""
        async with self._quick_limit:
            result = await self._run_trial(source, min(_QUICK_SECONDS, self._timeout), _QUICK_BYTES)
        return None if isinstance(result, _Exceeded) else result._replace(quick=True)

    async def _slow_trial(self, source: str, max_bytes: int) -> _CheckedGrammar:
        async with self._slow_limit:
            result = await self._run_trial(source, self._timeout, max_bytes)
        if result is _Exceeded.TIME:
            raise refusal(f"it takes more than {self._timeout:g} s to compile")
        if result is _Exceeded.MEMORY:
            raise refusal(
                f"it takes more than {max_bytes >> 20} MiB to compile; simplify it, or raise "
                "--request-memory, of which a grammar may take half"
            )
        return result

    async def _run_trial(
        self, source: str, seconds: float, max_bytes: int
    ) -> _CheckedGrammar | _Exceeded:
        """Raises `RequestError` for a grammar that would fail under any limits."""
        process, self._idle_process = self._idle_process, None
        if process is None or process.returncode is not None:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", trial.__name__,
                stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=1 << 30,
            )  # fmt: skip
        assert process.stdin and process.stdout
        try:
            process.stdin.write(f"{seconds} {max_bytes} {source}\n".encode())
            if not (line := await process.stdout.readline()).endswith(b"\n"):
                killed_by = -await process.wait()
                if killed_by in (signal.SIGSEGV, signal.SIGBUS):  # a stack overflow
                    raise refusal("it is too deep to compile")
                return _Exceeded.TIME if killed_by == signal.SIGPROF else _Exceeded.MEMORY
            # Keep this process for the next trial, and kill any other idle one.
            process, self._idle_process = self._idle_process, process
        finally:
            await _kill(process)
        answer = json.loads(line)
        if "error" in answer:
            raise refusal(answer["error"])
        return _CheckedGrammar(answer["grammar"], answer["bytes"])


def _build(vocabulary: LLTokenizer, grammar: str) -> tuple[LLMatcher, int]:
    """Returns the matcher, and the bytes of memory that building it took."""
    touched = bytes_touched_by_thread()
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # Detects a grammar that nothing matches, and warms the lexer.
    if matcher.is_error():
        raise refusal(matcher.get_error())
    return matcher, bytes_touched_by_thread() - touched


async def _kill(process: Process | None) -> None:
    if process:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
