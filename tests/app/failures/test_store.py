"""The store, with no server."""

import time

import pytest

from app.failures.kept import Kept
from app.failures.store import KeptRow, Limits, NotFound, Repeats, Store
from app.failures.stored import StoredFailure
from workers.messages import Field, InSequence, Request

LIMITS = Limits(3600, 2**20)


def repeat(name="a1b2c3", request="r1", body=None, at=None, **fields):
    at = at or time.time()
    given = {"model": "m", "version": "1.0", "kind": "handler", "type": "ValueError"} | fields
    failure = StoredFailure(id=name, time=at, first_time=at, request_ids=[request], **given)
    kept = body and Kept([Request(request, [Field("body", body)])]).to_bytes()
    return Repeats(failure, [(request, at)], [KeptRow(at, kept, "whole", "")] if body else [])


def test_repeats_are_grouped_and_each_request_id_finds_its_own_request(tmp_path):
    store = Store(tmp_path)
    store.add([repeat(request="r1", body=b"one"), repeat(request="r2", body=b"two")], LIMITS)
    (failure,) = store.search().failures
    assert (failure.count, failure.kept, failure.request_ids) == (2, 2, ["r2"])
    assert failure.first_time < failure.time
    assert store.get("r1") == store.get("a1b2") == failure
    assert [store.kept(name).requests[0].fields[0].data for name in ("r1", "a1b2c3")] == [b"one", b"two"]
    with pytest.raises(NotFound, match="No failure has"):
        store.get("a1")


def test_a_kept_request_comes_back_as_it_was():
    fields = [Field("data", bytes(range(256)), "image/png", "é.png"), Field("empty", b"")]
    request = Request(
        "r", fields, [(b"x-a", b"\xff")], "kservev2", "explain", "a/b", InSequence(b"\x80", True)
    )
    assert Kept.from_bytes(Kept.of([request, request]).to_bytes()) == Kept([request, request])
