"""Translates a schema's regexes, which are JavaScript's or Python's, into Rust's for llguidance.

Rust's have no look-around. But a string can be made to match several patterns, so a look-ahead at
the start becomes a pattern of its own.
"""

import re
from collections.abc import Iterable

from shardline_router.text.schema.work import UnsupportedError

ANY = r"[\s\S]"
_MAX_EXCLUDED_LENGTH = 64  # Each character nests a group, and Rust limits the nesting.

_LEAP_YEAR = r"\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_DATE = (
    r"(?:(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    rf"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)|(?:{_LEAP_YEAR})-02-29)"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
# llguidance's own allow the year 0, leap seconds and 29 February of any year, which parsers refuse.
TIME_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
BUILT_IN_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# llguidance takes only a pattern for an object's keys.
KEY_FORMATS = TIME_FORMATS | {"uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"}

# Two libraries write look-aheads in the middle of a pattern, so these are known by their text.
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)"
_SECONDS = r"\d+(?:\.\d+)?S"
_HOURS = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DURATION = rf"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS})$"

_ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[pPux]\{[\w=: -]{1,60}\}|[pP]\w"
    r"|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|c[A-Za-z]|.)"
)
_REPEAT = r"(?:[*+?]|\{(?:\d{1,9}(?:,\d{0,9})?|,\d{1,9})\})\??"
_OPENING = r"\((?:\?(?:<?[=!]|P?<\w{1,64}>|[a-zA-Z-]{0,9}:|[a-zA-Z-]{1,9}(?=\))))?"
# A `]` that comes first is a member in Python, but ends the class in JavaScript.
_CLASS = r"\[(?:\^?\](?=[^\[\]]*+\]))?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]"
_TOKEN = re.compile(f"{_ESCAPE}|{_CLASS}|{_REPEAT}|{_OPENING}|.", re.S)
_IN_CLASS = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.S)
_RESPELLED = {
    r"\A": "^", r"\Z": "$", r"\z": "$", r"\0": r"\x00", r"\<": "<", r"\>": ">", "{": r"\{",
    "}": r"\}", "]": r"\]", "[^]": ANY, "[]": r"[^\s\S]",
}  # fmt: skip
_RESPELLED_IN_CLASS = {r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_RESPELLED_IN_CLASS |= {character: "\\" + character for character in "[]&~"}
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def translate(pattern: str) -> list[str]:
    """Returns patterns that a string must all match. The first is the main one."""
    if pattern.startswith(_PYDANTIC_DECIMAL):
        return [_decimal(pattern.removeprefix(_PYDANTIC_DECIMAL))]
    if pattern.startswith(_ZOD_DURATION):
        return [_DURATION]
    # Operations on classes, and verbose mode, show that the pattern is in Rust's syntax already.
    if "&&[" in pattern or "--[" in pattern or pattern.startswith("(?x"):
        return [pattern]
    tokens, others = _tokens(pattern), []
    ends = _group_ends(tokens)
    if len(_alternatives(tokens)) == 1:
        # Without the anchor, the look-aheads may hold anywhere. Holding at the start is enough.
        at = start = int(tokens[:1] == ["^"])
        while tokens[at : at + 1] in (["(?="], ["(?!"]):
            body = tokens[at + 1 : ends[at]]
            if tokens[at] == "(?=":
                others.append(f"^(?:{_plain(body)})")
            else:
                others += map(_not_at_start, _alternatives(body))
            at = ends[at] + 1
        if at > start:
            tokens = ["^", *tokens[at:]]
        if len(tokens) > 3 and tokens[-4] == "(?<!" and tokens[-2:] == [")", "$"]:
            others.append(f"^$|{_other_than(tokens[-3])}$")
            tokens = [*tokens[:-4], "$"]
    return [_plain(tokens), *others]


def none_of(texts: Iterable[str]) -> str:
    """Returns a pattern for all other strings."""

    def after(rests: list[str]) -> str:
        by_first: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            by_first.setdefault(rf"\x{{{ord(rest[0]):x}}}", []).append(rest[1:])
        options = [f"[^{''.join(by_first)}]" if by_first else ANY]
        options += [first + after(tails) for first, tails in by_first.items()]
        return f"(?:{'|'.join(options if '' in rests else ['$', *options])})"

    if max(map(len, texts := list(texts)), default=0) > _MAX_EXCLUDED_LENGTH:
        raise UnsupportedError(f"an excluded string may have {_MAX_EXCLUDED_LENGTH} characters")
    return "^" + after(texts)


def with_length(pattern: str, least: int, most: int | None) -> str:
    """Builds limits on the length into a pattern, if it is a row of characters or classes of which
    just one is repeated. Returns any other pattern as it is."""
    tokens = _tokens(pattern)
    tokens = tokens[1:] if tokens[:1] == ["^"] else [ANY, "*", *tokens] if tokens else []
    tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, ANY, "*"]
    if tokens[-3:] in ([repeat, ANY, "*"] for repeat in "*+"):
        tokens = tokens[:-2]
    repeats = [at for at, token in enumerate(tokens) if not _is_character(token)]
    if len(repeats) != 1 or not re.fullmatch(_REPEAT, repeat := tokens[repeats[0]]):
        return pattern
    counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(repeat[0], repeat.strip("{}?")).split(",")
    fixed = len(tokens) - 2
    low = max(int(counts[0]), least - fixed)
    highs = [int(counts[-1])] if counts[-1] else []
    highs += [] if most is None else [most - fixed]
    if highs and min(highs) < low:
        raise UnsupportedError("no key fits both the pattern and the length")
    tokens[repeats[0]] = f"{{{low},{min(highs) if highs else ''}}}"
    return f"^{''.join(tokens)}$"


