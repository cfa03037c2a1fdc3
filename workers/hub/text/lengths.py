"""Tokenize only as much of a text as is needed, a piece at a time.

A tokenizer takes hundreds of bytes for each token, and reads all of a text before it truncates. So a long
text is first shortened to somewhat more than the model takes, and the tokenizer truncates what is left.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

Count = Callable[[str], int]  # The tokens in a text.
Pair = tuple[str, str]
Input = str | Pair

# Texts are cut in steps of this many characters. It has many divisors, so that what is left of a long run,
# such as a row of dashes, falls into the same tokens as before.
STEP_CHARS = 240
PIECE_CHARS = 20 * STEP_CHARS  # Tokenized at once.
# A cut changes the tokens beside it. The worst case is WordPiece, which spells a word of up to 100 letters.
_SPARE_TOKENS = 128


def counter(tokenizer: Any) -> Count:
    """For a tokenizer of transformers. It leaves out the special tokens around a text."""
    return lambda text: len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def shorten(count: Count, text: str, limit: int, side: str = "right", step: int = PIECE_CHARS) -> str:
    """The text, or a part that has over `limit` tokens and is truncated to the same ones as the text.

    `side` is the end that is cut off.
    """
    if len(text) <= step or _is_short(text, limit):
        return text
    needed = goal = limit + _SPARE_TOKENS
    for chars, tokens in _totals(count, text, side, step):
        if tokens >= goal and chars < len(text):
            part = _between(text, 0, chars, side)
            if chars < 2 * step or count(part) >= needed:  # A sum over several pieces is no proof.
                return part
            goal *= 2
    return text


def shortener(count: Count, limit: int, side: str, prompt: str | None = None) -> Callable[[Input], Input]:
    """`shorten` for the texts or the pairs of one request. `prompt` will go before each."""
    count = functools.cache(count)  # One text may be in every pair.

    def shortened(each: Input) -> Input:
        if isinstance(each, str):
            return shorten(count, each, limit, side)
        return _shorten_pair(count, each, limit, side, prompt or "")

    return shortened


def _shorten_pair(count: Count, pair: Pair, limit: int, side: str, prompt: str) -> Pair:
    first, second = pair
    if _is_short(first, limit) and _is_short(second, limit):
        return pair
    if _count_all(count, min(pair, key=len)) <= limit // 4:  # That text is kept whole.
        # The first is cut closely, since it may be tokenized again for thousands of pairs.
        return shorten(count, first, limit, side, STEP_CHARS), shorten(count, second, limit, side)
    # The tokenizer pairs each cut-off part of one text with each of the other's, so little may be left over.
    # And the longer text must stay the longer, since it gets the odd token.
    ahead = count(prompt) if prompt else 0
    first_is_longer = ahead + _count_all(count, first) > _count_all(count, second)
    shorter, longer = (second, first) if first_is_longer else pair
    shorter = shorten(count, shorter, limit, side, STEP_CHARS)
    longer = shorten(count, longer, max(limit, ahead + _count_all(count, shorter)), side, STEP_CHARS)
    return (longer, shorter) if first_is_longer else (shorter, longer)


def _is_short(text: str, limit: int) -> bool:
    """Whether counting would save nothing, since a token is rarely less than a byte."""
    return len(text) <= limit and len(text.encode()) <= limit


def _count_all(count: Count, text: str) -> int:
    *_, (_, tokens) = _totals(count, text, "right", PIECE_CHARS)
    return tokens


def _totals(count: Count, text: str, side: str, step: int) -> Iterator[tuple[int, int]]:
    """The characters and the tokens of ever more of the text, from the end that is kept."""
    start = tokens = 0
    for end in *range(step + len(text) % STEP_CHARS, len(text), step), len(text):
        # A piece's tokens are those that it adds to its neighbour, which takes the cut between them out.
        neighbour = max(start - STEP_CHARS, 0)
        tokens += count(_between(text, neighbour, end, side))
        tokens -= count(_between(text, neighbour, start, side)) if start else 0
        yield end, tokens
        start = end


def _between(text: str, start: int, end: int, side: str) -> str:
    """A slice, counted from the end that is kept."""
    return text[start:end] if side == "right" else text[len(text) - end : len(text) - start]
