"""How each byte-level tokenizer splits a text into words. A GGUF file gives only a name for that."""

from msgspec import Struct


class Split(Struct, frozen=True):
    patterns: list[str]  # each splits further what the last one left
    whole_words: bool = False  # whether a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says


_ENDING = "'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: int, letter: str = r"\p{L}") -> list[str]:
    return [rf"{_ENDING}|{_LEAD}[{letter}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"]


def _by_case(digits: int, ending: str = "") -> list[str]:
    """To llama.cpp, a letter beyond ASCII is of both cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    word = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return [rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


SPLITS = {
    name: split
    for names, split in [
        ("gpt-2 phi-2 mpt olmo", Split([_GPT2])),
        ("smollm refact starcoder command-r", Split([r"\p{N}", _GPT2])),
        ("llama-bpe llama3 llama-v3 falcon3", Split(_by_letters(3), whole_words=True, adds_bos=True)),
        ("smaug-bpe dbrx", Split(_by_letters(3))),
        ("qwen2 deepseek-r1-qwen", Split(_by_letters(1))),
        ("qwen35", Split(_by_letters(1, r"\p{L}\p{M}"))),
        ("gpt-4o llama4", Split(_by_case(3, f"(?:{_ENDING})?"))),
        ("tekken pixtral", Split(_by_case(1), whole_words=True, adds_bos=True)),
    ]
    for name in names.split()
}
