"""Start and stop a server from a script or a test, through the `torchserve` command."""

import contextlib
import queue
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ts._libraries import require

MAX_UNREAD_LINES = 1000
_MANAGEMENT_URL = "http://localhost:8081/models"


def start(
    model_store: str | None = None,
    snapshot_file: str | None = None,
    no_config_snapshots: bool = False,
    plugin_folder: str | None = None,
    disable_token: bool = False,
    models: str | None = None,
    enable_model_api: bool = False,
) -> queue.Queue[str | None]:
    """Replace the running server, and return once the new one listens or has failed.

    Its output is printed. From then on each line also goes to the returned queue, which ends with None.
    """
    stop()
    values = {
        "--model-store": model_store,
        "--ts-config": snapshot_file,
        "--plugins-path": plugin_folder,
        "--models": models,
    }
    switches = {"--ncs": no_config_snapshots, "--dt": disable_token, "--enable-model-api": enable_model_api}
    arguments = [f"{flag}={value}" for flag, value in values.items() if value]
    arguments += [flag for flag, wanted in switches.items() if wanted]
    server = subprocess.Popen(
        [_command(), "--start", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    assert server.stdout
    for line in server.stdout:
        print(line, end="")
        if "Model server started" in line:
            break
    lines: queue.Queue[str | None] = queue.Queue()

    def follow(output: Iterable[str]) -> None:
        with server:
            for line in output:
                with contextlib.suppress(OSError, ValueError):  # A test runner may have closed its capture.
                    print(line, end="")
                if lines.qsize() < MAX_UNREAD_LINES:
                    lines.put(line)
        lines.put(None)

    threading.Thread(target=follow, args=[server.stdout], name="torchserve-output", daemon=False).start()
    return lines


def stop(wait: bool = True) -> None:
    """Stop the running server, if there is one. It is always waited for."""
    subprocess.run([_command(), "--stop"], check=False)


def register_model_with_params(params: Any) -> Any:
    return require("requests", "ts.launcher's registrations").post(_MANAGEMENT_URL, params=params)


def register_model(model_name: str, url: str) -> Any:
    """Register with one worker, and wait for it."""
    params = {"model_name": model_name, "url": url, "initial_workers": "1", "synchronous": "true"}
    return register_model_with_params(params)


def _command() -> str:
    return shutil.which("torchserve", path=Path(sys.executable).parent) or "torchserve"
