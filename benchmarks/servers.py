"""Start each server on the same models, with its defaults but for logging."""

import contextlib
import os
import secrets
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from benchmarks import load
from ts._optimize.optimizer import PREPARING

HERE = Path(__file__).resolve().parent
CACHE = HERE.parent / ".benchmarks"
PEERS = CACHE / "venv"
KEY = secrets.token_hex()

RELIGHT, IN_PROCESS = "relight", "relight, process worker"
FAST, LOGGING = "relight, fast", "relight, process worker and log files"
SEVERAL = "relight, a server process for each worker"
TORCHSERVE, ONE_THREAD = "TorchServe", "TorchServe, OMP_NUM_THREADS=1"
MOSEC, LITSERVE = "mosec", "LitServe"
BARE_LOOP, BARE_MODEL, LIBRARY = "a bare loop", "the bare model", "sentence-transformers"  # Not servers.

Archives = Mapping[str, Path | dict[str, Any]]  # By model name: an archive, or a table of config.toml.
Launch = tuple[list[object], dict[str, object]]  # A command and its variables.

_given_ports: set[int] = set()


def install_peers() -> None:
    """In a venv of their own, which sees this one's packages last, so that all run the very same torch."""
    requirements, stamp = HERE / "peers/requirements.txt", PEERS / "installed"
    if stamp.exists() and stamp.read_text() == requirements.read_text():
        return
    subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    subprocess.run([PEERS / "bin/pip", "install", "--quiet", "--requirement", requirements], check=True)
    (next(PEERS.glob("lib/*/site-packages")) / "torch.pth").write_text(site.getsitepackages()[0])
    stamp.write_text(requirements.read_text())


@dataclass
class Running:
    name: str
    port: int
    process: subprocess.Popen[bytes]
    started: float

    def path(self, model: str) -> str:
        return {MOSEC: "/inference", LITSERVE: "/predict"}.get(self.name, f"/predictions/{model}")

    def first_answer(self, model: str, traffic: load.Traffic) -> object:
        while True:
            try:
                return load.ask(self.port, self.path(model), traffic)
            except OSError:
                if self.process.poll() is not None or time.monotonic() - self.started > 120:
                    raise
                time.sleep(0.05)

    def flood(self, model: str, traffic: load.Traffic, connections: int, seconds: int) -> load.Load:
        result = load.flood(self.port, [self.path(model)], traffic, connections, seconds)
        self.first_answer(model, traffic)  # It comes after whatever the flood left in the queue.
        return result

    def optimizations(self, model: str) -> dict[str, Any]:
        """relight's record of its fast paths."""
        return load.get(self.port, f"/models/{model}", KEY)[0]["handler"]["optimizations"]

    def wait_for_converter(self, model: str, traffic: load.Traffic, index: int = 0) -> bool:
        """Returns whether one was at work. Only a request makes a worker look for its result."""
        waited = False
        while self.name in (RELIGHT, FAST) and PREPARING in self.optimizations(model)["notInUse"].values():
            time.sleep(1)
            load.ask(self.port, self.path(model), traffic, index)
            waited = True
        return waited

    def memory_mb(self) -> float:
        """PSS, which counts a shared page once over all the processes that share it."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 2**20

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]


@contextlib.contextmanager
def serving(
    name: str, archives: Archives, *, workers: int = 1, queue: int = 100, state: Path | None = None
) -> Iterator[Running]:
    """`state` is a folder in which relight keeps its converted models for the next run."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), free_port()
        (folder / "store").mkdir()
        files = {model: each for model, each in archives.items() if isinstance(each, Path)}
        for model, archive in files.items():
            shutil.copyfile(archive, folder / f"store/{model}.mar")
        if tables := [{"name": model, **each} for model, each in archives.items() if isinstance(each, dict)]:
            (folder / "config.toml").write_text(tomli_w.dumps({"models": tables}))
        command, variables = _LAUNCHERS[name](folder, port, list(files), workers, queue)
        variables |= {"TMPDIR": folder, "TEMP": folder, "XDG_STATE_HOME": folder}
        variables |= {"RELIGHT_STATE_DIR": state, "RELIGHT_SNAPSHOTS": "false"} if state else {}
        environment = os.environ | {key: str(value) for key, value in variables.items()}
        with (log := folder / "log").open("wb") as output:
            started = time.monotonic()
            process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output
            )
        running = Running(name, port, process, started)
        try:
            yield running
        except Exception:
            print(f"{name} wrote:\n{log.read_text(errors='replace')[-4000:]}", file=sys.stderr)
            raise
        finally:
            kill(running)