def _tokens(pattern: str) -> list[str]:
    tokens = []
    for match in _TOKEN.finditer(pattern):
        if (token := match[0]) in ("[", "\\"):
            raise UnsupportedError(f"the pattern has an unfinished `{token}`")
        if token in _RESPELLED:
            token = _RESPELLED[token]
        elif token[0] == "[":
            members = _IN_CLASS.findall(token[1:-1])
            token = f"[{''.join(_RESPELLED_IN_CLASS.get(m) or _escape(m) for m in members)}]"
        elif token.startswith("{,"):
            token = "{0" + token[1:]
        tokens.append(_escape(token))
    return tokens


def _escape(token: str) -> str:
    if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", token):  # a surrogate pair
        high, low = int(token[2:6], 16), int(token[8:], 16)
        return rf"\x{{{0x10000 + (high - 0xD800 << 10) + low - 0xDC00:x}}}"
    if re.fullmatch(r"\\c[A-Za-z]", token):
        return rf"\x{ord(token[2]) % 32:02x}"
    return token[1] if token[0] == "\\" and not token.isascii() and len(token) == 2 else token


def _group_ends(tokens: list[str]) -> dict[int, int]:
    ends, opened = {}, []
    for at, token in enumerate(tokens):
        if token[0] == "(":
            opened.append(at)
        elif token == ")" and opened:
            ends[opened.pop()] = at
        elif token == ")":
            raise UnsupportedError("the pattern has an unopened group")
    if opened:
        raise UnsupportedError("the pattern has an unclosed group")
    return ends


def _alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token[0] == "(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _plain(tokens: list[str]) -> str:
    for token in tokens:
        if token in _LOOK_AROUNDS or re.fullmatch(r"\\[bBk1-9]", token):
            raise UnsupportedError(
                f"the pattern's `{token}` is not supported; there are no back-references or word "
                "boundaries, and a look-ahead must open the pattern"
            )
    return "".join(tokens)


def _is_character(token: str) -> bool:
    """Whether the token matches exactly one character."""
    return token[0] not in "()|^$*+?{" and not re.fullmatch(r"\\[bBk1-9]", token)


def _other_than(token: str) -> str:
    if not _is_character(token):
        raise UnsupportedError("the pattern's negative look-around is too complex; simplify it")
    if token == ".":
        return r"\n"
    if token.startswith("[^"):
        return "[" + ("\\" if token[2] == "^" else "") + token[2:]
    return f"[^{token[1:-1] if token[0] == '[' else token}]"


def _not_at_start(tokens: list[str]) -> str:
    """Returns a pattern for strings whose start does not match the tokens."""
    match tokens[tokens[:1] == ["^"] :]:
        case [character, "*" | "+", "$"]:
            return _other_than(character)
        case [".", "*", character] | [".", "*", character, ".", "*"]:
            return f"^{_other_than(character)}*$"
        case [".", "*", character, "$"]:
            return f"^$|{_other_than(character)}$"
        case [".", "*", character, again] if character == again:
            return f"^(?:{character}?{_other_than(character)})*{character}?$"
        case [*row, "$"]:
            rest = ANY
        case row:
            rest = r"[^\s\S]"
    if len(row) > _MAX_EXCLUDED_LENGTH:
        raise UnsupportedError("the pattern's negative look-ahead is too long")
    for character in reversed(row):
        rest = f"(?:$|{_other_than(character)}|{character}{rest})"
    return "^" + rest


def _decimal(rest: str) -> str:
    """Returns a pattern for decimals with the limits on digits that pydantic's pattern has."""
    limits = [int(count) for count in re.findall(r"\\d\{0,(\d{1,3})\}", rest)]

    def number(whole: int | None, places: int | None) -> str:
        fraction = "" if places == 0 else rf"\.\d{{1,{places or ''}}}"
        if whole == 0:  # pydantic counts a bare 0 as a whole digit.
            return "0" + fraction
        more = "*" if whole is None else f"{{0,{whole - 1}}}"
        return rf"(?:0|[1-9]\d{more})(?:{fraction})?"

    if len(limits) == 3:
        options = [number(limits[0], limits[2])]
    elif limits and "(?=" in rest:  # Only the total is limited, and a leading 0 counts.
        options = [number(whole, limits[0] - whole) for whole in range(1, limits[0] + 1)]
    else:
        options = [number(None, limits[0] if limits else None)]
    return f"^-?(?:{'|'.join(options)})$"
