"""Start a TorchServe-compatible server and build archives for it.

The environment variable SERVER_CMD names the executable (default: the torchserve beside this Python).
SERVER_PROCESSES gives it that many server processes.

    with Server({"job_queue_size": 2}) as server:
        server.deploy("echo", "def handle(data, context): return data and ['hi']")
        assert server.predict("echo").text == "hi"

To load models at startup, fill `server.store` before entering the block.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import httpx

HOST = "127.0.0.1"
TIMEOUT = float(os.environ.get("SERVER_TIMEOUT", "120"))
LISTENERS = ("inference", "management", "metrics", "grpc_inference", "grpc_management")
# Above Ray's workers, and below the ports that Linux and macOS give to any socket that asks for one.
PORT_BLOCKS = range(20_000, 32_500, 500)

_tls_context = functools.cache(httpx.create_ssl_context)  # Each new one reads every root certificate.


class OneShotTransport(httpx.BaseTransport):
    """Gives each request a connection of its own, since a server may close an idle one just as it is reused.

    Each also gets its own pool. In a shared one, a thread can close a connection that another has just taken.
    """

    def __init__(self, verify: bool = True):
        self._tls = _tls_context(verify, trust_env=False)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        limits = httpx.Limits(max_keepalive_connections=0)
        return httpx.HTTPTransport(self._tls, limits=limits).handle_request(request)


def server_command() -> list[str]:
    default = shlex.quote(str(Path(sys.executable).with_name("torchserve")))
    program, *rest = shlex.split(os.environ.get("SERVER_CMD") or default)
    found = shutil.which(program)
    if found is None:
        raise RuntimeError(f"{program!r} not found; set SERVER_CMD to the server under test")
    return [os.path.abspath(found), *rest]


def free_ports(count: int) -> list[int]:
    """Ports that nothing else takes before the server binds them, however long it needs to start."""
    _claim, ports = _own_block()
    return list(itertools.islice(filter(_is_free, ports), count))


@functools.cache
def _own_block() -> tuple[socket.socket, Iterator[int]]:
    """Each test process keeps one block, by holding its first port, and hands out the rest in turn."""
    claim = socket.socket()
    for first in PORT_BLOCKS:
        if _binds(claim, first):
            atexit.register(claim.close)
            return claim, itertools.cycle(range(first + 1, first + PORT_BLOCKS.step))
    raise RuntimeError(f"all {len(PORT_BLOCKS)} blocks of ports are taken; run fewer test processes at once")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        return _binds(probe, port)


def _binds(sock: socket.socket, port: int) -> bool:
    try:
        sock.bind((HOST, port))
    except OSError:
        return False
    return True


def wait_for(condition, what: str = "a condition", timeout: float = TIMEOUT):
    """Poll `condition` until it returns something truthy, and return that."""
    started = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - started) > timeout:
            raise TimeoutError(f"waited {timeout:g}s for {what}")
        # A long wait is for a load or a conversion, and asking often would take a core from that.
        time.sleep(min(max(waited / 40, 0.02), 0.5))
    return result


def assert_error(response: httpx.Response, status: int, kind: str | None = None) -> dict:
    """Check that `response` is the standard error document, and return the document."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"].startswith("application/json")
    error = response.json()
    assert error["code"] == status
    assert isinstance(error["type"], str) and isinstance(error["message"], str)
    assert kind in (None, error["type"])
    return error


def archive_entries(
    files: dict[str, str | bytes],
    *,
    name: str,
    handler: str | None = "handler.py",
    version: str = "1.0",
    config: dict | str | None = None,
    **manifest_fields,
) -> dict[str, bytes]:
    """Return {path: content} for a model archive, manifest included.

    Text files are dedented. `config` (YAML text or a dict) becomes model-config.yaml.
    Other keywords go into the manifest's "model" object, e.g. serializedFile="w.pt".
    """
    files = dict(files)
    model = {"modelName": name, "modelVersion": version, **manifest_fields}
    if handler is not None:
        model["handler"] = handler
    if config is not None:
        files["model-config.yaml"] = config if isinstance(config, str) else json.dumps(config)
        model["configFile"] = "model-config.yaml"
    files["MAR-INF/MANIFEST.json"] = json.dumps(
        {
            "createdOn": "01/01/2024 00:00:00",
            "runtime": "python",
            "model": model,
            "archiverVersion": "0.12.0",
        }
    )
    return {
        path: textwrap.dedent(content).encode() if isinstance(content, str) else content
        for path, content in files.items()
    }


def write_mar(path, files, handler="handler.py", *, name=None, **options) -> Path:
    """Write a .mar. The model name defaults to the file's stem; see `archive_entries`."""
    path = Path(path)
    entries = archive_entries(files, name=name or path.stem, handler=handler, **options)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in entries.items():
            archive.writestr(member, content)
    return path


