"""Turn tokens into text as they come, and end it at a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_LEAD_TOKENS = 4
_UNFINISHED = "\ufffd"  # What a character reads as until it has all of its tokens.


class NewText:
    """`follows` is what the text continues, since a word's leading space depends on what precedes it."""

    def __init__(self, tokenizer: Any, follows: list[int], stops: Sequence[str]) -> None:
        self.stopped_at: str | None = None  # The stop string that ended the text.
        self._tokenizer = tokenizer
        self._stops = stops
        self._held = ""  # It may be the start of a stop string.
        self._tokens = follows[-_LEAD_TOKENS:]
        if self._decode().endswith(_UNFINISHED):
            self._tokens = []
        self._decoded_chars = len(self._decode())
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._stream = DecodeStream(ids=self._tokens, skip_special_tokens=True)

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens.append(token)
        new = self._step(token)
        self._decoded_chars += len(new)
        text = self._up_to_a_stop(self._held + new)
        certain = len(text) if self.stopped_at else self._start_of_a_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def rest(self) -> str:
        """What was held back, once no token will follow."""
        if self.stopped_at:
            return ""
        return self._up_to_a_stop(self._held + self._decode()[self._decoded_chars :])

    def _step(self, token: int) -> str:
        if self._backend is not None:
            try:
                return str(self._stream.step(self._backend, token) or "")
            except Exception:  # It has no class of its own for bytes that spoil text already given out.
                self._backend = None
        return self._decode().rstrip(_UNFINISHED)[self._decoded_chars :]

    def _decode(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self._tokens, **options))

    def _up_to_a_stop(self, text: str) -> str:
        self.stopped_at = min((stop for stop in self._stops if stop in text), key=text.index, default=None)
        return text.partition(self.stopped_at)[0] if self.stopped_at else text

    def _start_of_a_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
