"""What runs in a child: make the process the model's own, then serve the server's calls."""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import multiprocessing.util
import os
import pickle
import signal
import site
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from workers import host, logs, wire
from workers.failures import Failure
from workers.handling.handler import Handler
from workers.handling.modules import import_from_archive
from workers.handling.native.calls import ServerConnection
from workers.messages import Reply, Request
from workers.outcome import Fault, Outcome, Remedy
from workers.runners.process import output
from workers.runners.process.collector import collecting_rarely
from workers.spec import ModelSpec

DUMP_SIGNAL = signal.SIGUSR2  # Makes a child write its stack and die.
# What a child writes among its dumps when it gets SIGTERM, and when its connection for calls breaks.
ASKED_TO_LEAVE, DISCONNECTED = b"\0", b"\1"


@dataclass(frozen=True)
class Setup:
    """A child sets all of this itself: what it inherits may date from another model's load."""

    spec: ModelSpec
    device: str
    environment: dict[str, str]
    path: list[str]
    own_modules: frozenset[str]
    uses_torch: bool


@dataclass(frozen=True, kw_only=True)
class DebuggedSpec(ModelSpec):
    """A child runs this model under a debugger, whose socket is the first that it sends to the server."""

    break_at: str = ""  # "file:line". Without it, the debugger stops at an exception or a hang.


def main(
    link: Connection, calls: Connection, log: Connection, dumps: Connection, lifeline: Connection
) -> None:
    os.setsid()  # Out of reach of Ctrl+C, and one group with whatever the handler starts.
    for end in link, calls, log, dumps, lifeline:
        os.set_inheritable(end.fileno(), False)
    _follow_the_server(lifeline)
    _leave_sigterm_to_the_server(dumps.fileno())
    output.redirect(log.fileno())
    faulthandler.enable(dumps.fileno())
    faulthandler.register(DUMP_SIGNAL, dumps.fileno(), chain=True)
    # A handler finds the process as a program of its own would.
    sys.argv[:] = ["relight-worker"]
    multiprocessing.set_start_method(None, force=True)
    connect = partial(_connect, _as_socket(calls))
    with contextlib.suppress(EOFError, ConnectionError):  # The server has closed the link.
        _serve(wire.Link(_as_socket(link)), connect, partial(_die_disconnected, dumps))
    # Without this the resource tracker warns of leaked semaphores, such as tqdm's, when the server exits.
    multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
    atexit.unregister(multiprocessing.util._exit_function)  # type: ignore[attr-defined]  # It waits for forks.
    atexit._run_exitfuncs()
    os._exit(0)  # Without waiting for threads that the handler left running.


def _as_socket(end: Connection) -> socket.socket:
    with end:
        return socket.socket(fileno=os.dup(end.fileno()))


