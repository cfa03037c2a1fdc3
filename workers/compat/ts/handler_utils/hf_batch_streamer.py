"""Streaming a batch out of Hugging Face's `generate`."""

from typing import Any, Self

from ts._libraries import require


class TextIteratorStreamerBatch:
    """Pass it to `generate(streamer=...)` in another thread; it yields each row's new text, step by step."""

    def __init__(
        self,
        tokenizer: Any,
        batch_size: int,
        skip_prompt: bool = False,
        timeout: float | None = None,
        **decode_kwargs: Any,
    ) -> None:
        streamer = require("transformers", "TextIteratorStreamerBatch").TextIteratorStreamer
        self.batch_size = batch_size
        self.streamers = [
            streamer(tokenizer, skip_prompt, timeout, **decode_kwargs) for _ in range(batch_size)
        ]

    def put(self, value: Any) -> None:
        if len(value) != self.batch_size:
            raise ValueError(f"The streamer was made for {self.batch_size} rows and was given {len(value)}")
        for streamer, tokens in zip(self.streamers, value, strict=True):
            streamer.put(tokens.reshape(-1))

    def end(self) -> None:
        for streamer in self.streamers:
            streamer.end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[str]:
        texts = [next(streamer, None) for streamer in self.streamers]
        if all(text is None for text in texts):
            raise StopIteration
        return [text or "" for text in texts]
