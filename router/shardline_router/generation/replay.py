"""Brings a resumed reply to where its stream broke, by reading again the tokens that were sent."""

import functools

from shardline_router.core.errors import RequestError, invalid
from shardline_router.core.reply import Token
from shardline_router.core.request import Request
from shardline_router.generation.generation import ProcessedInput, ReplyState
from shardline_router.generation.job import BYTES_KEPT_PER_TOKEN
from shardline_router.kv_cache.block_pool import extend_block_hashes
from shardline_router.runtime.budget import Allowance
from shardline_router.runtime.workers import INLINE_COST
from shardline_router.text.tokenizer import Tokenizer

_TOKENS_AT_ONCE = 256  # Between such pieces, other calls get the thread, and this one may be ended.
_WORK_PER_TOKEN = 4


async def replay(
    request: Request,
    choice: int,
    processed: ProcessedInput,
    tokenizer: Tokenizer,
    block_size: int,
    allowance: Allowance,
) -> ProcessedInput:
    """Returns `processed` with its state after `request.received`, whose ids must be in range.

    Raises `RequestError` if this request, on this model, cannot have sent those tokens.
    """
    _check(request, choice, processed)
    assert request.received
    ids, prompt_length = request.received.token_ids, len(processed.prompt)
    allowance.reserve(len(ids) * BYTES_KEPT_PER_TOKEN)
    state = ReplyState(request, choice, processed, tokenizer)
    tokens, block_hashes = list(processed.prompt), list(processed.block_hashes)

    def read(piece: list[int]) -> None:
        for id in piece:
            if state.finish:
                count = len(tokens) - prompt_length
                raise _bad_tokens(choice, f"go on after the reply has ended, at {count} tokens")
            state.finish = state.output.process(Token(id)).finish
            tokens.append(id)
        # As in a reply that runs, the grammar never reads the last token.
        if state.matcher and (reason := state.matcher.replay(tokens, bool(state.finish))):
            raise _bad_tokens(choice, reason)
        extend_block_hashes(block_hashes, tokens, block_size, processed.salt, processed.tiles)

    grammar = processed.grammar
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        piece = ids[start : start + _TOKENS_AT_ONCE]
        # A grammar may take any time, so it never runs on the event loop.
        cost = INLINE_COST + 1 if grammar else len(piece) * _WORK_PER_TOKEN
        await allowance.run(cost, functools.partial(read, piece))
        if grammar:
            allowance.reserve(grammar.bytes_used - grammar.bytes_charged)
            grammar.bytes_charged = grammar.bytes_used
    if not processed.max_new_tokens:  # Its only message has no token.
        state.finish = state.output.process(Token(0)).finish
    return processed._replace(block_hashes=block_hashes, replayed=state)


def _check(request: Request, choice: int, processed: ProcessedInput) -> None:
    assert request.received
    ids, fingerprint, cached_tokens = request.received
    if fingerprint not in ("", processed.fingerprint):
        raise invalid(
            "received.fingerprint",
            "does not match: the stream began with other weights, adapters, tokenizer or prompt "
            "than this server has for it; resume it on another, or start it again",
        )
    if len(ids) > (limit := processed.max_new_tokens):
        raise _bad_tokens(choice, f"are {len(ids)}, but the reply may have only {limit}")
    if not 0 <= cached_tokens <= (limit := len(processed.prompt)):
        raise invalid(
            "received.cached_tokens", f"must be from 0 to the prompt's {limit}, not {cached_tokens}"
        )


def _bad_tokens(choice: int, reason: str) -> RequestError:
    return invalid(
        "received.token_ids", f"of choice {choice} {reason}; send the request and tokens unchanged"
    )
