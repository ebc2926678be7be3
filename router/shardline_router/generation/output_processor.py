"""Turns one reply's tokens into the events that an API sends."""

from shardline_router.core.reply import Event, Finish, Part, Token, text_of
from shardline_router.core.request import InfillPrompt, Request
from shardline_router.generation.output_format import OutputFormat, Splitter
from shardline_router.generation.packed import TokenList
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer

# For estimating an event's size once it is rendered. Each token that it lists takes some JSON and
# its text, and a chat reply also writes each of the token's bytes as a number.
_BYTES_PER_LISTED_TOKEN, _BYTES_PER_TOKEN_BYTE = 70, 5


class OutputProcessor:
    """Detokenizes, decides when the reply ends, and splits off reasoning and tool calls.

    It takes each output once, in order: the prompt's scores if they were asked for, and then the
    generated tokens, up to the one whose event has a `finish`.
    """

    def __init__(
        self,
        request: Request,
        choice: int,
        prompt: list[int],
        max_tokens: int,
        output_format: OutputFormat,
        tokenizer: Tokenizer,
        has_grammar: bool,
        call_id_seed: str | None,
    ) -> None:
        self._request, self._choice, self._tokenizer = request, choice, tokenizer
        self._max_tokens = max_tokens
        eos_ids = tokenizer.eos_ids | output_format.eos_ids
        if isinstance(request.input, InfillPrompt) and tokenizer.infill:
            eos_ids |= tokenizer.infill.eos_ids
        # A grammar that is complete allows nothing but EOS, so that cannot be ignored.
        self._eos_ids = frozenset() if request.ignore_eos and not has_grammar else eos_ids
        self.stop_ids = self._eos_ids.union(request.stop_token_ids)
        self.num_tokens = 0  # generated so far
        self.num_reasoning_tokens = self._text_length = 0
        self._detokenizer = Detokenizer(
            tokenizer, prompt, request.skip_special_tokens, output_format.kept_special_ids
        )
        if has_grammar:  # a grammar starts at a whole character, even if the prompt ends inside one
            self._detokenizer.drop_partial_character()
        self._splitter = output_format.splitter(call_id_seed)
        # Stop strings apply to the answer, but those that name a mark can only match before it.
        raw = [s for s in request.stop if not self._splitter or output_format.names_a_mark(s)]
        late = [stop for stop in request.stop if stop not in raw]
        self._stop_strings = StopStrings(raw, request.include_stop) if raw else None
        self._answer_stops = StopStrings(late, request.include_stop) if late else None
        self._has_begun = False
        self._prompt_scores: TokenList | None = None  # until the first event takes them
        if request.prompt_logprobs:
            self._prompt_scores = TokenList()
            self._prompt_scores.append(Token(prompt[0]))

    def add_prompt_score(self, token: Token) -> None:
        assert self._prompt_scores is not None
        self._prompt_scores.append(token)

    def process(self, token: Token) -> Event:
        offset = self._text_length
        if self._max_tokens:
            text, finish = self._detokenize(token.id)
            event = Event(self._choice, text, token, offset, (), finish)
            if finish and self._stop_strings:
                event.stop_string = self._stop_strings.matched
        else:
            text, finish = "", Finish.LENGTH
            event = Event(self._choice, text, None, offset, (), finish)
        if self._splitter:
            self._split(event, self._splitter)
        event.cost, token_bytes = token.cost, len(text)
        if token.top:
            token_bytes += sum([len(self._tokenizer.token_bytes(id)) for id, _ in token.top])
        event.rendered_bytes = (
            _BYTES_PER_LISTED_TOKEN * event.cost + _BYTES_PER_TOKEN_BYTE * token_bytes
        )
        if not self._has_begun:
            self._has_begun = event.is_first = True
            if self._prompt_scores is not None:
                event.prompt, self._prompt_scores = self._prompt_scores, None
                event.cost *= 1 + len(event.prompt)
        return event

    def _detokenize(self, id: int) -> tuple[str, Finish | None]:
        """The text that can be sent now, and why the reply ends here, if it does."""
        request = self._request
        self.num_tokens += 1
        finish = None
        if id in self.stop_ids:
            finish = Finish.EOS if id in self._eos_ids else Finish.STOP
        text = "" if finish and not request.include_stop else self._detokenizer.push(id)
        self._text_length += len(text)
        if self._stop_strings and self.num_tokens >= request.min_tokens:
            text, stopped = self._stop_strings.push(text)
            finish = Finish.STOP if stopped else finish
        if not finish and self.num_tokens == self._max_tokens:
            finish = Finish.LENGTH
        return (
            text + self._stop_strings.flush() if finish and self._stop_strings else text
        ), finish

    def _split(self, event: Event, splitter: Splitter) -> None:
        """Replaces the event's text with the parts that it has."""
        finish, was_reasoning = event.finish, splitter.reasoning
        deltas = splitter.push(event.text, finish is not None, finish is Finish.LENGTH)
        if finish is Finish.EOS and splitter.called:
            event.finish = Finish.TOOL_CALLS
        if self._answer_stops and self.num_tokens >= self._request.min_tokens:
            deltas = _until_stop(deltas, self._answer_stops, finish is not None)
            if self._answer_stops.matched:
                event.finish, event.stop_string = Finish.STOP, self._answer_stops.matched
        if len(deltas) == 1 and deltas[0].kind == "text":
            event.text = deltas[0].text
        else:
            event.text, event.parts = text_of(deltas, "text"), deltas
        if was_reasoning or splitter.reasoning or any(d.kind == "reasoning" for d in event.parts):
            self.num_reasoning_tokens += 1


def _until_stop(deltas: list[Part], stops: StopStrings, last: bool) -> list[Part]:
    kept = []
    for delta in deltas:
        if delta.kind != "text":
            kept += [Part("text", stops.flush()), delta]
            continue
        text, stopped = stops.push(delta.text)
        kept.append(Part("text", text))
        if stopped:
            break
    if last:
        kept.append(Part("text", stops.flush()))
    return [delta for delta in kept if delta.text or delta.id]
