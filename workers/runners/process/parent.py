"""Run a handler in a child. The worker's thread talks to it; a monitor thread logs it and sees it die."""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue

from workers import clock, host, wire
from workers.handling import deaths
from workers.handling.native.calls import disconnected
from workers.logs import Tags
from workers.messages import Request
from workers.outcome import Call, Channel, Fault, Outcome, Remedy
from workers.runners.process import child
from workers.runners.process.launch import Child, Launcher
from workers.runners.process.output import OutputLog

GRACE_S = 0.5  # For a child to go by itself, before SIGKILL.
ORPHAN_CHECK_S = 0.05  # How often to look at a child whose launcher has died.
MAX_DUMP_BYTES = 2**20


@dataclass(eq=False)
class ProcessRunner:
    setup: child.Setup
    launcher: Launcher
    tags: Tags
    on_death: Callable[[], None]
    on_connection: Callable[[socket.socket], None]
    grace_s: float = GRACE_S  # Once it has been let go.

    killable, shares_gil = True, False

    def __post_init__(self) -> None:
        self.pid = 0
        self.asked_to_leave = False
        self.death: Fault | None = None
        self.output = OutputLog(self.tags)
        self._resources = contextlib.ExitStack()
        self._monitor: threading.Thread | None = None
        self._lock = threading.Lock()  # Between `interrupt` and the end of the monitor.
        self._report: Callable[[str, str], None] | None = None
        self._dump = b""

    @property
    def pids(self) -> list[int]:
        return [self.pid]

    def start(self) -> Fault | None:
        our_socket, their_socket = socket.socketpair()
        self._link = wire.Link(our_socket)
        self._resources.callback(self._link.close)
        with their_socket, contextlib.ExitStack() as theirs:
            log, their_log = self._pipe(self._resources, theirs)
            dumps, their_dumps = self._pipe(self._resources, theirs)
            lifeline, _ = self._pipe(theirs, self._resources)
            calls, their_calls = socket.socketpair()
            self._resources.enter_context(calls)
            theirs.enter_context(their_calls)
            process = self.launcher.start([their_socket, their_calls, their_log, their_dumps, lifeline])
        self.pid = process.pid
        name = f"monitor-{self.tags.get('worker')}"
        watch = partial(self._watch, process, calls, log, dumps)
        self._monitor = threading.Thread(target=watch, name=name, daemon=True)
        self._monitor.start()
        if self._report is not None:  # We were interrupted before there was a child to signal.
            return self.wait_for_death()
        return self._ask(wire.SETUP, pickle.dumps(self.setup)).fault

    def load(self, threads: int) -> Outcome:
        return self._ask(wire.LOAD, threads)

    def run(self, requests: list[Request], channel: Channel, threads: int) -> Outcome:
        started = False
        try:
            self._link.send(wire.RUN, list(map(wire.pack_request, requests)), threads)
            while (message := self._link.receive())[0] != wire.OUTCOME:
                started = True
                self._relay(message, channel)
            return wire.unpack_outcome(message[1])
        except (EOFError, OSError) as error:
            # A socket that is closed with data unread breaks or resets, and does not just end.
            unseen = isinstance(error, ConnectionError) and not started
            death = self.wait_for_death()
            return Outcome(fault=replace(death, remedy=Remedy.REQUEUE) if unseen else death)

    def serve(self, calls: Iterable[Call], threads: int) -> Fault | None:
        running: dict[int, Call] = {}
        cancelled: SimpleQueue[int | None] = SimpleQueue()

        def feed() -> None:
            with contextlib.suppress(OSError):  # The child has died, which is reported below.
                for call in calls:
                    running[call.key] = call
                    self._link.send(wire.BATCH, call.key, list(map(wire.pack_request, call.requests)))
                    call.watch(partial(cancelled.put, call.key))
                    if call.departed():
                        cancelled.put(call.key)
                self._link.send(wire.END)

        def pass_on_cancellations() -> None:  # The event loop must not wait for room in the socket.
            with contextlib.suppress(OSError):
                while (key := cancelled.get()) is not None:
                    if call := running.get(key):
                        self._link.send(wire.DEPARTED, key, call.departed())

        try:
            self._link.send(wire.SERVE, threads)
            for job in feed, pass_on_cancellations:
                threading.Thread(target=job, name="feeder", daemon=True).start()
            while (message := self._link.receive())[0] != wire.OUTCOME:
                if message[0] == wire.FINISHED:
                    running.pop(message[1]).finish(wire.unpack_outcome(message[2]))
                else:
                    self._relay(message, running[message[1]])
            return wire.unpack_outcome(message[1]).fault
        except (EOFError, OSError):
            return self.wait_for_death()
        finally:
            cancelled.put(None)

    def interrupt(self, report: Callable[[str, str], None]) -> None:
        with self._lock:
            self._report = report
            if self.death is not None or not self.pid:
                self._send_report()
                return
            self._signal(child.DUMP_SIGNAL)
        backstop = threading.Timer(GRACE_S, self.kill)
        backstop.daemon = True
        backstop.start()

    def kill(self) -> None:
        with self._lock:
            if self.death is None and self.pid:
                self._signal(signal.SIGKILL)

    def wait_for_death(self) -> Fault:
        assert self._monitor is not None
        kill_at = clock.now() + self.grace_s
        while self._monitor.is_alive() and (left_s := kill_at - clock.now()) > 0:
            self._monitor.join(left_s)
        self.kill()
        self._monitor.join()
        assert self.death is not None
        return self.death

    def close(self) -> None:
        if self._monitor is not None:
            self._link.hang_up()
            self.wait_for_death()
        self._resources.close()

    def _ask(self, *message: object) -> Outcome:
        try:
            self._link.send(*message)
            return wire.unpack_outcome(self._link.receive()[1])
        except (EOFError, OSError):
            return Outcome(fault=self.wait_for_death())

    def _relay(self, message: wire.Packed, channel: Channel) -> None:
        if message[0] == wire.PIECES:
            channel.send({index: wire.unpack_result(piece) for index, piece in message[2].items()})
        else:
            self._link.send(wire.DEPARTED, channel.departed())

    @staticmethod
    def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[Connection, Connection]:
        ends = Pipe(duplex=False)
        return reader.enter_context(ends[0]), writer.enter_context(ends[1])

    def _watch(self, process: Child, calls: socket.socket, log: Connection, dumps: Connection) -> None:
        oom_kills = host.oom_kills()
        sinks: dict[Connection, Callable[[bytes], None]] = {log: self.output.feed, dumps: self._keep_dump}
        listening = [calls]
        while not process.has_ended():
            ready = wait([*process.reports, *sinks, *listening], None if process.reports else ORPHAN_CHECK_S)
            if calls in ready and not self._accept(calls):
                listening.clear()
            _read_ready(sinks)
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)  # Whatever the handler started.
        deadline = time.monotonic() + GRACE_S  # Something that left the group may write for ever.
        while _read_ready(sinks) and time.monotonic() < deadline:
            pass
        self.output.flush()
        oom_killed = None if oom_kills is None else host.oom_kills() != oom_kills
        dump = self._dump.decode(errors="replace")
        death = deaths.explain(process.exit_code, dump, self.setup.spec.model_dir, oom_killed=oom_killed)
        with self._lock:
            self.death = disconnected() if child.DISCONNECTED in self._dump else death
            self._send_report()
        self._link.hang_up()
        self.on_death()

    def _accept(self, calls: socket.socket) -> bool:
        """Take the socket over which the child, or a fork of it, will call other models. False at the end."""
        sent, descriptors, _, _ = socket.recv_fds(calls, 1, 1)
        if sent and not descriptors:  # We have run out of them.
            self._dump += child.DISCONNECTED
            self.kill()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            connection = socket.socket(fileno=descriptor)
            with contextlib.suppress(OSError):  # Its process has died already.
                connection.send(b"!")
            self.on_connection(connection)
        return bool(sent)

    def _keep_dump(self, data: bytes) -> None:
        self.asked_to_leave |= child.ASKED_TO_LEAVE in data
        self._dump = (self._dump + data.replace(child.ASKED_TO_LEAVE, b""))[:MAX_DUMP_BYTES]

    def _send_report(self) -> None:
        if self._report is not None:
            failure = self.death and self.death.failure
            self._report(*((failure.location, failure.traceback) if failure else ("", "")))
            self._report = lambda location, stack: None

    def _signal(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signum)


def _read_ready(sinks: dict[Connection, Callable[[bytes], None]]) -> bool:
    """Pass on what the pipes hold now, and drop those that have ended. False if there was nothing."""
    ready = [pipe for pipe in sinks if pipe.poll()]
    for pipe in ready:
        if data := os.read(pipe.fileno(), 2**16):
            sinks[pipe](data)
        else:
            del sinks[pipe]
    return bool(ready)
