"""How each family's byte-level BPE splits text into words, by llama.cpp's name for the rule.

A GGUF file has only that name, and a tiktoken.model has nothing, so the patterns must be here.
"""

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{signs}|{_SPACES}"


def _by_case(ending: str, digits: str, only: str = "", after_signs: str = r"\r\n/") -> str:
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_KIMI = r"\p{Han}+|" + _by_case(f"{_CONTRACTION}?", _THREE_DIGITS, r"&&[^\p{Han}]", r"\r\n")
_DEEPSEEK = [
    _THREE_DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",  # Han and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
]

# Each pattern of a list splits the parts that the one before it left.
SPLIT_PATTERNS = {
    name: patterns
    for names, patterns in {
        "gpt-2 phi-2 granite-docling": [_GPT2],
        "refact starcoder smollm": [_DIGIT, _GPT2],
        "llama-bpe llama3 llama-v3 smaug-bpe dbrx glm4 lfm2": [_by_word(_THREE_DIGITS)],
        "qwen2 deepseek-r1-qwen": [_by_word(_DIGIT)],
        "qwen35": [_by_word(_DIGIT, r"\p{L}\p{M}")],
        "gpt-4o minimax-m2": [_by_case(f"{_CONTRACTION}?", _THREE_DIGITS)],
        "tekken pixtral": [_by_case("", _DIGIT)],
        "kimi-k2": [_KIMI],
        "deepseek-v3": _DEEPSEEK,
    }.items()
    for name in names.split()
}