def _relight(folder: Path, port: int, models: list[str], workers: int, queue: int) -> Launch:
    command = [sys.executable, "-m", "uvicorn", "app.main:app", "--port", port]
    return command, {
        "RELIGHT_MODEL_STORE": folder / "store",
        "RELIGHT_LOAD_MODELS": ",".join(f"{model}={model}.mar" for model in models),
        "RELIGHT_DEFAULT_WORKERS_PER_MODEL": workers,
        "RELIGHT_JOB_QUEUE_SIZE": queue,
        "RELIGHT_MANAGEMENT_KEY": KEY,
    }


def _several(folder: Path, port: int, models: list[str], workers: int, queue: int) -> Launch:
    command = [Path(sys.executable).with_name("relight"), "serve", "--port", port, "--processes", workers]
    return command, _relight(folder, port, models, workers, queue)[1]


def _torchserve(folder: Path, port: int, models: list[str], workers: int, queue: int) -> Launch:
    properties = {
        "inference_address": f"http://127.0.0.1:{port}",
        "management_address": f"http://127.0.0.1:{free_port()}",
        "metrics_address": f"http://127.0.0.1:{free_port()}",
        "grpc_inference_port": free_port(),
        "grpc_management_port": free_port(),
        "default_workers_per_model": workers,
        "job_queue_size": queue,
    }
    (folder / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
    command = [PEERS / "bin/torchserve", "--start", "--foreground", "--ncs", "--disable-token-auth"]
    command += ["--model-store", "store", "--models", *(f"{model}={model}.mar" for model in models)]
    command += ["--ts-config", "config.properties", "--log-config", HERE / "peers/log4j2.xml"]
    return command, {"PYTHONPATH": ""}  # Our own `ts` must not take the place of TorchServe's.


def _our_torchserve(*args: Any) -> Launch:
    """The same command line, without the option that turns the log files off."""
    (_, *options, _, _), _ = _torchserve(*args)
    return [Path(sys.executable).with_name("torchserve"), *options], {}


def _mosec(folder: Path, port: int, models: list[str], workers: int, queue: int) -> Launch:
    command = [PEERS / "bin/python", HERE / "peers/mosec_app.py", "--address", "127.0.0.1", "--port", port]
    variables = {"MODEL": models[0], "WORKERS": workers, "PYTHONPATH": HERE / "handlers"}
    return [*command, "--log-level", "warning"], variables


def _litserve(folder: Path, port: int, models: list[str], workers: int, queue: int) -> Launch:
    variables = {"MODEL": models[0], "PORT": port, "PYTHONPATH": HERE / "handlers"}
    return [PEERS / "bin/python", HERE / "peers/litserve_app.py"], variables


def _with(launcher: Callable[..., Launch], **extra: object) -> Callable[..., Launch]:
    def launch(*args: object) -> Launch:
        command, variables = launcher(*args)
        return command, variables | extra

    return launch


_LAUNCHERS: dict[str, Callable[..., Launch]] = {
    RELIGHT: _relight,
    IN_PROCESS: _with(_relight, RELIGHT_ISOLATION="process"),
    FAST: _with(_relight, RELIGHT_OPTIMIZE="fast"),
    SEVERAL: _several,
    LOGGING: _our_torchserve,
    TORCHSERVE: _torchserve,
    ONE_THREAD: _with(_torchserve, OMP_NUM_THREADS=1),
    MOSEC: _mosec,
    LITSERVE: _litserve,
}


def free_port() -> int:
    """Never the same one twice: TorchServe is given five before it binds any."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as sock:
            if (port := sock.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                return port


def kill(running: Running) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in running.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    running.process.wait()
