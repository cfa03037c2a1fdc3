"""The crash monitor: a process that reports a crash or a freeze, which the server itself cannot do.

The server names the model in each worker's thread, and beats on every tick with the threads that are busy.
`faulthandler`, which needs no GIL, sends every thread's stack down a second pipe on a crash or on request.
"""

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from app.supervision import evidence, in_hand, life
from app.supervision.error_log import ErrorLog
from app.supervision.evidence import End, Suspect
from workers import host
from workers.failures import clip, in_handler
from workers.pools.monitor import ThreadInfo

DUMP_SIGNAL = signal.SIGURG  # A process that has no handler for it ignores it.
END_SIGNAL = signal.SIGXCPU  # For a container's first process, which SIGKILL cannot reach from inside.

LOOK_EVERY_S = 0.1
NO_HANDLER_FREEZE_S = 120.0  # The limit when no handler holds the GIL, so that no timeout applies.
_LOOKS_PER_CHECK = 50  # So no freeze under 5 s ends the server: starting again would take as long.
_ASKS = 4  # In one look. A thread that waits for the GIL wakes every 5 ms to ask for it again.

_STACK = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)


class WatchedServer(NamedTuple):
    pid: int
    loop_native_id: int
    error_log: ErrorLog
    folders: Sequence[Path]
    life: Path | None = None
    in_hand: int | None = None  # A descriptor that the monitor inherits.


