"""What the tasks with one forward pass for each text share."""

import itertools
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ts.context import Context
from workers.hub.forms import Form
from workers.hub.task import Task, in_groups, report_progress
from workers.hub.text.encoders import Encoder
from workers.hub.text.tokens import Tokens

PROGRESS_TOKENS = 65_536  # A batch with more than this reports its progress as it goes.

F = TypeVar("F", bound=Form)


class Asked(NamedTuple, Generic[F]):
    """One request, read and tokenized."""

    form: F
    tokens: Tokens
    as_list: bool  # Whether it sent a list of texts, and so gets a list.


class _Tokenized(Protocol):
    @property
    def tokens(self) -> Tokens: ...


Input = TypeVar("Input", bound=_Tokenized)


class TextTask(Task[Input, np.ndarray]):
    """A request's output has a row for each of its texts."""

    encoder: Encoder

    def run(self, inputs: list[Input], context: Context) -> list[np.ndarray]:
        requests = [each.tokens for each in inputs]
        return in_groups(requests, lambda tokens: tokens.constants, lambda group: self._run(group, context))

    def about(self) -> dict[str, Any]:
        dtype = next(self.encoder.model.parameters()).dtype
        return {"max_input_tokens": self.encoder.max_tokens, "dtype": str(dtype).removeprefix("torch.")}

    def headers(self, prepared: Input) -> dict[str, str]:
        return prepared.tokens.headers()

    def _run(self, requests: list[Tokens], context: Context) -> list[np.ndarray]:
        """The texts of all requests go to the encoder together, which sorts them into passes by length."""
        texts = [text for tokens in requests for text in tokens.texts]
        outputs: list[np.ndarray] = []
        for part in _parts([length for tokens in requests for length in tokens.lengths]):
            if outputs:
                report_progress(context)
            outputs.append(self.encoder.forward(texts[part], **dict(requests[0].constants)).numpy())
        rows = outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
        bounds = itertools.accumulate((len(tokens.texts) for tokens in requests), initial=0)
        return [rows[start:end] for start, end in itertools.pairwise(bounds)]


def sent_a_list(values: dict[str, Any]) -> bool:
    return any(isinstance(values.get(name), list) for name in ("inputs", "input", "text"))


def _parts(lengths: list[int]) -> Iterator[slice]:
    start = tokens = 0
    for end, length in enumerate(lengths):
        if tokens >= PROGRESS_TOKENS:
            yield slice(start, end)
            start, tokens = end, 0
        tokens += length
    yield slice(start, None)
