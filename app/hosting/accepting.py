"""Shares one port's connections evenly between the server's processes.

Left to the kernel, whichever process wakes first takes a whole burst, and `SO_REUSEPORT` does not balance on
macOS. So each process writes down how many connections it has, and one that has more than another hangs back.
"""

import asyncio
import logging
import mmap
import socket
import ssl
from collections.abc import Callable, Iterable, Sized

from app.supervision.plan import ProcessSlot

log = logging.getLogger("relight")

HANG_BACK_S = 0.002  # The most that fairness adds to a new connection's wait.
_RETRY_S = 1.0  # After running out of descriptors.
_MAX_AT_ONCE = 128


class Acceptor:
    """`others` are the processes that are alive and `connections` are our own. Both change as we go."""

    def __init__(
        self,
        sock: socket.socket,
        slot: ProcessSlot,
        others: Iterable[int],
        connections: Sized,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._sock, self._index, self._others = sock, slot.index, others
        self._connections, self._new_protocol, self._tls = connections, new_protocol, tls
        self._tally = memoryview(mmap.mmap(slot.tally_fd, 0)).cast("i")
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._impatience = 0  # It grows while the others take nothing, as when one is frozen.
        sock.setblocking(False)
        self._listen()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._sock)

    def _listen(self) -> None:
        self._count()
        self._loop.add_reader(self._sock, self._on_waiting)

    def _count(self) -> int:
        self._tally[self._index] = count = len(self._connections) + len(self._opening)
        return count

    def _their_counts(self) -> list[int]:
        return [self._tally[other] for other in self._others]

    def _is_our_turn(self) -> bool:
        ours = self._count()
        fewest = min(self._their_counts(), default=ours)
        return ours <= fewest + fewest // 8

    def _on_waiting(self) -> None:
        for _ in range(_MAX_AT_ONCE):
            if not self._is_our_turn():
                return self._pause(HANG_BACK_S, self._after_hanging_back, self._their_counts())
            if not self._accept():
                break
        return None

    def _after_hanging_back(self, counts_before: list[int]) -> None:
        self._listen()
        if self._their_counts() != counts_before:
            self._impatience = 0
            return
        wanted = min(2**self._impatience, _MAX_AT_ONCE)
        self._impatience = self._impatience + 1 if all(self._accept() for _ in range(wanted)) else 0

    def _pause(self, seconds: float, then: Callable[..., None], *args: object) -> None:
        self._loop.remove_reader(self._sock)
        self._timer = self._loop.call_later(seconds, then, *args)

    def _accept(self) -> bool:
        try:
            connection, _ = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError as error:
            log.warning("Cannot accept a connection: %s", error)
            self._pause(_RETRY_S, self._listen)
            return False
        self._opening.add(task := self._loop.create_task(self._open(connection)))
        task.add_done_callback(self._opening.discard)
        self._count()
        return True

    async def _open(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._new_protocol, connection, ssl=self._tls)
        except OSError:  # The client has gone, or failed its handshake.
            connection.close()