def _connect(calls: socket.socket) -> socket.socket:
    """Send the server one end of a new pair. That is a single write, so the child's forks can do it too."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(calls, [b"!"], [theirs.fileno()])
        ours.recv(1)  # The server's receipt. macOS may close a socket that is only on its way to a process.
    return ours


def _die_disconnected(dumps: Connection) -> None:
    with contextlib.suppress(OSError):
        os.write(dumps.fileno(), DISCONNECTED)
    os.killpg(0, signal.SIGKILL)


def _leave_sigterm_to_the_server(dumps: int) -> None:
    """A service manager sends it to every process at once, and the server may still need this one."""
    usual = {signal.SIGTERM: signal.SIG_DFL}
    signal.signal(signal.SIGTERM, lambda *_: os.write(dumps, ASKED_TO_LEAVE))
    os.register_at_fork(after_in_child=lambda: usual and signal.signal(*usual.popitem()))


def _follow_the_server(lifeline: Connection) -> None:
    host.die_when_closed(lifeline.fileno())

    def watch() -> None:  # For a server that is already gone, or a kernel that sends no signal.
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _serve(link: wire.Link, connect: Callable[[], socket.socket], on_break: Callable[[], None]) -> None:
    setup: Setup = pickle.loads(link.receive()[1])
    os.environ.clear()
    os.environ.update(setup.environment)
    sys.path[:] = setup.path
    _add_search_paths(setup.spec, setup.spec.site_dirs)
    if setup.uses_torch:
        with collecting_rarely():
            importlib.import_module("torch.multiprocessing")
        gc.freeze()  # As in a fork server, so that no later collection looks through torch.
    connection = ServerConnection(connect, on_break)
    if isinstance(setup.spec, DebuggedSpec):
        from workers.runners.process.debugger import DebuggedHandler

        handler: Handler = DebuggedHandler(
            setup.spec, setup.device, connection, connect(), setup.spec.break_at
        )
    else:
        handler = Handler(setup.spec, setup.device, connection)
    channel = _Channel(link)
    link.send(wire.OUTCOME, wire.pack_outcome(Outcome()))
    while True:
        match link.receive():
            case (wire.LOAD, threads):
                with collecting_rarely():
                    outcome = _load(handler, setup, threads)
                    gc.collect()  # What the load left in cycles would count as the model's memory.
                host.trim_heap()
            case (wire.RUN, packed, threads):
                requests = list(map(wire.unpack_request, packed))
                logs.current.tags["request"] = requests[0].id
                outcome = handler.run(requests, channel, threads)
            case (wire.SERVE, threads):
                logs.current.tags = {}
                outcome = handler.serve(_receive_calls(link), threads)
        link.send(wire.OUTCOME, wire.pack_outcome(outcome))


def _load(handler: Handler, setup: Setup, threads: int) -> Outcome:
    try:
        _enter_model(setup)
    except OSError as error:  # Its folder has gone, or may not be entered.
        failure = Failure.from_exception("load", error, setup.spec.model_dir)
        return Outcome(fault=Fault(Remedy.REPLACE, failure.type, failure))
    return handler.load(threads)


def _enter_model(setup: Setup) -> None:
    spec = setup.spec
    os.chdir(spec.model_dir)
    handler_file = Path(spec.handler.partition(":")[0])
    folders = (spec.model_dir, *([handler_file.parent] if handler_file.is_absolute() else []))
    _add_search_paths(spec, folders)
    # The Python programs that the handler starts find the same modules.
    search = (os.environ.get("PYTHONPATH"), *folders, *spec.site_dirs)
    os.environ["PYTHONPATH"] = os.pathsep.join(os.fspath(entry) for entry in search if entry)
    import_from_archive(spec.model_dir, setup.own_modules)


def _add_search_paths(spec: ModelSpec, folders: tuple[Path, ...]) -> None:
    """As in TorchServe: after PYTHONPATH, and before the standard library and what is installed."""
    first = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    position = max((index + 1 for index, entry in enumerate(sys.path) if entry in first), default=0)
    sys.path[position:position] = map(os.fspath, folders)
    for folder in set(folders) & set(spec.site_dirs):
        site.addsitedir(os.fspath(folder))  # For its .pth files.


class _Channel:
    """The way to the clients of a plain call. It asks who has left, so that all ranks can hear the same."""

    key = 0

    def __init__(self, link: wire.Link) -> None:
        self._link = link

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        self._link.send(wire.PIECES, self.key, {i: wire.pack_result(piece) for i, piece in pieces.items()})

    def departed(self) -> list[int]:
        self._link.send(wire.DEPARTED)
        return list(self._link.receive()[1])


class _Call(_Channel):
    """One of several calls in flight. The server tells it who has left."""

    def __init__(self, link: wire.Link, key: int, requests: list[Request], running: dict[int, "_Call"]):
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


def _receive_calls(link: wire.Link) -> Iterator[_Call]:
    running: dict[int, _Call] = {}
    with contextlib.suppress(EOFError, OSError):  # The server has closed the link.
        while (message := link.receive())[0] != wire.END:
            kind, key, content = message
            if kind == wire.BATCH:
                running[key] = _Call(link, key, list(map(wire.unpack_request, content)), running)
                yield running[key]
            elif call := running.get(key):
                call.left = content
                call.on_departure()
