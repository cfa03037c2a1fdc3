"""A child's end of the channel to its clients."""

import threading
from queue import SimpleQueue
from typing import Any

from workers.messages import Reply, Request
from workers.runners.base import Outcome
from workers.runners.process import wire


class ChildChannel:
    def __init__(self, link: wire.Link) -> None:
        self._link = link
        self._lock = threading.RLock()  # A handler may stream from threads of its own.

    def tell(self, *message: Any) -> None:
        with self._lock:
            self._link.send(*message)

    def send(self, pieces: dict[int, Reply]) -> None:
        self.tell(wire.PIECES, {index: wire.pack_reply(piece) for index, piece in pieces.items()})

    def departed(self) -> list[int]:
        with self._lock:
            self.tell(wire.DEPARTED)
            return list(self._answer()[1])

    def _answer(self) -> wire.Packed:
        return self._link.receive()


class ChildCalls(ChildChannel):
    """One thread stays in `receive`, so the answers to `departed` come by way of it."""

    def __init__(self, link: wire.Link) -> None:
        super().__init__(link)
        self._answers: SimpleQueue[wire.Packed] = SimpleQueue()

    def receive(self) -> tuple[int, Request] | None:
        try:
            while (message := self._link.receive())[0] == wire.DEPARTED:
                self._answers.put(message)
        except (EOFError, OSError):
            return None
        return (message[1], wire.unpack_request(message[2])) if message[0] == wire.CALL else None

    def finish(self, key: int, outcome: Outcome) -> None:
        self.tell(wire.FINISHED, key, wire.pack_outcome(outcome))

    def _answer(self) -> wire.Packed:
        return self._answers.get()
