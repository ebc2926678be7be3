"""A process that tries grammars before the router does, one JSON line each.

A grammar can overflow llguidance's stack, or take any time, and a thread survives neither.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

STACK_BYTES = 2 << 20  # the router's threads have several times this
_MEMORY_BYTES = 1 << 30


def attempt(source: str) -> dict[str, str]:
    try:
        parsed = json.loads(source)
        for part in parsed["grammars"]:
            if "lark_or_gbnf" in part:
                part["lark_grammar"] = any_to_lark(part.pop("lark_or_gbnf"))
        grammar = json.dumps(parsed)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except Exception as error:  # the GBNF parser raises no narrower type
        return {"error": str(error) or type(error).__name__}
    return {"error": messages[0]} if failed else {"grammar": grammar}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))  # which kills the process
            answer = thread.submit(attempt, line.decode()).result()
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
