"""Turn tokens into text as they come, and end it at a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_LEAD_TOKENS = 4
UNFINISHED = "\ufffd"  # What a character reads as until it has all of its tokens.


def decode(tokenizer: Any, tokens: list[int], *, hide_special: bool = False) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=hide_special, clean_up_tokenization_spaces=False))


def spelling(tokenizer: Any, token: int) -> str:
    """How a token reads after another, with any space that the tokenizer puts between them."""
    once, twice = (decode(tokenizer, [token] * count) for count in (1, 2))
    return twice[len(once) :]


class NewText:
    """`follows` is what the text continues, since a word's leading space depends on what precedes it.

    Special tokens are hidden from the reader. A stop string may spell them, or match as if they were absent.
    A reader that needs them, to find tool calls, passes `hide_special=False`.
    """

    def __init__(
        self, tokenizer: Any, follows: list[int], stops: Sequence[str], *, hide_special: bool = True
    ) -> None:
        self.stopped_at: str | None = None  # The stop string that ended the text.
        self._tokenizer = tokenizer
        self._stops = stops
        self._hide_special = hide_special
        # Characters that may start a stop, and whether each is shown.
        self._held: list[tuple[str, bool]] = []
        self._tokens = follows[-_LEAD_TOKENS:]
        if self._decode(self._tokens).endswith(UNFINISHED):
            self._tokens = []
        self._decoded_chars = len(self._decode(self._tokens))
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._stream = DecodeStream(ids=self._tokens, skip_special_tokens=hide_special)

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens.append(token)
        new = self._step(token)
        self._decoded_chars += len(new)
        if not self._stops:
            return new
        is_special = not new and self._decode([token]) != decode(self._tokenizer, [token])
        return self._release(new, hidden=token if is_special else None, is_last=False)

    def rest(self, end_token: int | None = None) -> str:
        """What was held back, once no token will follow. A stop string may reach into the end token."""
        if self.stopped_at:
            return ""
        return self._release(self._decode(self._tokens)[self._decoded_chars :], end_token, is_last=True)

    def _step(self, token: int) -> str:
        if self._backend is not None:
            try:
                return str(self._stream.step(self._backend, token) or "")
            except Exception:  # It has no class of its own for bytes that spoil text already given out.
                self._backend = None
        return self._decode(self._tokens).rstrip(UNFINISHED)[self._decoded_chars :]

    def _decode(self, tokens: list[int]) -> str:
        return decode(self._tokenizer, tokens, hide_special=self._hide_special)

    def _release(self, new: str, hidden: int | None, *, is_last: bool) -> str:
        """Hold the new characters, and give out those that come before any stop string, whole or begun."""
        held = self._held + [(char, True) for char in new]
        if hidden is not None:
            held += [(char, False) for char in spelling(self._tokenizer, hidden)]
        whole: list[tuple[int, str]] = []
        begun: list[int] = []
        for places in range(len(held)), [place for place, (_, is_shown) in enumerate(held) if is_shown]:
            text = "".join(held[place][0] for place in places)
            whole += [(places[text.index(stop)], stop) for stop in self._stops if stop in text]
            begun += [] if is_last else [places[at] for stop in self._stops for at in _starts(stop, text)]
        end, self.stopped_at = min(whole) if whole else (min(begun, default=len(held)), None)
        self._held = held[end:]
        return "".join(char for char, is_shown in held[:end] if is_shown)


def _starts(stop: str, text: str) -> list[int]:
    """Where `stop` would begin, if the right characters came after `text`."""
    return [at for at in range(max(0, len(text) - len(stop)), len(text)) if stop.startswith(text[at:])]
