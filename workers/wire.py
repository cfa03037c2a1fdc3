"""What passes over a socket between two of our processes, and how it is framed.

A message is a tuple that begins with its kind. Those to and from a handler's process hold only built-in
types, which `marshal` writes quickly. They name no class, so neither side imports anything to read one.
"""

import contextlib
import marshal
import math
import socket
import struct
import threading
from collections.abc import Iterator
from itertools import starmap
from typing import Any

from workers import clock, errors
from workers.description import Description
from workers.errors import ServingError
from workers.failures import Failure
from workers.messages import Field, InSequence, Reply, Request, Sample
from workers.outcome import Fault, Outcome, Remedy

# To a child: (SETUP, pickled setup), (LOAD, threads) and (RUN, requests, threads).
# It answers each with (OUTCOME, outcome).
SETUP, LOAD, RUN, OUTCOME = "setup", "load", "run", "outcome"
# From a running handler: (PIECES, key, {index: result}), and (DEPARTED,), which gets (DEPARTED, indices).
PIECES, DEPARTED = "pieces", "departed"
# For batches that overlap: (SERVE, threads), then (BATCH, key, requests) and (DEPARTED, key, indices), and at
# last (END,). The child sends (FINISHED, key, outcome) for each batch, and then one OUTCOME.
SERVE, BATCH, END, FINISHED = "serve", "batch", "end", "finished"

# For a request that the other side runs, whether a server process forwards it or a handler calls a model:
# (JOB, number, model, request, ...), then (READ, number) after each piece of a stream, or (CANCEL, number).
# The other side sends (REPLY, number, reply, ...) for each piece, or (ERROR, number, error, ...).
JOB, READ, CANCEL, REPLY, ERROR = "job", "read", "cancel", "reply", "error"

Packed = tuple[Any, ...]

_LENGTH = struct.Struct("<Q")


def frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def encode(message: Packed) -> bytes:
    """The frame for a message to or from a handler's process."""
    try:
        payload = marshal.dumps(message)
    except ValueError:  # It refuses subclasses, and a handler may give an enum for text or a number.
        payload = marshal.dumps(_built_in(message))
    return frame(payload)


def take_payloads(received: bytearray) -> Iterator[bytearray]:
    """Remove each whole frame from the start of `received`, and yield what it holds."""
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            return
        payload = received[_LENGTH.size : end]
        del received[:end]
        yield payload


class Link:
    """Messages over a blocking socket. Any thread may send, and one receives.

    A small message costs one system call each way, and so one wait for the GIL.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._sending = threading.Lock()
        self._socket = sock
        self._reader = sock.makefile("rb", buffering=2**16)

    def send(self, *message: Any) -> None:
        data = encode(message)
        with self._sending:
            self._socket.sendall(data)

    def receive(self) -> Packed:
        """Raises EOFError once either side has hung up."""
        header = self._reader.read(_LENGTH.size)
        if len(header) < _LENGTH.size:
            raise EOFError
        message: Packed = marshal.loads(self._reader.read(*_LENGTH.unpack(header)))
        return message

    def hang_up(self) -> None:
        """Unlike closing, this wakes the thread that is receiving."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def _built_in(value: Any) -> Any:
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


# Requests, replies and outcomes cross for every batch, so their fields go by position. The rest go by name.


def pack_request(r: Request) -> Packed:
    fields, at = list(map(tuple, r.fields)), r.sequence and tuple(r.sequence)
    deadline = r.deadline if r.deadline == math.inf else clock.to_monotonic(r.deadline)
    standing = r.background, r.low_priority
    return r.id, fields, r.headers, r.envelope, r.operation, r.path, at, r.callers, deadline, *standing


def unpack_request(packed: Packed) -> Request:
    request = Request(*packed)
    request.fields = list(starmap(Field, request.fields))
    request.sequence = request.sequence and InSequence(*request.sequence)
    if request.deadline != math.inf:
        request.deadline = clock.from_monotonic(request.deadline)
    return request


def pack_result(result: Reply | Fault) -> Any:
    if isinstance(result, Reply):
        return result.body, result.content_type, result.status, result.headers, result.more
    return vars(result) | {"remedy": result.remedy.name, "failure": result.failure and vars(result.failure)}


def unpack_result(packed: Any) -> Any:
    if isinstance(packed, tuple):
        return Reply(*packed)
    failure = packed["failure"] and Failure(**packed["failure"])
    return Fault(**packed | {"remedy": Remedy[packed["remedy"]], "failure": failure})


def pack_outcome(outcome: Outcome) -> Packed:
    return (
        list(map(pack_result, outcome.results)),
        outcome.fault and pack_result(outcome.fault),
        list(map(tuple, outcome.samples)),
        outcome.handler_s,
        outcome.description and vars(outcome.description),
        outcome.stages,
    )


def unpack_outcome(packed: Packed) -> Outcome:
    results, fault, samples, handler_s, description, stages = packed
    return Outcome(
        list(map(unpack_result, results)),
        fault and unpack_result(fault),
        list(starmap(Sample, samples)),
        handler_s,
        description and Description(**description),
        stages,
    )


def pack_error(error: ServingError) -> Packed:
    """It arrives as the nearest of its classes in `workers.errors`, with all that a client is told."""
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    return kind.__name__, error.message, error.status, error.headers, error.wire_type


def unpack_error(packed: Packed) -> ServingError:
    name, message, status, headers, wire_type = packed
    error: ServingError = ServingError.__new__(getattr(errors, name))  # Some take other arguments.
    ServingError.__init__(error, message, status=status, headers=headers)
    error.wire_type = wire_type
    return error
