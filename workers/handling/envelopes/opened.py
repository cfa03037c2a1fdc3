"""One request as the items that its handler is called with, and the way back from their results."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any


class WrongResults(Exception):
    """What the handler returned cannot be matched to what it was given. If it raised, that is the cause."""

    def __init__(self, results: Any, expected: int) -> None:
        self.results = results
        self.expected = expected


class Opened:
    """A request with no envelope is one item, whose result is its reply. Envelopes extend this."""

    key: Hashable = "items"  # Requests with equal keys go to the handler in one call.
    any_count = False  # Whether, if it runs alone, it may have more or fewer results than items.
    parameters: Any = None  # Those that its envelope holds.
    streamed = False  # A piece of its reply has been sent, so it cannot run again.

    def __init__(self, request_id: str, items: Any) -> None:
        self.request_id = request_id
        self.items = items
        self.reply_headers: dict[str, str] = {}

    async def run(self, group: Sequence[Any], call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        """Call the handler once for `group`, which this request leads, and return each member's results."""
        items = [item for opened in group for item in opened.items]
        results = await call(items)
        if isinstance(results, list) and len(results) == len(items):
            return split(results, [len(opened.items) for opened in group])
        if isinstance(results, list) and len(group) == 1 and self.any_count:
            return [results]
        raise WrongResults(results, len(items))

    def wrap(self, results: Any) -> Any:
        """Return the reply's value, or a Fault. This may set `reply_headers`."""
        return results[0]


def split(values: Any, counts: Sequence[int]) -> list[Any]:
    return [values[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
