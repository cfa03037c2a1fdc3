"""One request's texts, tokenized and not yet padded."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from relight import Request
from workers.hub import TOKENS_HEADER, TRUNCATED_HEADER
from workers.hub.task import add_to_header, refusal, too_long

F = TypeVar("F")


class Tokens(NamedTuple):
    texts: list[dict[str, Any]]  # The model's inputs for each text, such as its input_ids.
    lengths: list[int]
    constants: tuple[tuple[str, Any], ...] = ()  # The model's arguments that are the same for every text.
    truncated: bool = False  # Whether any text was cut.

    @staticmethod
    def of(features: Mapping[str, Any]) -> "Tokens":
        """From a tokenizer's output for a list of texts."""
        columns = {name: value for name, value in features.items() if isinstance(value, list)}
        texts = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        constants = tuple((name, value) for name, value in features.items() if name not in columns)
        return Tokens(texts, list(map(len, columns["input_ids"])), constants)

    @staticmethod
    def fitted(tokenize: Callable[[bool], Mapping[str, Any]], limit: int, *, truncate: bool) -> "Tokens":
        """`tokenize` is told whether to cut. Only the whole texts show whether that is needed."""
        tokens = Tokens.of(tokenize(False))
        if truncate and max(tokens.lengths) > limit:
            tokens = Tokens.of(tokenize(True))._replace(truncated=True)
        return tokens.within(limit)

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def report(self, request: Request) -> None:
        """Say in the reply's headers how much was read."""
        add_to_header(request, TOKENS_HEADER, self.total)
        if self.truncated:
            request.reply_headers[TRUNCATED_HEADER] = "true"

    def within(self, limit: int) -> "Tokens":
        """Refuse texts that the model cannot take."""
        if (longest := max(self.lengths)) > limit:
            raise too_long("A text", longest, limit)
        if not all(self.lengths):
            raise refusal("A text has no tokens for this model")
        return self


class Tokenized(NamedTuple, Generic[F]):
    """One request, as `prepare` returns it."""

    form: F
    tokens: Tokens
