"""Requests, outcomes and errors cross to another process whole."""

import dataclasses
import socket

import pytest

from workers import wire
from workers.description import Description
from workers.errors import ClientLeft, QueueFull, ServingError
from workers.failures import Failure, LoadFailed
from workers.messages import Field, InSequence, Reply, Request, Sample
from workers.outcome import Fault, Outcome, Remedy

FAILURE = Failure(kind="handler", type="ValueError", message="bad", location="handler.py:3")


def crossed(packed):
    ours, theirs = map(wire.Link, socket.socketpair())
    ours.send("kind", packed)
    ours.close()
    try:
        return theirs.receive()[1]
    finally:
        theirs.close()


def test_every_field_of_a_request_crosses():
    values = {
        "id": "one",
        "fields": [Field("data", b"\x00", "image/png", "cat.png"), Field("size", b"2")],
        "headers": [(b"accept", b"*/*")],
        "envelope": "kserve",
        "operation": "explain",
        "path": "v1/chat",
        "sequence": InSequence(b"talk", start=True),
        "callers": ("outer",),
        "deadline": 12.5,
        "background": True,
        "low_priority": True,
    }
    assert list(values) == [field.name for field in dataclasses.fields(Request)]
    sent = [Request(**values), Request("two", [])]
    full, bare = [wire.unpack_request(crossed(wire.pack_request(r))) for r in sent]
    assert full.deadline == pytest.approx(12.5, abs=1)  # Each process has a clock of its own.
    assert [dataclasses.replace(full, deadline=12.5), bare] == sent
    assert full.fields[0].filename == "cat.png" and full.sequence.start


def test_every_field_of_an_outcome_crosses():
    fault = Fault(Remedy.SPLIT, "failed", FAILURE, 507, [(b"retry-after", b"1")], "SomeException", True)
    values = {
        "results": [Reply(b"a", "text/plain", 201, [(b"x", b"y")], True), Fault(Remedy.NONE, "no")],
        "fault": fault,
        "samples": [Sample("calls", "counter", "count", (("kind", "a"),), 1.0)],
        "handler_s": 0.5,
        "description": Description(entry="predict", parameters=("text",), example={"text": "a"}),
        "stages": [("decode", 0.25)],
    }
    assert list(values) == [field.name for field in dataclasses.fields(Outcome)]
    for outcome in Outcome(**values), Outcome():
        arrived = wire.unpack_outcome(crossed(wire.pack_outcome(outcome)))
        assert arrived == dataclasses.replace(outcome, samples=list(outcome.samples))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (QueueFull("full", headers=[(b"retry-after", b"1")]), QueueFull),
        (ClientLeft(), ClientLeft),
        (ServingError("not that", status=403), ServingError),
        (LoadFailed("m/1", FAILURE), ServingError),
    ],
)
def test_an_error_keeps_all_that_a_client_is_told(error, kind):
    arrived = wire.unpack_error(crossed(wire.pack_error(error)))
    assert type(arrived) is kind
    for name in "message", "status", "headers", "wire_type":
        assert getattr(arrived, name) == getattr(error, name)


def test_frames_are_taken_whole_however_they_arrive():
    payloads, received, taken = [b"one", b"", b"three"], bytearray(), []
    for byte in b"".join(map(wire.frame, payloads)):
        received.append(byte)
        taken += wire.take_payloads(received)
    assert (taken, received) == (payloads, b"")
