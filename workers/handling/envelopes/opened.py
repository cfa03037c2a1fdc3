"""One request with its envelope opened."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from ts.context import Context, RequestProcessor
from workers.handling.entry import Entry


class WrongResults(Exception):
    """What the handler returned cannot be matched to what it was given. If it raised, that is the cause."""

    def __init__(self, results: Any, expected: int) -> None:
        self.results = results
        self.expected = expected


class OpenedRequest:
    """As it stands, a request that is one row and takes its result as it is. Envelopes extend it."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self.key: Hashable = "rows"  # Requests with equal keys go to the handler in one call.
        self.parameters: dict[str, Any] | None = None

    def run(self, group: Sequence[Any], entry: Entry, context: Context) -> list[Any]:
        """Call the handler for `group`, which this request leads, and return each member's results."""
        rows = [row for opened in group for row in opened.rows]
        results = entry.call(rows, context)
        if not isinstance(results, list):
            raise WrongResults(results, len(rows))
        if len(results) != len(rows):
            if len(group) == 1 and self.takes_any_count():
                return [results]
            raise WrongResults(results, len(rows))
        return split(results, [len(opened.rows) for opened in group])

    def takes_any_count(self) -> bool:
        """Whether a request that ran alone may have more or fewer results than rows."""
        return False

    def wrap(self, results: Any, response: RequestProcessor) -> Any:
        """The reply's value. It may set the response's headers."""
        return results[0]


class Answered(OpenedRequest):
    """A request whose answer is known without the handler."""

    def __init__(self, answer: Any) -> None:
        super().__init__([])
        self.key = "answered"
        self._answer = answer

    def run(self, group: Sequence["Answered"], entry: Entry, context: Context) -> list[Any]:
        return [[opened._answer] for opened in group]


def split(values: Any, counts: Sequence[int]) -> list[Any]:
    return [values[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
