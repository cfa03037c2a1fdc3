"""A server of its own for one trial, on a loopback port, with nothing kept."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from app.config.export import to_toml
from app.config.settings import SECRETS, ModelSettings, Settings

STOP_TIMEOUT_S = 15
MAX_LOG_CHARS = 2000

# These belong to the user's real server, which may be running.
_NOT_COPIED = {
    *SECRETS,
    *(f"{key}_file" for key in SECRETS),
    *(key for key in Settings.model_fields if key.endswith("_address")),
    *("authorization", "token_file", "load_workflows", "model_overrides", "traffic", "reload"),
}


class CannotServe(Exception):
    """Why a trial has no figures."""


class TrialServer:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int, log: Path, key: str) -> None:
        self.port = port
        self._process = process
        self._log = log
        self._headers = {"Authorization": f"Bearer {key}"}  # Without it, a failure has no message.

    def model(self) -> dict[str, Any]:
        """The model as the console sees it, or nothing while it is not listed."""
        if self._process.poll() is not None:
            raise CannotServe(
                f"The server stopped:\n{self._log.read_text(errors='replace')[-MAX_LOG_CHARS:]}"
            )
        try:
            state = self._get({})
            for cause in state["startup_errors"].values():
                raise CannotServe(cause)
            if len(state["models"]) > 1:
                raise CannotServe("The target holds several models; name one of them")
            for model in state["models"]:
                found: dict[str, Any] = self._get({"model": f"{model['name']}/{model['version']}"})["models"][
                    0
                ]
                return found
        except httpx.TransportError:
            pass
        return {}

    def wait_ready(self, workers: int) -> dict[str, Any]:
        """The server's own timeouts end a download or a load that hangs."""
        while True:
            model = self.model()
            if [each["state"] for each in model.get("workers", [])] == ["READY"] * workers:
                return model
            if model.get("failures") and model["status"] != "LOADING":
                raise CannotServe(f"It failed to load: {model['failures'][0]['summary']}")
            time.sleep(0.1)

    def memory_bytes(self) -> int:
        """Of all its processes. Where the system can tell, a page that they share counts once."""
        total, root = 0, psutil.Process(self._process.pid)
        for process in root, *root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss  # type: ignore[attr-defined, unused-ignore]
        return total

    def _get(self, query: dict[str, str]) -> Any:
        url = f"http://127.0.0.1:{self.port}/console/state"
        return httpx.get(url, params=query, headers=self._headers, trust_env=False, verify=False).json()


@contextlib.contextmanager
def serving(settings: Settings, model: ModelSettings) -> Iterator[TrialServer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="relight-bench-") as name:
        config, log = Path(name, "config.toml"), Path(name, "log")
        own = {key: getattr(Settings(), key) for key in _NOT_COPIED}
        own |= {"models": [model], "state_dir": Path(name), "shutdown_timeout": 1}
        config.write_text(to_toml(settings.model_copy(update=own)))
        command = [
            sys.executable,
            "-P",
            "-m",
            "app.cli.relight",
            "serve",
            f"--config={config}",
            f"--port={port}",
        ]
        environ = {
            key: value for key, value in os.environ.items() if not key.startswith(("RELIGHT_", "OTEL_"))
        }
        environ["RELIGHT_MANAGEMENT_KEY"] = key = secrets.token_hex(16)
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            yield TrialServer(process, port, log, key)
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
