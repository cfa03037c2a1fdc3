"""Joins each two server processes by a pair of sockets. Those have no name, so nobody else can connect."""

import contextlib
import socket


class Introductions:
    def __init__(self) -> None:
        self._sockets: dict[int, socket.socket] = {}
        # They stay open here too, since macOS may close a socket that is only on its way to a process.
        self._pairs: dict[tuple[int, int], tuple[socket.socket, socket.socket]] = {}

    def arrive(self, index: int, sock: socket.socket) -> None:
        """Send this process one end of each new pair, with the index of the process that gets the other."""
        for other, other_sock in self._sockets.items():
            ours, theirs = self._pairs[index, other] = socket.socketpair()
            with contextlib.suppress(OSError):  # One of them has just died.
                socket.send_fds(sock, [bytes([other])], [ours.fileno()])
                socket.send_fds(other_sock, [bytes([index])], [theirs.fileno()])
        self._sockets[index] = sock

    def depart(self, index: int) -> None:
        self._sockets.pop(index, None)
        for pair in [pair for pair in self._pairs if index in pair]:
            for end in self._pairs.pop(pair):
                end.close()
