"""Prompt lookup: drafts what followed an earlier occurrence of the sequence's last tokens."""

from array import array

from shardline_router.scheduling.estimates import AcceptanceRate

_MAX_BUCKETS = 1 << 16
_MAX_MATCH = 16  # longer matches count as this long
_GOOD_MATCH = 8  # a match this long is kept without looking for a longer one
_MAX_CATCH_UP = 64  # after more new tokens than this, the old match is dropped unchecked
# Matches of about the same length share an acceptance rate. This gives its index, by length.
_RATE_INDEX = [0, 0, 0, 1, 2, 2, 3, 3, *[4] * 8, 5]
_INITIAL_RATES = (0.2, 0.35, 0.5, 0.7, 0.85, 0.95)


class NgramProposer:
    """Serves one sequence. Each new token is compared with what would have been proposed, so the
    acceptance rates are learned even while nothing is drafted."""

    def __init__(self, max_length: int) -> None:
        # By the hash of 2 or of 4 tokens, the last position that came after them. A collision
        # only loses a match.
        self._position_after = array("I", [0]) * min(8 * max_length, _MAX_BUCKETS)
        self._num_indexed = 4
        self._num_seen = 0
        self._source = 0  # the position that the next draft is copied from
        self._match = 0  # how many tokens before it equal the last ones; 0 if there is no draft
        self._rates = [AcceptanceRate(rate) for rate in _INITIAL_RATES]

    def update(self, tokens: list[int], max_indexed: int) -> None:
        """Takes in the new tokens. It indexes only `max_indexed`, so a long prompt takes several
        calls."""
        length = len(tokens)
        if length == self._num_seen:
            return
        if length - self._num_seen > _MAX_CATCH_UP:
            self._match = 0
        while self._match and self._num_seen < length:
            accepted = tokens[self._source] == tokens[self._num_seen]
            self._rates[_RATE_INDEX[self._match]].observe(accepted)
            self._match = min(self._match + 1, _MAX_MATCH) if accepted else 0
            self._source, self._num_seen = self._source + 1, self._num_seen + 1
        self._num_seen = length

        after, buckets = self._position_after, len(self._position_after)
        for position in range(self._num_indexed, min(length, self._num_indexed + max_indexed)):
            four = tuple(tokens[position - 4 : position])
            after[hash(four) % buckets] = after[hash(four[2:]) % buckets] = position
            self._num_indexed = position + 1
        if self._match < _GOOD_MATCH:
            four = tuple(tokens[-4:])
            for source in after[hash(four) % buckets], after[hash(four[2:]) % buckets]:
                match, max_match = 0, min(source, _MAX_MATCH)
                while match < max_match and tokens[source - 1 - match] == tokens[-1 - match]:
                    match += 1
                if match > max(self._match, 1):
                    self._source, self._match = source, match

    def probabilities(self, max_tokens: int, threshold: float) -> list[float]:
        """The probability that the first draft token is accepted, that the first two are, and so
        on, for as long as it is above `threshold`."""
        probabilities, probability = [], 1.0
        for match in range(self._match, self._match + max_tokens) if self._match else ():
            probability *= self._rates[_RATE_INDEX[min(match, _MAX_MATCH)]].value
            if probability <= threshold:
                break
            probabilities.append(probability)
        return probabilities

    def propose(self, tokens: list[int], count: int) -> list[int]:
        found = tokens[self._source : self._source + count]
        return (found * count)[:count]  # a source that reaches the end means that the text loops
