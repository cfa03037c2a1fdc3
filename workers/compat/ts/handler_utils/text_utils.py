"""The two torchtext helpers that text handlers use."""

from collections.abc import Callable, Iterator, Sequence

from ts._libraries import require

Tokenizer = Callable[[str], list[str]]

_SEPARATE_MARKS = str.maketrans({mark: f" {mark} " for mark in "'.,()!?"} | {";": " ", ":": " "})


def get_tokenizer(tokenizer: str | Tokenizer | None, language: str = "en") -> Tokenizer:
    """`"basic_english"`, `"spacy"`, a function of your own, or None to split at white space."""
    if tokenizer is None:
        return str.split
    if callable(tokenizer):
        return tokenizer
    if tokenizer == "spacy":
        split = require("spacy", "the spacy tokenizer").load(language).tokenizer
        return lambda text: [token.text for token in split(text)]
    if (tokenizer, language) == ("basic_english", "en"):
        return _basic_english
    raise ValueError(
        f"There is no tokenizer {tokenizer!r} for the language {language!r}: "
        "use basic_english (en only) or spacy, or pass a function"
    )


def _basic_english(text: str) -> list[str]:
    return text.lower().replace('"', "").replace("<br />", " ").translate(_SEPARATE_MARKS).split()


def ngrams_iterator(token_list: Sequence[str], ngrams: int) -> Iterator[str]:
    """The tokens, then every run of two joined by a space, and so on up to runs of `ngrams`."""
    yield from token_list
    for length in range(2, ngrams + 1):
        for start in range(len(token_list) - length + 1):
            yield " ".join(token_list[start : start + length])
