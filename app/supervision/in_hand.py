"""What the thread workers have in hand, in memory that the crash monitor can read once the server is dead.

It is a file with no name. A table of slots comes first, and then a sparse area for the data of each slot.
A slot holds a thread, the size of its data, and a text that ends at a zero byte.
"""

import contextlib
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from workers import host
from workers.job import Job
from workers.messages import Request

SLOTS = 2048  # A batch that finds none free is not noted.
MAX_DATA_BYTES = 2**26
_HEAD = struct.Struct("=QQ")  # The thread, or 0 in a free slot, and the size of the data.
_SLOT_BYTES = 8192
_TEXT_BYTES = _SLOT_BYTES - _HEAD.size - 1
_TABLE_BYTES = SLOTS * _SLOT_BYTES


class Entry(NamedTuple):
    thread: int
    text: bytes  # A line for each request of a batch. Without any, the data describes the thread's model.
    data: bytes


class InHand:
    """The server's side. A slot is named by the place of its text in `table`, so none is named 0."""

    def __init__(self) -> None:
        self.descriptor = host.memory_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, _TABLE_BYTES)
        self.table = mmap.mmap(self.descriptor, _TABLE_BYTES)
        self._free = list(reversed(range(_HEAD.size, _TABLE_BYTES, _SLOT_BYTES)))

    def take(self, thread: int) -> int:
        """Zero if none is free."""
        with contextlib.suppress(IndexError):
            self.attach(slot := self._free.pop(), thread, b"")
            return slot
        return 0

    def attach(self, slot: int, thread: int, data: bytes) -> None:
        size = 0
        if 0 < len(data) <= MAX_DATA_BYTES:
            with contextlib.suppress(OSError):
                size = os.pwrite(self.descriptor, data, _data_of(slot))
        _HEAD.pack_into(self.table, slot - _HEAD.size, thread, size)

    def give_back(self, slot: int) -> None:
        self.attach(slot, 0, b"")
        self.table[slot] = 0
        self._free.append(slot)


class WorkerNotes:
    """One thread worker's slots. It keeps those that it has used, since every batch comes this way.

    Without `pack` a batch makes no system call, and so keeps the GIL.
    """

    def __init__(
        self, in_hand: InHand, thread: int, about: bytes, pack: Callable[[list[Request]], bytes] | None
    ) -> None:
        self._in_hand, self._table, self._thread, self._pack = in_hand, in_hand.table, thread, pack
        self._own: list[int] = []
        self._free: list[int] = []
        if slot := self._take():
            in_hand.attach(slot, thread, about)

    def hold(self, jobs: list[Job]) -> int:
        if slot := self._free.pop() if self._free else self._take():
            text = b""
            for job in jobs:  # A client that gets no reply knows only the id that it sent.
                request = job.request
                text += b"%s %s\n" % (request.id.encode(), dict(request.headers).get(b"x-request-id", b""))
            text = text[:_TEXT_BYTES] + b"\0"
            self._table[slot : slot + len(text)] = text
            if self._pack:
                self._in_hand.attach(slot, self._thread, self._pack([job.request for job in jobs]))
        return slot

    def release(self, slot: int) -> None:
        if self._pack:
            self._in_hand.attach(slot, self._thread, b"")
        self._table[slot] = 0
        self._free.append(slot)

    def close(self) -> None:
        while self._own:
            self._in_hand.give_back(self._own.pop())

    def _take(self) -> int:
        if slot := self._in_hand.take(self._thread):
            self._own.append(slot)
        return slot


def entries(descriptor: int) -> Iterator[Entry]:
    for slot in range(_HEAD.size, _TABLE_BYTES, _SLOT_BYTES):
        thread, size = _HEAD.unpack(os.pread(descriptor, _HEAD.size, slot - _HEAD.size))
        text = os.pread(descriptor, _TEXT_BYTES, slot).partition(b"\0")[0] if thread else b""
        if text or size:
            yield Entry(thread, text, os.pread(descriptor, size, _data_of(slot)))


def _data_of(slot: int) -> int:
    return _TABLE_BYTES + slot // _SLOT_BYTES * MAX_DATA_BYTES