class Server:
    """One server process with its own ports, working directory and temp directory.

    properties  config.properties keys, written verbatim; None drops a harness default
    args        further command-line arguments
    env         further environment variables
    token_auth  True leaves out --disable-token-auth
    model_api   False leaves out --enable-model-api
    snapshots   True leaves out --ncs

    `inference`, `management` and `metrics` are httpx clients; `ports` maps each name in
    LISTENERS to its port. After `stop()`, `start()` runs again on the same ports and files.
    """

    def __init__(
        self,
        properties: dict | None = None,
        *,
        args=(),
        env: dict[str, str] | None = None,
        token_auth: bool = False,
        model_api: bool = True,
        snapshots: bool = False,
    ):
        self.ports = dict(zip(LISTENERS, free_ports(len(LISTENERS)), strict=True))
        # Not pytest's tmp_path: Unix socket paths are limited to about 100 bytes.
        self.root = Path(tempfile.mkdtemp(prefix="srv")).resolve()
        self.home, self.store, self.tmp = (self.root / part for part in ("home", "store", "tmp"))
        for folder in (self.home, self.store, self.tmp):
            folder.mkdir()
        self.config_file = self.root / "config.properties"
        self.properties = {
            "inference_address": self.url("inference"),
            "management_address": self.url("management"),
            "metrics_address": self.url("metrics"),
            "grpc_inference_address": HOST,
            "grpc_management_address": HOST,
            "grpc_inference_port": self.ports["grpc_inference"],
            "grpc_management_port": self.ports["grpc_management"],
            "default_workers_per_model": 1,
            "disable_system_metrics": True,
            **({"processes": count} if (count := os.environ.get("SERVER_PROCESSES")) else {}),
            **(properties or {}),
        }
        self.args = [str(arg) for arg in args]
        self.args += [] if snapshots else ["--ncs"]
        self.args += [] if token_auth else ["--disable-token-auth"]
        self.args += ["--enable-model-api"] if model_api else []
        self.env = dict(env or {})
        self.inference, self.management, self.metrics = (
            httpx.Client(
                base_url=self.url(listener),
                timeout=TIMEOUT,
                trust_env=False,
                transport=OneShotTransport(),
            )
            for listener in LISTENERS[:3]
        )
        self.process: subprocess.Popen | None = None
        self._lines: list[bytes] = []

    def url(self, listener: str) -> str:
        return f"http://{HOST}:{self.ports[listener]}"

    @property
    def log(self) -> str:
        """Everything the server has written to stdout and stderr so far."""
        return b"".join(self._lines).decode(errors="replace")

    def __enter__(self) -> Server:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info) -> None:
        self.close()

    def start(self, ts_config: Path | bool = True) -> None:
        """Start and wait until the server answers.

        `ts_config` is True to write `properties` and use them, a path to use that file,
        or False to pass no --ts-config (the ports must then come from somewhere else).
        """
        if ts_config is True:
            ts_config = self.config_file
            ts_config.write_text(
                "".join(
                    f"{key}={str(value).lower() if isinstance(value, bool) else value}\n"
                    for key, value in self.properties.items()
                    if value is not None
                )
            )
        command = [*server_command(), "--start", "--foreground"]
        command += ["--ts-config", str(ts_config)] if ts_config else []
        command += ["--model-store", str(self.store), *self.args]
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("TS_", "RELIGHT_")) and key not in ("LOG_LOCATION", "METRICS_LOCATION")
        }
        folders = {"TMPDIR": self.tmp, "TEMP": self.tmp, "XDG_STATE_HOME": self.root / "state"}
        self.process = subprocess.Popen(
            command,
            cwd=self.home,
            env={**inherited, **folders, **self.env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_log, args=[self.process], daemon=True)
        self._reader.start()
        try:
            wait_for(self._answers, "the server to start")
        except TimeoutError as error:
            raise RuntimeError(f"{error}:\n{self.log}") from None

    def stop(self) -> None:
        """Send SIGTERM to the server's process group, and SIGKILL to whatever outlasts it."""
        process, self.process = self.process, None
        if process is None:
            return
        for signum, patience in ((signal.SIGTERM, 20), (signal.SIGKILL, 5)):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signum)
            # The launcher may exit before its children; the log pipe closes after the last one.
            self._reader.join(patience)
        process.wait()

    def close(self) -> None:
        self.stop()
        for client in (self.inference, self.management, self.metrics):
            client.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def _read_log(self, process: subprocess.Popen) -> None:
        with process.stdout as pipe:
            for line in pipe:
                self._lines.append(line)

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            self._reader.join(5)
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log}")
        try:
            self.inference.get("/ping")
            self.management.get("/models")
            if str(self.properties.get("enable_metrics_api")).lower() != "false":
                self.metrics.get("/metrics")
        except httpx.TransportError:
            return False
        return True

    def register(self, url: str, **params) -> httpx.Response:
        return self.management.post("/models", params={"url": url, **params})

    def deploy(self, name: str, source: str | dict, params: dict | None = None, **options) -> None:
        """Archive `source` (handler code, or {path: content}) and serve it with one worker.

        `params` are query parameters for the registration; `options` go to `write_mar`.
        """
        files = {"handler.py": source} if isinstance(source, str) else source
        file_name = f"{name}-{options['version']}.mar" if "version" in options else f"{name}.mar"
        write_mar(self.store / file_name, files, name=name, **options)
        params = {"initial_workers": 1, "synchronous": "true", **(params or {})}
        response = self.register(file_name, **params)
        assert response.status_code == 200, f"{response.text}\n{self.log[-4000:]}"

    def describe(self, model: str) -> dict:
        """The description of `model`, given as "name" or "name/version"."""
        response = self.management.get(f"/models/{model}")
        assert response.status_code == 200, response.text
        return response.json()[0]

    def wait_ready(self, model: str, workers: int = 1) -> dict:
        """Wait until `model` has exactly `workers` workers, all READY; return its description."""

        def ready():
            response = self.management.get(f"/models/{model}")
            found = response.json()[0] if response.status_code == 200 else None
            return found and [w["status"] for w in found["workers"]] == ["READY"] * workers and found

        return wait_for(ready, f"{workers} ready worker(s) of {model}")

    def predict(self, model: str, **request) -> httpx.Response:
        return self.inference.post(f"/predictions/{model}", **request)
