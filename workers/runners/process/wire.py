"""What passes between the server and a child.

Messages hold only built-in types. That is quick, and works even when an archive has its own `workers`.
"""

import dataclasses
import marshal
import socket
import struct
from typing import Any

from workers.failures import Failure
from workers.messages import Field, Reply, Request, Sample
from workers.runners.base import Fault, Outcome, Remedy

# To the child: (LOAD, threads), (RUN, requests, threads), and the answer (DEPARTED, indices).
LOAD, RUN = "load", "run"
# To the server: (STARTED,), (OUTCOME, outcome), (PIECES, {index: reply}), (DEPARTED,).
STARTED, OUTCOME, PIECES, DEPARTED = "started", "outcome", "pieces", "departed"
# For an async handler: (OVERLAP, threads), then (CALL, key, request) for each call and (END,) to the child;
# (FINISHED, key, outcome) for each call and one last OUTCOME to the server.
OVERLAP, CALL, END, FINISHED = "overlap", "call", "end", "finished"

_LENGTH = struct.Struct("<Q")

Packed = tuple[Any, ...]


class Link:
    """Messages over a socket. A small one costs one system call each way, and so one wait for the GIL."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._reader = sock.makefile("rb", buffering=2**16)

    def send(self, *message: Any) -> None:
        data = marshal.dumps(message)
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


def pack_request(request: Request) -> Packed:
    return request.id, [tuple(field) for field in request.fields], request.headers, request.envelope


def unpack_request(packed: Packed) -> Request:
    return Request(packed[0], [Field(*field) for field in packed[1]], *packed[2:])


def pack_reply(reply: Reply) -> Packed:
    return reply.body, reply.content_type, reply.status, reply.headers, reply.more


def pack_outcome(outcome: Outcome) -> Packed:
    return (
        [
            pack_reply(result) if isinstance(result, Reply) else _pack_fault(result)
            for result in outcome.results
        ],
        outcome.fault and _pack_fault(outcome.fault),
        [tuple(sample) for sample in outcome.samples],
        outcome.handler_s,
        outcome.entry,
    )


def unpack_outcome(packed: Packed) -> Outcome:
    results, fault, samples, *rest = packed
    return Outcome(
        [Reply(*result) if isinstance(result, tuple) else _unpack_fault(result) for result in results],
        fault and _unpack_fault(fault),
        [Sample(*sample) for sample in samples],
        *rest,
    )


def _pack_fault(fault: Fault) -> dict[str, Any]:
    return dataclasses.asdict(fault) | {"remedy": fault.remedy.name}


def _unpack_fault(packed: dict[str, Any]) -> Fault:
    failure = packed["failure"] and Failure(**packed["failure"])
    return Fault(Remedy[packed["remedy"]], packed["message"], failure, packed["status"])
