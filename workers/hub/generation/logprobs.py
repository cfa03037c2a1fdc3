"""Logprobs as a client reads them: each token with its text and its bytes."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from workers.description import Json
from workers.hub.generating import special_tokens
from workers.hub.generation.sampling import Logprob, Prompt
from workers.hub.generation.text import UNFINISHED, spelling

_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's name for one.
_BYTES = {char: byte for byte, char in bytes_to_unicode().items()}  # Byte-level BPE's alphabet.


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special = special_tokens(tokenizer)
        self._bytes = functools.cache(self._look_up)

    def entry(self, logprob: Logprob, echoed: str = "") -> Json:
        top = [self._token(*each) for each in logprob.top]
        return self._token(logprob.token, logprob.value, echoed) | {"top_logprobs": top}

    def prompt(self, prompt: Prompt, echoed: str) -> Iterator[Json]:
        """Entries whose bytes make up the `echoed` text. The first has no logprob."""
        first, has_begun = self._token(prompt.tokens[0], None, echoed), False
        for entry in itertools.chain([first], (self.entry(each, echoed) for each in prompt.prompt_logprobs)):
            if entry["bytes"] and not has_begun:
                has_begun = True
                if entry["token"].startswith(" ") and not echoed.startswith(" "):  # SentencePiece adds one.
                    del entry["bytes"][0]
            yield entry

    def _token(self, token: int, logprob: float | None, echoed: str = "") -> Json:
        """A special token adds nothing to a text, so it has no bytes, unless an echoed prompt spells it."""
        data = self._bytes(token)
        text = data.decode(errors="replace")
        is_shown = token not in self._special or text.strip() in echoed
        return {"token": text, "logprob": logprob, "bytes": list(data) if is_shown else None}

    def _look_up(self, token: int) -> bytes:
        """Decoding loses the bytes of a token that is only part of a character, but its name has them."""
        text = spelling(self._tokenizer, token)
        name = self._tokenizer.convert_ids_to_tokens(token) if UNFINISHED in text else None
        if name and (byte := _ONE_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTES.__getitem__, name)) if name and set(name) <= _BYTES.keys() else text.encode()
