"""One request's texts, tokenized and not yet padded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workers.hub.inputs import refusal


class Tokens(NamedTuple):
    texts: list[dict[str, Any]]  # The model's inputs for each text, such as its input_ids.
    lengths: list[int]
    constants: tuple[tuple[str, Any], ...] = ()  # The model's arguments that are the same for every text.

    @staticmethod
    def of(features: Mapping[str, Any]) -> "Tokens":
        """From a tokenizer's output for a list of texts."""
        columns = {name: value for name, value in features.items() if isinstance(value, list)}
        texts = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        constants = tuple((name, value) for name, value in features.items() if name not in columns)
        return Tokens(texts, list(map(len, columns["input_ids"])), constants)

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def within(self, limit: int) -> "Tokens":
        """Refuse texts that the model cannot take."""
        if (longest := max(self.lengths)) > limit:
            raise refusal(
                f"A text has {longest} tokens, and this model takes {limit}; "
                "shorten it, or set truncate to true"
            )
        if not all(self.lengths):
            raise refusal("A text has no tokens for this model")
        return self
