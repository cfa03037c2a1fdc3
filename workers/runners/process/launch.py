"""The server's side of starting a child: its environment, and the launcher that starts it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import psutil

from ts._telemetry import OPT_OUTS
from workers import host
from workers.logs import log
from workers.spec import ModelSpec, StartMethod

# With -c there is no `__main__` for a spawned child to run again.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from workers.runners.process.launcher import main; main(int(sys.argv[2]), sys.argv[3])"
)


def choose_method(wanted: StartMethod, *, shares_torch: bool, wakes: bool = False) -> str:
    """A fork server saves each child seconds of importing torch. Without torch, spawning is nearly as quick.

    A client waits for a child that `wakes`, so that one is forked too, from a launcher without torch.
    """
    if wanted != "auto":
        return wanted
    if host.LINUX and (shares_torch or wakes):
        return "forkserver" if shares_torch else "fork"
    return "spawn"


def child_environment(base: dict[str, str], spec: ModelSpec, device: str) -> dict[str, str]:
    hidden = re.compile(spec.hidden_env) if spec.hidden_env else None
    environment = {name: value for name, value in base.items() if not (hidden and hidden.fullmatch(name))}
    environment = OPT_OUTS | environment  # Hiding HF_.* from a handler must not switch telemetry back on.
    environment["TS_DECODE_INPUT_REQUEST"] = str(spec.decode_input).lower()
    if spec.trust_pickle:  # For a handler that calls `torch.load` itself.
        environment["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    if not device.startswith("cuda"):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif "," in device:
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpus(base, device)
    return environment


def visible_gpus(environment: dict[str, str], device: str) -> str:
    """The value of CUDA_VISIBLE_DEVICES that narrows that environment's down to `device`."""
    gpus = device.removeprefix("cuda:").split(",")
    if visible := environment.get("CUDA_VISIBLE_DEVICES"):
        gpus = [visible.split(",")[int(gpu)] for gpu in gpus]
    return ",".join(gpus)


class Launcher:
    """Starts the launcher's process when it is first needed, and again if it dies. For any thread."""

    def __init__(self, method: str, environment: dict[str, str], path: list[str]) -> None:
        self._method, self._environment, self._path = method, environment, path
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def prepare(self) -> None:
        """Have it import torch now, ahead of a child that is likely to be needed."""
        with self._lock:
            self._connect()

    def start(self, ends: Sequence[Connection | socket.socket]) -> "Child":
        """Start a child with these as the arguments of its `main`."""
        report, theirs = Pipe(duplex=False)
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(report)
            with theirs, self._lock:
                socket.send_fds(self._connect(), [b"!"], [theirs.fileno(), *(end.fileno() for end in ends)])
            try:
                news = report.recv()
            except EOFError:
                raise ChildProcessError("the launcher died before it had started the child") from None
            if isinstance(news, OSError):
                raise news
            on_error.pop_all()
        return Child(news, report)

    def close(self) -> None:
        with self._lock:
            self._end()

    def _connect(self) -> socket.socket:
        if self._running is not None and (code := self._running[0].poll()) is not None:
            log.warning("The launcher (the fork server) ended with status %d, so another is started", code)
            self._end()
        if self._running is None:
            ours, theirs = socket.socketpair()
            arguments = json.dumps(self._path), str(theirs.fileno()), self._method
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    cwd="/",  # Ours may be a loading model's, or removed.
                    env=self._environment,
                    start_new_session=True,  # Ctrl+C is for the server alone.
                )
            self._running = process, ours
        return self._running[1]

    def _end(self) -> None:
        if self._running is not None:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


class Child:
    """A process that the launcher started. It does not need the launcher to live."""

    def __init__(self, pid: int, report: Connection) -> None:
        self.pid = pid
        self.exit_code: int | None = None  # It stays None if the launcher died first.
        self.reports = [report]  # Readable when there is news. Without any, ask `has_ended` now and then.

    def has_ended(self) -> bool:
        if self.reports and self.reports[0].poll():
            with self.reports.pop() as report, contextlib.suppress(EOFError):
                self.exit_code = report.recv()
        if self.reports or self.exit_code is not None:
            return self.exit_code is not None
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True