class ProcessMonitor:
    def __init__(self, connection: Connection, dumps: Connection) -> None:
        self._connection, self._dumps = connection, dumps
        self._server: WatchedServer = connection.recv()
        os.set_blocking(connection.fileno(), False)
        self._threads: dict[int, ThreadInfo] = {}
        self._busy: list[int] = []
        self._oom_kills = host.oom_kills()
        self._reset()

    def _reset(self) -> None:
        self._looks = 0  # Counting these leaves out any time for which we were paused too.
        self._blocked: dict[int, int] = {}
        self._waiting: set[int] = set()
        self._computing: set[int] = set()
        self._frozen: End | None = None

    @property
    def _silent_s(self) -> float:
        return self._looks * LOOK_EVERY_S

    def run(self) -> None:
        """Return when the server has ended. One that ends properly kills us first."""
        while True:
            ready = wait([self._connection, self._dumps], LOOK_EVERY_S)
            gone = not self._hear() or os.getppid() != self._server.pid
            if self._dumps.poll() and _FATAL.search(dump := self._read_dump()):
                return self._report(self._crash(dump), "crash", _type_of(_FATAL.findall(dump)[0]))
            if gone:
                return self._report(*self._kill())
            if not ready and (frozen := self._look()):
                self._report(frozen._replace(what=f"froze for {self._silent_s:.0f} s"), "freeze", "Frozen")
                return os.kill(self._server.pid, END_SIGNAL if self._server.pid == 1 else signal.SIGKILL)

    def _hear(self) -> bool:
        """Return whether the connection is still open."""
        try:
            while self._connection.poll():
                if isinstance(message := self._connection.recv(), list):
                    self._busy = message
                    self._reset()
                else:
                    self._threads[message.ident] = message
        except (EOFError, OSError):
            return False
        return True

    def _look(self) -> End | None:
        """The event loop is silent. Return the freeze, once it has gone on for too long."""
        if psutil.Process(self._server.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return None
        self._looks += 1
        if self._looks > 1:  # One beat may be a little late.
            self._send_gil_sample()
        return None if self._looks % _LOOKS_PER_CHECK else self._check_frozen()

    def _send_gil_sample(self) -> None:
        """Tell the server who waits for the GIL. It reads this when it runs again."""
        ids = [self._server.loop_native_id, *(thread.native_id for thread in self._threads.values())]
        now = {each: activity for each in ids if (activity := host.thread_activity(each))}
        before, self._blocked = self._blocked, {each: now[each].times_blocked for each in now}
        waiting = {each for each, count in self._blocked.items() if count - before.get(each, count) >= _ASKS}
        self._waiting |= waiting
        self._computing = {each for each in now if now[each].running}
        if self._locks_out_the_loop(waiting):
            with contextlib.suppress(OSError):  # The connection is full, so the server will hear enough.
                self._connection.send(waiting)

    def _locks_out_the_loop(self, waiting: set[int]) -> bool:
        loop = self._server.loop_native_id
        return loop in waiting or loop not in self._blocked  # The second is a system that does not say.

    def _check_frozen(self) -> End | None:
        waiting, self._waiting = self._waiting, set()
        locked_out = self._locks_out_the_loop(waiting)
        if not locked_out and self._silent_s < NO_HANDLER_FREEZE_S:
            return None
        os.kill(self._server.pid, DUMP_SIGNAL)
        dump = self._read_dump() if self._dumps.poll(1) else ""
        running = self._in_handlers(dump) if locked_out else []
        holding = [each for each in running if each[0].native_id not in waiting]
        holding = [each for each in holding if each[0].native_id in self._computing] or holding
        known, self._frozen = self._frozen, _end("froze", holding, dump)
        if self._silent_s >= max((thread.timeout_s for thread, _ in holding), default=NO_HANDLER_FREEZE_S):
            return self._frozen
        if not known:
            self._say(self._frozen, f"has stood still for {self._silent_s:.0f} s")
        return None

    def _read_dump(self) -> str:
        """`faulthandler` writes a few bytes at a time."""
        chunks = []
        while self._dumps.poll(LOOK_EVERY_S) and (chunk := os.read(self._dumps.fileno(), 65536)):
            chunks.append(chunk)
            if chunk.endswith(b")\n") and b"\nExtension modules" in b"".join(chunks):
                break  # A crash ends so. If the server is a container's first process, we go when it goes.
        return b"".join(chunks).decode(errors="replace")

    def _in_handlers(self, dump: str) -> list[tuple[ThreadInfo, str]]:
        stacks = {int(ident, 16): frames for _, ident, frames in _STACK.findall(dump) if in_handler(frames)}
        return [(thread, stacks[ident]) for ident, thread in self._threads.items() if ident in stacks]

    def _crash(self, dump: str) -> End:
        crashed = [
            (self._threads[int(ident, 16)], frames)
            for kind, ident, frames in _STACK.findall(dump)
            if kind == "Current thread" and int(ident, 16) in self._threads
        ]
        # A crash in one of torch's own threads names no worker, so all that were running are suspects.
        return _end(f"crashed ({_FATAL.findall(dump)[0]})", crashed or self._in_handlers(dump), dump)

    def _kill(self) -> tuple[End, str, str]:
        """The end, with its failure's kind and type."""
        if self._frozen:
            what = f"was killed, having stood still for {self._silent_s:.0f} s"
            return self._frozen._replace(what=what), "freeze", "Frozen"
        idents = {*self._busy, *(entry.thread for entry in self._entries() if entry.text)}
        busy = [(thread, "") for ident, thread in self._threads.items() if ident in idents]
        if host.oom_kills() != self._oom_kills:
            return _end("was killed for lack of memory", busy, ""), "crash", "OutOfMemory"
        end = _end("was killed, or left through os._exit,", busy, "")
        return end._replace(certain=False), "crash", "Killed"

    def _entries(self) -> list[in_hand.Entry]:
        return list(in_hand.entries(self._server.in_hand)) if self._server.in_hand else []

    def _report(self, end: End, kind: str, type: str) -> None:
        evidence.record(end, self._server.folders)
        if folder := self._server.life:
            entries = self._entries()
            suspects = [self._describe(suspect, entries, folder) for suspect in end.suspects]
            seen = {"kind": kind, "type": type, "what": end.what, "stacks": end.stacks, "suspects": suspects}
            life.leave(folder, life.END, json.dumps(seen).encode())
        self._say(end, end.what)

    def _describe(self, suspect: Suspect, entries: list[in_hand.Entry], folder: Path) -> dict[str, object]:
        """Also writes out its requests. An entry with no text describes a thread's model."""
        own = [(number, entry) for number, entry in enumerate(entries) if entry.thread in suspect.threads]
        batches = {f"requests-{number}": entry.data for number, entry in own if entry.text}
        kept = batches if all(batches.values()) else {}  # The guilty one could be the one that is missing.
        for name, data in kept.items():
            life.leave(folder, name, data)
        return {
            "label": suspect.label,
            "stack": suspect.stack,
            "about": next((entry.data.decode() for _, entry in own if not entry.text), ""),
            "ids": [line for _, entry in own for line in entry.text.decode("latin-1").split("\n")[:-1]],
            "requests": list(kept),
        }

    def _say(self, end: End, what: str) -> None:
        write = self._server.error_log.write
        for _, label, stack, _ in end.suspects:
            write(f"The server {what} while this model was running in a thread", model=label, stack=stack)
        if not end.suspects:
            write(f"The server {what} outside any model", stack=end.stacks)


def _type_of(fatal: str) -> str:
    """The signal's name, as a child's death has it."""
    names = {"Segmentation": "SIGSEGV", "Aborted": "SIGABRT", "Bus": "SIGBUS", "Illegal": "SIGILL"}
    return (names | {"Floating": "SIGFPE"}).get(re.split(r"[ -]", fatal)[0], "FatalError")


def _end(what: str, running: Iterable[tuple[ThreadInfo, str]], dump: str) -> End:
    suspects: dict[str, Suspect] = {}
    for thread, stack in running:
        others = suspects[thread.identity].threads if thread.identity in suspects else ()
        suspects[thread.identity] = Suspect(thread.identity, thread.label, stack, (*others, thread.ident))
    return End(what, list(suspects.values()), stacks="" if suspects else clip(dump))


if __name__ == "__main__":
    for signum in signal.SIGTERM, signal.SIGHUP:  # A service manager signals every process at once.
        signal.signal(signum, signal.SIG_IGN)
    with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
        ProcessMonitor(Connection(int(sys.argv[1])), Connection(int(sys.argv[2]))).run()
