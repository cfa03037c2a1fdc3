"""Read all of a long text, as overlapping windows of tokens.

These are the windows of a tokenizer's `return_overflowing_tokens`, which takes a kilobyte for each token.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workers.hub.forms import MAX_TEXTS
from workers.hub.task import refusal
from workers.hub.text.encoders import Tokens
from workers.hub.text.lengths import PIECE_CHARS

MAX_WINDOWS = MAX_TEXTS  # In one request.
_MARGIN_CHARS = 1000  # Read on each side of a piece, so that the piece's own tokens are far from any cut.
_TOKEN = np.dtype([("id", np.int32), ("start", np.int32), ("end", np.int32), ("opens_word", bool)])


class Window(NamedTuple):
    owner: int  # The position of its text in the request.
    first: int  # The position of its first token of that text.
    tokens: np.ndarray  # That token and the text's others in the window, as `read_tokens` gives them.


class Frame:
    """What stands around the text in each window: the special tokens, and any question."""

    def __init__(self, tokenizer: Any, *question: str) -> None:
        self._tokenizer = tokenizer
        sample = tokenizer([(*question, "a") if question else "a"], return_attention_mask=True, verbose=False)
        (self._inputs,) = Tokens.of(sample).texts
        owners = sample.sequence_ids(0)
        self._first = owners.index(len(question))
        self._after = self._first + owners.count(len(question))
        self.length: int = len(owners) - (self._after - self._first)

    def windows(self, texts: list[str], width: int, stride: int) -> tuple[list[Window], Tokens]:
        """Windows of `width` tokens that share `stride` with the next, and the model's inputs for them."""
        room = width - self.length
        windows: list[Window] = []
        for owner, text in enumerate(texts):
            tokens = read_tokens(self._encode, text, (MAX_WINDOWS - len(windows)) * (room - stride) + stride)
            for start in range(0, max(len(tokens) - stride, 1), room - stride):
                if len(windows) == MAX_WINDOWS:
                    raise refusal(f"A request's texts may fill at most {MAX_WINDOWS} of the model's windows")
                windows.append(Window(owner, self._first, tokens[start : start + room]))
        rows = [self._around(window.tokens["id"]) for window in windows]
        return windows, Tokens(rows, [len(row["input_ids"]) for row in rows]).within(width)

    def _encode(self, text: str) -> Any:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]

    def _around(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        row = {}
        for name, values in self._inputs.items():
            own = ids if name == "input_ids" else values[self._first].repeat(len(ids))
            row[name] = np.concatenate([values[: self._first], own, values[self._after :]])
        return row


def read_tokens(encode: Callable[[str], Any], text: str, limit: float = math.inf) -> np.ndarray:
    """The text's tokens, or else its first few past `limit`. `encode` gives an Encoding of tokenizers."""
    pieces = [np.empty(0, _TOKEN)]
    margin_start = total = 0
    for start in range(0, len(text) + 1, PIECE_CHARS):
        end = start + PIECE_CHARS
        tokens = _tokens(encode(text[margin_start : end + _MARGIN_CHARS]), margin_start)
        starts = tokens["start"]
        # An unknown word is one token however long it is, so the last token may have gone on into this piece.
        if total and (reach := tokens["end"][starts < start].max(initial=0)) > start:
            pieces[-1]["end"][-1] = reach
        if len(own := tokens[(start <= starts) & (starts < end)]):
            pieces.append(own)
        if (total := total + len(own)) > limit:
            break
        # From the start of a token, a long run falls into the same tokens as it did before.
        margin_start = int(starts[starts <= end - _MARGIN_CHARS].max(initial=end - 2 * _MARGIN_CHARS))
    return np.concatenate(pieces)


def _tokens(encoding: Any, offset: int) -> np.ndarray:
    tokens = np.empty(len(encoding), _TOKEN)
    tokens["id"] = encoding.ids
    tokens["start"], tokens["end"] = np.reshape(encoding.offsets, (-1, 2)).T + offset
    tokens["opens_word"] = np.diff(encoding.word_ids, prepend=-1)
    return tokens
