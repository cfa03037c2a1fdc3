"""A child's end of the channel to its clients."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from workers import wire
from workers.messages import Reply, Request
from workers.outcome import Fault, Outcome


class ChildChannel:
    """For the one batch of a plain call. It asks who has left, so that all ranks can hear the same."""

    key = 0

    def __init__(self, link: wire.Link) -> None:
        self._link = link

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        self._link.send(wire.PIECES, self.key, {i: wire.pack_result(piece) for i, piece in pieces.items()})

    def departed(self) -> list[int]:
        self._link.send(wire.DEPARTED)
        return list(self._link.receive()[1])


class ChildCall(ChildChannel):
    """One of several calls in flight. The server tells it who has left."""

    def __init__(self, link: wire.Link, key: int, requests: list[Request], running: dict[int, "ChildCall"]):
        super().__init__(link)
        self.key, self.requests = key, requests
        self.left: list[int] = []
        self.on_departure: Callable[[], object] = lambda: None
        self._running = running

    def departed(self) -> list[int]:
        return self.left

    def finish(self, outcome: Outcome) -> None:
        del self._running[self.key]
        self._link.send(wire.FINISHED, self.key, wire.pack_outcome(outcome))

    def watch(self, on_departure: Callable[[], object]) -> None:
        self.on_departure = on_departure


def receive_calls(link: wire.Link) -> Iterator[ChildCall]:
    running: dict[int, ChildCall] = {}
    with contextlib.suppress(EOFError, OSError):  # The server has closed the link.
        while (message := link.receive())[0] != wire.END:
            kind, key, content = message
            if kind == wire.BATCH:
                running[key] = ChildCall(link, key, list(map(wire.unpack_request, content)), running)
                yield running[key]
            elif call := running.get(key):
                call.left = content
                call.on_departure()
