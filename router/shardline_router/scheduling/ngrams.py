"""Guesses that a sequence goes on as it did after an earlier place with the same last tokens."""

from array import array

from shardline_router.scheduling.estimates import AcceptanceRate

_MAX_BUCKETS = 1 << 16
_LONGEST = 16  # longer matches count as this long
_SURE = 8  # a match this long is followed without a look for a better one
_MOST_SCORED = 64
# Matches of about the same length share their odds, which start from these.
_KINDS = [0, 0, 0, 1, 2, 2, 3, 3, *[4] * 8, 5]
_FIRST_CHANCES = (0.2, 0.35, 0.5, 0.7, 0.85, 0.95)


class Ngrams:
    """Every guess is scored against the token that came, whether it was drafted or not."""

    def __init__(self, max_length: int) -> None:
        # By the hash of 2 or of 4 tokens, the last position that came after them. A collision
        # only loses a match.
        self._after = array("I", [0]) * min(8 * max_length, _MAX_BUCKETS)
        self._indexed = 4
        self._seen = 0
        self._source = 0  # the position whose token is the next guess
        self._match = 0  # how many tokens before it equal the last ones; 0 if there is no guess
        self._odds = [AcceptanceRate(chance) for chance in _FIRST_CHANCES]

    def follow(self, tokens: list[int], most_indexed: int) -> None:
        """Takes in what is new. A long prompt is indexed over several calls."""
        length = len(tokens)
        if length == self._seen:
            return
        if length - self._seen > _MOST_SCORED:
            self._match = 0
        while self._match and self._seen < length:
            right = tokens[self._source] == tokens[self._seen]
            self._odds[_KINDS[self._match]].learn(right)
            self._match = min(self._match + 1, _LONGEST) if right else 0
            self._source, self._seen = self._source + 1, self._seen + 1
        self._seen = length

        after, buckets = self._after, len(self._after)
        for at in range(self._indexed, min(length, self._indexed + most_indexed)):
            four = tuple(tokens[at - 4 : at])
            after[hash(four) % buckets] = after[hash(four[2:]) % buckets] = at
            self._indexed = at + 1
        if self._match < _SURE:
            four = tuple(tokens[-4:])
            for source in after[hash(four) % buckets], after[hash(four[2:]) % buckets]:
                match, most = 0, min(source, _LONGEST)
                while match < most and tokens[source - 1 - match] == tokens[-1 - match]:
                    match += 1
                if match > max(self._match, 1):
                    self._source, self._match = source, match

    def chances(self, most: int, least: float) -> list[float]:
        """That the first guess is right, the first two are, and so on, while above `least`."""
        chances, chance = [], 1.0
        for match in range(self._match, self._match + most) if self._match else ():
            chance *= self._odds[_KINDS[min(match, _LONGEST)]].chance
            if chance <= least:
                break
            chances.append(chance)
        return chances

    def guess(self, tokens: list[int], count: int) -> list[int]:
        found = tokens[self._source : self._source + count]
        return (found * count)[:count]  # a source that runs into the end is a loop
