"""Start a child, by fork server or by spawn."""

import contextlib
import multiprocessing  # Its contexts are those of torch.multiprocessing, which only children import.
import multiprocessing.forkserver
import multiprocessing.spawn
import multiprocessing.util
import os
import re
import sys
import threading
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import workers
from workers import host
from workers.runners.process import child
from workers.spec import ModelSpec, StartMethod

_ROOT = os.fspath(Path(workers.__file__).parent.parent)
_PRELOAD = ["workers.runners.process.preload"]
_lock = threading.Lock()


def choose_method(wanted: StartMethod, *, shares_torch: bool) -> str:
    """A fork server saves each child seconds of importing torch. Without torch, spawning is as quick."""
    if wanted != "auto":
        return wanted
    return "forkserver" if host.LINUX and shares_torch else "spawn"


def child_environment(base: dict[str, str], spec: ModelSpec, device: str) -> dict[str, str]:
    hidden = re.compile(spec.hidden_env) if spec.hidden_env else None
    environment = {name: value for name, value in base.items() if not (hidden and hidden.fullmatch(name))}
    environment["TS_DECODE_INPUT_REQUEST"] = str(spec.decode_input).lower()
    if spec.trust_pickle:  # For a handler that calls `torch.load` itself.
        environment["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    if not device.startswith("cuda"):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif "," in device:
        gpus = device.removeprefix("cuda:").split(",")
        if visible := base.get("CUDA_VISIBLE_DEVICES"):
            gpus = [visible.split(",")[int(gpu)] for gpu in gpus]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment


def warm_up(method: str) -> None:
    """Have the fork server import torch now, ahead of a child that is likely to be needed."""
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(_PRELOAD)
        with _lock, _nothing_of_the_users():
            multiprocessing.forkserver.ensure_running()


def start(method: str, *args: Any) -> BaseProcess:
    context: Any = multiprocessing.get_context(method)
    context.set_forkserver_preload(_PRELOAD)
    process: BaseProcess = context.Process(target=child.main, args=args)
    with _lock, _nothing_of_the_users():
        process.start()
        # Or each later start, and exit, would poll it too, and race our monitor for its exit code.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
    return process


def dismiss_fork_server() -> None:
    """Remove its folder. Python would at exit, but uvicorn ends by SIGTERM, and we may by `os._exit`."""
    server: Any = multiprocessing.forkserver._forkserver
    util: Any = multiprocessing.util
    with server._lock:
        if server._forkserver_pid is None:
            return
        os.close(server._forkserver_alive_fd)  # It ends with its last child, and a later start makes another.
        server._forkserver_pid = server._forkserver_alive_fd = None
        for finalizer in list(util._finalizer_registry.values()):
            if finalizer._callback is util._remove_temp_dir:
                with contextlib.suppress(OSError):
                    finalizer()


def _inheritance(name: str) -> dict[str, Any]:
    """No `__main__`, and not our working directory, which may be a loading model's, or removed."""
    key = multiprocessing.current_process().authkey
    return {"name": name, "authkey": key, "sys_path": list(sys.path), "dir": "/"}


@contextlib.contextmanager
def _nothing_of_the_users() -> Iterator[None]:
    """A new interpreter would run our `__main__` again, and import from the working directory first."""
    spawn: Any = multiprocessing.spawn
    usual, spawn.get_preparation_data = spawn.get_preparation_data, _inheritance
    before = {name: os.environ.get(name) for name in ("PYTHONSAFEPATH", "PYTHONPATH")}
    os.environ["PYTHONSAFEPATH"] = "1"
    if Path(_ROOT).name != "site-packages":  # A checkout, which may be on no other path.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ROOT, before["PYTHONPATH"]]))
    try:
        yield
    finally:
        spawn.get_preparation_data = usual
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
