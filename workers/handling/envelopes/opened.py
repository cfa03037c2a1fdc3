"""One request with its envelope opened."""

from collections.abc import Hashable, Sequence
from typing import Any

from ts.context import Context, RequestProcessor
from workers.errors import BadRequest
from workers.formats import codec
from workers.handling.entry import Call


class WrongResults(Exception):
    """What the handler returned cannot be matched to what it was given. If it raised, that is the cause."""

    def __init__(self, results: Any, expected: int) -> None:
        self.results = results
        self.expected = expected


class Parcel:
    """As it stands, a request that is one row and takes its result as it is. Envelopes extend it."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self.key: Hashable = "rows"  # Parcels with equal keys go to the handler in one call.
        self.parameters: dict[str, Any] | None = None

    def run(self, group: Sequence[Any], call: Call, context: Context) -> list[Any]:
        """Call the handler for `group`, which this parcel leads, and return each member's results."""
        rows = [row for parcel in group for row in parcel.rows]
        results = call(rows, context)
        if not isinstance(results, list):
            raise WrongResults(results, len(rows))
        if len(results) != len(rows):
            if len(group) == 1 and self.takes_any_count():
                return [results]
            raise WrongResults(results, len(rows))
        return split(results, [len(parcel.rows) for parcel in group])

    def takes_any_count(self) -> bool:
        """Whether a request that ran alone may have more or fewer results than rows."""
        return False

    def wrap(self, results: Any, response: RequestProcessor) -> Any:
        """The reply's value. It may set the response's headers."""
        return results[0]


class Answered(Parcel):
    """A request whose answer is known without the handler."""

    def __init__(self, answer: Any) -> None:
        super().__init__([])
        self.key = "answered"
        self._answer = answer

    def run(self, group: Sequence["Answered"], call: Call, context: Context) -> list[Any]:
        return [[parcel._answer] for parcel in group]


def split(values: Any, counts: Sequence[int]) -> list[Any]:
    parts, start = [], 0
    for count in counts:
        parts.append(values[start : start + count])
        start += count
    return parts


def payload(row: dict[str, Any]) -> Any:
    """The input named `data`, else the body. A falsy one, such as 0, is still a payload."""
    return row.get("data") or row.get("body", row.get("data"))


def json_object(value: Any) -> dict[str, Any]:
    """A payload as a JSON object, whatever content type it came with."""
    if isinstance(value, str | bytes | bytearray):
        try:
            value = codec.loads(value.encode() if isinstance(value, str) else bytes(value))
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"The body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadRequest("The body must be a JSON object")
    return value
