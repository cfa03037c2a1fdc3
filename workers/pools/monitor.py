"""What the pools need of a process outside the interpreter, which still runs when a thread has frozen it."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from workers.scheduling.in_flight import BatchNotes
from workers.spec import ModelSpec


class ThreadInfo(NamedTuple):
    """A worker's thread, and the model that it runs."""

    ident: int
    native_id: int
    identity: str  # It changes with the model's code.
    label: str
    timeout_s: float  # How long the thread may keep the GIL before the server counts as frozen.


class GilSample(NamedTuple):
    """What was seen while the event loop stood still."""

    locked_out_s: float  # How long the event loop was kept from the GIL. A pause counts for nothing.
    waiting: frozenset[int]  # The native ids of the threads that waited for the GIL too.


class CrashMonitor:
    """This one sees nothing. A server that has a process to itself gets the one in `app.supervision`."""

    def notes_for(self, thread: int, spec: ModelSpec, digest: str) -> BatchNotes | None:
        """For a thread worker that is starting, before `note_thread`."""
        return None

    def note_thread(self, thread: ThreadInfo) -> None:
        """Any thread may call it. A later call for the same thread replaces an earlier one."""

    def beat(self, busy: Iterable[threading.Thread]) -> GilSample | None:
        """The event loop is alive. Return what was seen since the last beat, if anyone was looking."""
        return None

    def suspects(self, identity: str) -> bool:
        """Whether this model is thought to have ended an earlier server."""
        return False
