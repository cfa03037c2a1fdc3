"""What runs in a child: make the process the model's own, then serve the server's calls."""

import contextlib
import faulthandler
import importlib
import multiprocessing.util
import os
import signal
import site
import socket
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from workers import host, logs
from workers.handling.async_handler import AsyncHandler
from workers.handling.modules import OwnFinder
from workers.runners.process import output, wire
from workers.runners.process.channels import ChildCalls, ChildChannel
from workers.scheduling import modes
from workers.spec import ModelSpec

DUMP_SIGNAL = signal.SIGUSR2  # Makes a child write its stack and die.


@dataclass(frozen=True)
class Setup:
    """A child sets all of this itself: what it inherits may date from another model's load."""

    spec: ModelSpec
    device: str
    environment: dict[str, str]
    path: list[str]
    own_modules: frozenset[str]
    uses_torch: bool


def main(setup: Setup, sock: socket.socket, log: Connection, dumps: Connection, lifeline: Connection) -> None:
    os.setsid()  # Out of reach of Ctrl+C, and one group with whatever the handler starts.
    _follow_the_server(lifeline)
    output.redirect(log.fileno())
    faulthandler.enable(dumps.fileno())
    faulthandler.register(DUMP_SIGNAL, dumps.fileno(), chain=True)
    os.environ.clear()
    os.environ.update(setup.environment)
    sys.path[:] = setup.path
    with contextlib.suppress(EOFError, ConnectionError):  # The server has closed the link.
        _serve(setup, wire.Link(sock))
    # Or the resource tracker warns of leaked semaphores, such as tqdm's, when the server exits.
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    os._exit(0)  # Without waiting for threads that the handler left running.


def _follow_the_server(lifeline: Connection) -> None:
    host.die_when_closed(lifeline.fileno())

    def watch() -> None:  # For a server that is already gone, or a kernel that sends no signal.
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _serve(setup: Setup, link: wire.Link) -> None:
    _add_search_paths(setup.spec, setup.spec.site_dirs)
    if setup.uses_torch:
        importlib.import_module("torch.multiprocessing")
    handler = modes.handler_class(setup.spec)(setup.spec, setup.device)
    channel = ChildChannel(link)
    link.send(wire.STARTED)
    while True:
        match link.receive():
            case (wire.LOAD, threads):
                _enter_model(setup)
                outcome = handler.load(threads)
            case (wire.RUN, packed, threads):
                requests = [wire.unpack_request(request) for request in packed]
                logs.current.tags["request"] = requests[0].id
                outcome = handler.run(requests, channel, threads)
            case (wire.OVERLAP, threads) if isinstance(handler, AsyncHandler):
                logs.current.tags = {}
                channel = ChildCalls(link)
                outcome = handler.overlap(channel, threads)
        channel.tell(wire.OUTCOME, wire.pack_outcome(outcome))


def _enter_model(setup: Setup) -> None:
    spec = setup.spec
    os.chdir(spec.model_dir)
    handler_file = Path(spec.handler.partition(":")[0])
    _add_search_paths(spec, (spec.model_dir, *([handler_file.parent] if handler_file.is_absolute() else [])))
    sys.meta_path.insert(0, OwnFinder(spec.model_dir, setup.own_modules))
    for name in list(sys.modules):
        # TorchServe has no `workers`, so an archive is free to. Ours is fully imported by now.
        if name.partition(".")[0] == "workers" and "workers" in setup.own_modules:
            del sys.modules[name]


def _add_search_paths(spec: ModelSpec, folders: tuple[Path, ...]) -> None:
    """As in TorchServe: after PYTHONPATH, and before the standard library and what is installed."""
    first = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    position = max((index + 1 for index, entry in enumerate(sys.path) if entry in first), default=0)
    sys.path[position:position] = map(os.fspath, folders)
    for folder in set(folders) & set(spec.site_dirs):
        site.addsitedir(os.fspath(folder))  # For its .pth files.
