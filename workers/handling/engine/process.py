"""An engine's processes, as the worker's child sees them: their start, their address and their end."""

import asyncio
import atexit
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import psutil

from workers import host
from workers.handling import deaths
from workers.handling.loop import event_loop
from workers.logs import log
from workers.outcome import Fault
from workers.ports import free_port
from workers.spec import PLACEHOLDER, Command, ModelSpec

MAX_SOCKET_PATH = 103  # In bytes, on macOS. Linux allows four more.
_SOCKET = "engine.sock"  # llama.cpp tells a socket from a host by this suffix.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from workers.handling.engine.keeper import main; main(int(sys.argv[2]))"
)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Listener(NamedTuple):
    """The engine's socket on our port."""

    host: str
    pid: int
    descriptor: int
    identity: object

    def is_open(self) -> bool:
        return self.identity is not None and host.socket_identity(self.pid, self.descriptor) == self.identity


class EngineProcess:
    """Making one starts the engine, which then lasts as long as this process."""

    def __init__(self, spec: ModelSpec, command: Command) -> None:
        self.death: asyncio.Future[Fault] = event_loop().create_future()
        self._spec = spec
        self._oom_kills = host.oom_kills()
        self._folder = _private_folder()  # The keeper removes it.
        self._port = free_port() if command.uses("port") else 0
        self._listener: _Listener | None = None
        self._start(command)
        atexit.register(self._stop)
        event_loop().add_reader(self._link, self._note_exit)

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._keeper.pid).children(recursive=True)
        return []

    async def connect(self) -> Streams:
        """Raises OSError. Anyone can take a free port, so this checks that the engine has it."""
        if not self._port:
            return await asyncio.open_unix_connection(self._folder / _SOCKET)
        listener = self._listener = self._listener or self._find_listener()
        if listener and listener.is_open():
            reader, writer = await asyncio.open_connection(listener.host, self._port)
            if listener.is_open():
                return reader, writer
            writer.close()
        self._listener = None
        raise ConnectionRefusedError(f"none of its processes listens on port {self._port}")

    def _start(self, command: Command) -> None:
        spec, path = self._spec, self._folder / _SOCKET
        values = {"port": self._port, "socket": path, "key": command.key, "name": spec.name}

        def filled(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)

        log.info("Starting %s, and waiting for it on %s", command.program, self._port or path)
        # On Linux, the kernel ends our group when `alive` closes, even if the keeper was killed with us.
        lifeline, self._alive = Pipe(duplex=False)
        host.die_when_closed(lifeline.fileno())
        self._link, theirs = Pipe()
        search = [entry for entry in sys.path if Path(entry) != spec.model_dir]
        with lifeline, theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-c", _BOOT, json.dumps(search), str(theirs.fileno())],
                stdin=lifeline.fileno(),  # The engine inherits it.
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        environment = command.inherited | {name: filled(text) for name, text in command.variables.items()}
        arguments = list(map(filled, command.arguments))
        self._link.send((arguments, environment, command.cwd, os.getpgrp(), self._folder))

    def _find_listener(self) -> _Listener | None:
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                for each in process.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == self._port:
                        address = _LOOPBACK.get(each.laddr.ip, each.laddr.ip)
                        if address != each.laddr.ip:
                            log.warning("The engine listens on every interface; give it the host 127.0.0.1")
                        identity = host.socket_identity(process.pid, each.fd)
                        return _Listener(address, process.pid, each.fd, identity)
        return None

    def _note_exit(self) -> None:
        event_loop().remove_reader(self._link)
        try:
            who, code = "the engine", self._link.recv()
        except (EOFError, OSError):
            who, code = "the engine's keeper", self._keeper.wait()
        oom_killed = None if self._oom_kills is None else host.oom_kills() != self._oom_kills
        self.death.set_result(deaths.explain(code, "", self._spec.model_dir, oom_killed=oom_killed, who=who))

    def _stop(self) -> None:
        """Give it a chance to clean up. The server kills us all if that takes too long."""
        if not self.death.done():
            self._keeper.terminate()
            self._link.poll(None)


def _private_folder() -> Path:
    """Only our user can enter it."""
    prefix = "relight-engine-"
    fits = len(os.fsencode(f"{tempfile.gettempdir()}/{prefix}12345678/{_SOCKET}")) <= MAX_SOCKET_PATH
    return Path(tempfile.mkdtemp(prefix=prefix, dir=None if fits else "/tmp"))
