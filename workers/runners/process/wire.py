"""What passes between the server and a child.

Messages hold only built-in types. That is quick, and works even when an archive has its own `workers`.
"""

import dataclasses
import marshal
import socket
import struct
import threading
from itertools import starmap
from typing import Any

from workers.failures import Failure
from workers.messages import Field, InSequence, Reply, Request, Sample
from workers.outcome import Fault, Outcome, Pace, Remedy

# To the child: (LOAD, threads) and (RUN, requests, threads), which it answers with (OUTCOME, outcome).
LOAD, RUN, STARTED, OUTCOME = "load", "run", "started", "outcome"
# From a running handler: (PIECES, key, {index: reply}), and (DEPARTED,), whose answer is (DEPARTED, indices).
PIECES, DEPARTED = "pieces", "departed"
# For calls that overlap: (SERVE, threads), then (CALL, key, requests), (CANCEL, key, indices) and at last
# (END,). The child sends (FINISHED, key, outcome) for each call, and then one OUTCOME.
SERVE, CALL, CANCEL, END, FINISHED = "serve", "call", "cancel", "end", "finished"

_LENGTH = struct.Struct("<Q")

Packed = tuple[Any, ...]


class Link:
    """Messages over a socket. A small one costs one system call each way, and so one wait for the GIL."""

    def __init__(self, sock: socket.socket) -> None:
        self._sending = threading.Lock()  # Any thread may send.
        self._socket = sock
        self._reader = sock.makefile("rb", buffering=2**16)

    def send(self, *message: Any) -> None:
        try:
            data = marshal.dumps(message)
        except ValueError:
            data = marshal.dumps(_built_in(message))
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Packed:
        header = self._reader.read(_LENGTH.size)
        if len(header) < _LENGTH.size:
            raise EOFError
        message: Packed = marshal.loads(self._reader.read(*_LENGTH.unpack(header)))  # EOFError if cut short.
        return message

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def _built_in(value: Any) -> Any:
    """marshal refuses subclasses, and a handler may give an enum wherever text or a number goes."""
    if isinstance(value, dict):
        return {_built_in(key): _built_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_built_in, value))
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, bool):
        return value
    kinds: tuple[type, ...] = (int, float, bytes)
    return next((kind(value) for kind in kinds if isinstance(value, kind)), str(value))


def pack_request(r: Request) -> Packed:
    fields, at = list(map(tuple, r.fields)), r.sequence and tuple(r.sequence)
    return r.id, fields, r.headers, r.envelope, r.operation, r.path, at, r.callers, r.deadline, r.background


def unpack_request(packed: Packed) -> Request:
    request = Request(*packed)
    request.fields = list(starmap(Field, request.fields))
    request.sequence = request.sequence and InSequence(*request.sequence)
    return request


def pack_requests(requests: list[Request]) -> list[Packed]:
    return list(map(pack_request, requests))


def unpack_requests(packed: list[Packed]) -> list[Request]:
    return list(map(unpack_request, packed))


def pack_result(result: Reply | Fault) -> Packed | dict[str, Any]:
    if isinstance(result, Reply):
        return result.body, result.content_type, result.status, result.headers, result.more
    return dataclasses.asdict(result) | {"remedy": result.remedy.name}


def unpack_result(packed: Packed | dict[str, Any]) -> Reply | Fault:
    return Reply(*packed) if isinstance(packed, tuple) else _unpack_fault(packed)


def pack_outcome(outcome: Outcome) -> Packed:
    return (
        list(map(pack_result, outcome.results)),
        outcome.fault and pack_result(outcome.fault),
        [tuple(sample) for sample in outcome.samples],
        outcome.handler_s,
        outcome.about,
        outcome.pace and tuple(outcome.pace),
        outcome.stages,
    )


def unpack_outcome(packed: Packed) -> Outcome:
    results, fault, samples, handler_s, about, pace, stages = packed
    return Outcome(
        list(map(unpack_result, results)),
        fault and _unpack_fault(fault),
        [Sample(*sample) for sample in samples],
        handler_s,
        about,
        pace and Pace(*pace),
        stages,
    )


def _unpack_fault(packed: dict[str, Any]) -> Fault:
    failure = packed["failure"] and Failure(**packed["failure"])
    packed.update(remedy=Remedy[packed["remedy"]], failure=failure)
    return Fault(**packed)
