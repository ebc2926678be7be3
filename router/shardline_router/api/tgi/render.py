"""Turns events into TGI's JSON."""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from pydantic_core import to_json

from shardline_router.api.tgi import responses
from shardline_router.api.tgi.requests import GenerateBody
from shardline_router.core.request import LOWEST_LOGPROB, Event, Finish
from shardline_router.generation.job import Job
from shardline_router.text.tokenizer import Tokenizer

T = TypeVar("T")


def _lazy(items: Iterable[T]) -> list[T]:
    """`to_json` writes an iterator as a list, without holding all of its items at once."""
    return cast("list[T]", items)


class Writer:
    def __init__(self, body: GenerateBody, job: Job, tokenizer: Tokenizer, full: bool) -> None:
        """`full` is return_full_text's default."""
        self._own, self._job, self._tokenizer = body.parameters, job, tokenizer
        wanted = self._own.return_full_text
        self._opening = body.inputs if (full if wanted is None else wanted) else ""
        self._streamed: list[str] = []  # each token's part of generated_text

    def whole(self, replies: list[Sequence[Event]]) -> responses.Generated:
        """The best comes first."""
        best, *others = replies
        result: responses.Generated = {"generated_text": self._text(best)}
        if self._own.details or self._own.decoder_input_details:
            result["details"] = self._details(best)
            if others:
                result["details"]["best_of_sequences"] = [
                    {**self._details(own), "generated_text": self._text(own)} for own in others
                ]
        return result

    def events(self, events: list[Event]) -> list[bytes]:
        return [to_json(self._event(event)) for event in events]

    def _event(self, event: Event) -> responses.StreamEvent:
        token = self._token(event)
        self._streamed.append("" if token["special"] else event.text)
        result: responses.StreamEvent = {
            "index": len(self._streamed),
            "token": token,
            "generated_text": self._opening + "".join(self._streamed) if event.finish else None,
            "details": None,
        }
        if self._own.top_n_tokens:
            result["top_tokens"] = self._top(event)
        if event.finish and self._own.details:
            length = self._job.usage(event.choice).prompt_tokens
            result["details"] = {**self._ending(event), "input_length": length}
        return result

    def _text(self, events: Sequence[Event]) -> str:
        special = self._tokenizer.special_ids
        return self._opening + "".join(
            event.text for event in events if event.token and event.token.id not in special
        )

    def _ending(self, last: Event) -> responses._Ending:
        job, choice = self._job, last.choice
        reason: responses.Reason = "eos_token" if last.finish is Finish.EOS else "stop_sequence"
        return {
            "finish_reason": "length" if job.reached_max_tokens(choice) else reason,
            "generated_tokens": job.usage(choice).completion_tokens,
            "seed": job.seed(choice) if self._own.samples else None,
        }

    def _details(self, events: Sequence[Event]) -> responses.Details:
        display = self._tokenizer.display
        details: responses.Details = {
            **self._ending(events[-1]),  # type: ignore[typeddict-item]
            "prefill": _lazy(
                {"id": token.id, "text": display(token.id), "logprob": token.logprob}
                for token in events[0].prompt
            ),
            "tokens": _lazy(map(self._token, events)),
        }
        if self._own.top_n_tokens:
            details["top_tokens"] = _lazy(map(self._top, events))
        return details

    def _token(self, event: Event) -> responses.Token:
        assert event.token
        return self._entry(event.token.id, event.text, event.token.logprob)

    def _top(self, event: Event) -> list[responses.Token]:
        """Without those that a filter or a grammar removed."""
        assert event.token
        return [
            self._entry(id, self._tokenizer.display(id), logprob)
            for id, logprob in event.token.top
            if logprob > LOWEST_LOGPROB
        ]

    def _entry(self, id: int, text: str, logprob: float | None) -> responses.Token:
        special = id in self._tokenizer.special_ids
        return {"id": id, "text": text, "logprob": logprob, "special": special}
