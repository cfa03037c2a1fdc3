"""Handlers for Hugging Face models. The server imports `options`, `forms` and `adapters.folders`."""

from collections.abc import Iterable
from typing import Literal

from workers.messages import Headers, Reply

NPY = "application/x-npy"  # A request that accepts this type gets its vectors as a NumPy file.
TOKENS_HEADER = "x-input-tokens"
SECONDS_HEADER = "x-audio-seconds"
TRUNCATED_HEADER = "x-truncated"  # It is "true" if some of the input was cut off, and is absent otherwise.
FINISH_HEADER = "x-finish-reason"  # It is "length" if a limit ended any text of the reply.
ADAPTER_CONFIG = "adapter_config.json"

FinishReason = Literal["stop", "length"]


def cut_headers(replies: Iterable[Reply]) -> Headers:
    """The headers that say whether anything was cut, for a response that is made from these replies."""
    names = TRUNCATED_HEADER.encode(), FINISH_HEADER.encode()
    found: dict[bytes, bytes] = {}
    for reply in replies:
        for name, value in reply.headers:
            if name in names and found.get(name) != b"length":
                found[name] = value
    return list(found.items())
