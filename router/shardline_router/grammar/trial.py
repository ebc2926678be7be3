"""The child process in which `Compiler` tries a grammar before the router compiles it.

Each input line has the limit in CPU seconds, the limit in bytes and the grammar's JSON, separated
by spaces. Each output line is a JSON answer. Exceeding a limit kills the process instead.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from shardline_router.runtime import memory

STACK_BYTES = 2 << 20  # The router's threads have eight times this, as a safety margin.


def attempt(source: str) -> dict[str, str | int]:
    touched = memory.bytes_touched_by_thread()
    try:
        parsed = json.loads(source)
        for part in parsed["grammars"]:
            if "lark_or_gbnf" in part:
                part["lark_grammar"] = any_to_lark(part.pop("lark_or_gbnf"))
        grammar = json.dumps(parsed)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except MemoryError:
        raise  # Ending the process reports it, as llguidance's own failed allocations do.
    except Exception as error:  # the GBNF parser raises no narrower type
        return {"error": str(error) or type(error).__name__}
    if failed:
        return {"error": messages[0]}
    return {"grammar": grammar, "bytes": memory.bytes_touched_by_thread() - touched}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The process ends when its stdin closes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            seconds, max_bytes, source = line.decode().split(" ", 2)
            with contextlib.suppress(ValueError):  # raised if the hard limit is lower
                resource.setrlimit(resource.RLIMIT_DATA, (int(max_bytes), hard_limit))
            signal.setitimer(signal.ITIMER_PROF, float(seconds))  # its signal kills the process
            answer = thread.submit(attempt, source).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(answer), flush=True)
            memory.return_freed_memory()  # Reused memory would not count for the next grammar.


if __name__ == "__main__":
    main()
