"""The requests of one failure as bytes: a line of JSON, and then the data of each field as it came."""

import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, NonNegativeInt

from app.failures.credentials import clean_request
from workers.messages import Field, InSequence, Operation, Request

FORMAT = 1
MAX_BATCH_BYTES = 32 * 2**20


class _Request(BaseModel):
    """Bytes stand here as Latin-1 text."""

    id: str
    fields: list[tuple[str, NonNegativeInt, str, str]]  # A `Field`, with its size in place of its data.
    headers: list[tuple[str, str]]
    envelope: str | None
    operation: Operation
    path: str
    sequence: tuple[str, bool, bool] | None
    callers: tuple[str, ...]
    background: bool
    low_priority: bool


class _Head(BaseModel):
    format: Literal[1]
    requests: list[_Request]
    removed: list[str]


@dataclass(frozen=True)
class Kept:
    """The guilty request, or its whole batch in the order in which the handler got it."""

    requests: list[Request]
    removed: list[str] = field(default_factory=list)  # Such as "header authorization" or "field api_key".

    @classmethod
    def of(
        cls, requests: Sequence[Request], keys: Sequence[bytes] = (), spared: Sequence[str] = ()
    ) -> "Kept":
        """Takes out their credentials, and the server's `keys`. The headers named in `spared` are none."""
        cleaned = [clean_request(request, keys, spared) for request in requests]
        removed = dict.fromkeys(name for _, names in cleaned for name in names)
        return cls([request for request, _ in cleaned], list(removed))

    def to_bytes(self) -> bytes:
        head = {"format": FORMAT, "requests": list(map(_head_of, self.requests)), "removed": self.removed}
        bodies = [each.data for request in self.requests for each in request.fields]
        return b"".join([json.dumps(head).encode(), b"\n", *bodies])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Kept":
        """Raises ValueError. The bytes may come from anyone, since reading them runs nothing."""
        rest = io.BytesIO(data)
        line = rest.readline()
        try:
            document = json.loads(line)
        except RecursionError:
            raise ValueError("the kept requests are nested too deeply") from None
        if isinstance(document, dict) and (found := document.get("format")) != FORMAT:
            raise ValueError(f"the kept requests have format {found!r:.20}, and this release reads {FORMAT}")
        head = _Head.model_validate(document)
        if len(line) + sum(each[1] for request in head.requests for each in request.fields) != len(data):
            raise ValueError("the kept requests do not have the size that they state")
        return cls([_request_from(each, rest) for each in head.requests], head.removed)


def size_of(requests: Iterable[Request]) -> int:
    """About the memory that they take."""
    fields = sum(len(f.data) + len(f.name) + 100 for request in requests for f in request.fields)
    return fields + sum(len(name) + len(value) + 100 for each in requests for name, value in each.headers)


def _head_of(request: Request) -> dict[str, object]:
    sequence = request.sequence
    return {name: getattr(request, name) for name in _Request.model_fields} | {
        "fields": [(each.name, len(each.data), each.content_type, each.filename) for each in request.fields],
        "headers": [(name.decode("latin-1"), value.decode("latin-1")) for name, value in request.headers],
        "sequence": sequence and (sequence.id.decode("latin-1"), sequence.start, sequence.end),
    }


def _request_from(head: _Request, data: io.BytesIO) -> Request:
    sequence = head.sequence
    return Request(
        fields=[Field(name, data.read(size), *rest) for name, size, *rest in head.fields],
        headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in head.headers],
        sequence=sequence and InSequence(sequence[0].encode("latin-1"), *sequence[1:]),
        **head.model_dump(exclude={"fields", "headers", "sequence"}),
    )
