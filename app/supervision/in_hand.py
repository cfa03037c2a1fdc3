"""What the thread workers have in hand, in memory that the crash monitor can read once the server is dead.

It is a file with no name. A table of slots comes first, and then a sparse area for the data of each slot.
"""

import contextlib
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from workers import host

SLOTS = 2048  # A batch that finds none free is not noted.
MAX_DATA_BYTES = 2**26
_SLOT = struct.Struct("=QQH")  # The thread, or 0 in a free slot, and the sizes of the data and the text.
_SLOT_BYTES = 8192
_TEXT_BYTES = _SLOT_BYTES - _SLOT.size
_TABLE_BYTES = SLOTS * _SLOT_BYTES


class Entry(NamedTuple):
    thread: int
    text: bytes
    data: bytes


class InHand:
    """Any thread may use it. An entry with no data makes no system call, and so keeps the GIL."""

    def __init__(self) -> None:
        self.descriptor = host.memory_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, _TABLE_BYTES)
        self._table = mmap.mmap(self.descriptor, _TABLE_BYTES)
        self._free = list(reversed(range(SLOTS)))
        self._taken: dict[object, int] = {}

    def put(self, key: object, thread: int, text: bytes, data: bytes = b"") -> None:
        try:
            slot = self._taken[key] = self._free.pop()
        except IndexError:
            return
        size = 0
        if 0 < len(data) <= MAX_DATA_BYTES:
            with contextlib.suppress(OSError):
                size = os.pwrite(self.descriptor, data, _TABLE_BYTES + slot * MAX_DATA_BYTES)
        start, text = slot * _SLOT_BYTES, text[:_TEXT_BYTES]
        self._table[start : start + _SLOT.size + len(text)] = _SLOT.pack(thread, size, len(text)) + text

    def drop(self, key: object) -> None:
        if (slot := self._taken.pop(key, None)) is not None:
            _SLOT.pack_into(self._table, slot * _SLOT_BYTES, 0, 0, 0)
            self._free.append(slot)


def entries(descriptor: int) -> Iterator[Entry]:
    for slot in range(SLOTS):
        thread, size, text_size = _SLOT.unpack(os.pread(descriptor, _SLOT.size, slot * _SLOT_BYTES))
        if thread:
            text = os.pread(descriptor, text_size, slot * _SLOT_BYTES + _SLOT.size)
            yield Entry(thread, text, os.pread(descriptor, size, _TABLE_BYTES + slot * MAX_DATA_BYTES))
