"""Turns `Event`s into TGI's JSON."""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from pydantic_core import to_json

from shardline_router.api.tgi import responses
from shardline_router.api.tgi.requests import GenerateBody
from shardline_router.core.reply import LOWEST_LOGPROB, Event, Finish
from shardline_router.generation.job import Job
from shardline_router.text.tokenizer import Tokenizer

T = TypeVar("T")


def _lazy(items: Iterable[T]) -> list[T]:
    """`to_json` writes an iterator as a list, without holding all of its items at once."""
    return cast("list[T]", items)


class TgiRenderer:
    def __init__(self, body: GenerateBody, job: Job, tokenizer: Tokenizer, full_text: bool) -> None:
        """`full_text` is the route's default for `return_full_text`."""
        self._parameters, self._job, self._tokenizer = body.parameters, job, tokenizer
        wanted = self._parameters.return_full_text
        self._prompt_text = body.inputs if (full_text if wanted is None else wanted) else ""
        self._streamed: list[str] = []  # each token's part of generated_text

    def response(self, replies: list[Sequence[Event]]) -> responses.Generated:
        """Renders a response that is not streamed. `replies` must have the best one first."""
        best, *others = replies
        result: responses.Generated = {"generated_text": self._text(best)}
        if self._parameters.details or self._parameters.decoder_input_details:
            result["details"] = self._details(best)
            if others:
                result["details"]["best_of_sequences"] = [
                    {**self._details(events), "generated_text": self._text(events)}
                    for events in others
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
            "generated_text": self._prompt_text + "".join(self._streamed) if event.finish else None,
            "details": None,
        }
        if self._parameters.top_n_tokens:
            result["top_tokens"] = self._top(event)
        if event.finish and self._parameters.details:
            length = self._job.usage(event.choice).prompt_tokens
            result["details"] = {**self._finish_details(event), "input_length": length}
        return result

    def _text(self, events: Sequence[Event]) -> str:
        special = self._tokenizer.special_ids
        return self._prompt_text + "".join(
            event.text for event in events if event.token and event.token.id not in special
        )

    def _finish_details(self, last: Event) -> responses._FinishDetails:
        job, choice = self._job, last.choice
        reason: responses.Reason = "eos_token" if last.finish is Finish.EOS else "stop_sequence"
        return {
            "finish_reason": "length" if job.reached_max_tokens(choice) else reason,
            "generated_tokens": job.usage(choice).completion_tokens,
            "seed": job.seed(choice) if self._parameters.samples else None,
        }

    def _details(self, events: Sequence[Event]) -> responses.Details:
        display = self._tokenizer.display
        details: responses.Details = {
            **self._finish_details(events[-1]),  # type: ignore[typeddict-item]
            "prefill": _lazy(
                {"id": token.id, "text": display(token.id), "logprob": token.logprob}
                for token in events[0].prompt
            ),
            "tokens": _lazy(map(self._token, events)),
        }
        if self._parameters.top_n_tokens:
            details["top_tokens"] = _lazy(map(self._top, events))
        return details

    def _token(self, event: Event) -> responses.Token:
        assert event.token
        return self._entry(event.token.id, event.text, event.token.logprob)

    def _top(self, event: Event) -> list[responses.Token]:
        """The top tokens, without those that a sampling filter or a grammar removed."""
        assert event.token
        return [
            self._entry(id, self._tokenizer.display(id), logprob)
            for id, logprob in event.token.top
            if logprob > LOWEST_LOGPROB
        ]

    def _entry(self, id: int, text: str, logprob: float | None) -> responses.Token:
        special = id in self._tokenizer.special_ids
        return {"id": id, "text": text, "logprob": logprob, "special": special}
