"""Measure one combination on a server of its own, on a loopback port and with nothing kept."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import httptools
import httpx
import psutil

from app.cli.bench.timing import Timing, time_clients
from app.cli.targets import to_toml
from app.config.settings import SECRETS, ModelSettings, Settings
from workers.errors import ServingError
from workers.ports import free_port
from workers.scheduling.warmup import sample_request

MAX_CLIENTS = 512
AS_GOOD = 0.95  # Of the highest throughput. Runs differ by about this much, so the cheaper one wins.
MAX_QUOTED_BYTES = 500  # Of an error's body.
STOP_TIMEOUT_S = 15
MAX_LOG_CHARS = 2000

# These belong to the user's real server, which may be running.
_NOT_COPIED = {
    *SECRETS,
    *(f"{key}_file" for key in SECRETS),
    *(key for key in Settings.model_fields if key.endswith("_address")),
    *(
        "authorization",
        "token_file",
        "load_workflows",
        "model_overrides",
        "traffic",
        "reload",
        "webhook_urls",
    ),
}


class CannotServe(Exception):
    """Why a trial has no figures."""


@dataclass(frozen=True)
class TrialServer:
    process: "subprocess.Popen[bytes]"
    port: int
    log: Path
    key: str  # Without it, a failure has no message.

    def model(self) -> dict[str, Any]:
        """The model as the console sees it, or nothing while it is not listed."""
        if self.process.poll() is not None:
            last_words = self.log.read_text(errors="replace")[-MAX_LOG_CHARS:]
            raise CannotServe(f"The server stopped:\n{last_words}")
        with contextlib.suppress(httpx.TransportError):
            state = self._get({})
            for cause in state["startup_errors"].values():
                raise CannotServe(cause)
            if len(state["models"]) > 1:
                raise CannotServe("The target holds several models; name one of them")
            for model in state["models"]:
                return dict(self._get({"model": f"{model['name']}/{model['version']}"})["models"][0])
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
        total, root = 0, psutil.Process(self.process.pid)
        for process in root, *root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss  # type: ignore[attr-defined, unused-ignore]
        return total

    def _get(self, query: dict[str, str]) -> Any:
        url = f"http://127.0.0.1:{self.port}/console/state"
        headers = {"Authorization": f"Bearer {self.key}"}
        return httpx.get(url, params=query, headers=headers, trust_env=False, verify=False).json()


@contextlib.contextmanager
def serving(settings: Settings, model: ModelSettings) -> Iterator[TrialServer]:
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="relight-bench-") as name:
        config, log = Path(name, "config.toml"), Path(name, "log")
        own = {key: getattr(Settings(), key) for key in _NOT_COPIED}
        own |= {"models": [model], "state_dir": Path(name), "shutdown_timeout": 1}
        config.write_text(to_toml(settings.model_copy(update=own)))
        arguments = ["serve", f"--config={config}", f"--port={port}"]
        command = [sys.executable, "-P", "-m", "app.cli.relight", *arguments]
        environ = {key: text for key, text in os.environ.items() if not key.startswith(("RELIGHT_", "OTEL_"))}
        environ["RELIGHT_MANAGEMENT_KEY"] = key = secrets.token_hex(16)
        with log.open("wb") as out:
            process = subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
        try:
            yield TrialServer(process, port, log, key)
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


class HttpClient:
    """Sends the same request each time that it is called, on one connection. It costs little CPU."""

    def __init__(self, port: int, request: bytes) -> None:
        self._port, self._request = port, request
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._complete, self._start_of_body = False, b""

    async def __call__(self) -> None:
        self._complete, self._start_of_body = False, b""
        parser = httptools.HttpResponseParser(self)
        try:
            if self._streams is None:
                self._streams = await asyncio.open_connection("127.0.0.1", self._port)
            reader, writer = self._streams
            writer.write(self._request)
            while not self._complete:
                if not (data := await reader.read(2**16)):
                    raise ConnectionError("the server closed it before the reply's end")
                parser.feed_data(data)
        except (OSError, httptools.HttpParserError) as error:
            raise ServingError(f"A connection failed: {error}") from None
        if (status := parser.get_status_code()) >= 400:
            text = " ".join(self._start_of_body.decode(errors="replace").split())
            raise ServingError(f"It answered {status}: {text}")

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()

    # httptools calls these as it parses.

    def on_body(self, body: bytes) -> None:
        self._start_of_body = self._start_of_body or body[:MAX_QUOTED_BYTES]

    def on_message_complete(self) -> None:
        self._complete = True


@dataclass
class Trial:
    batch_size: int
    workers: int
    error: str = ""
    clients: int = 0
    requests: int = 0
    requests_per_s: float = 0.0
    p50_ms: float = 0.0
    p95_ms: float = 0.0
    p99_ms: float = 0.0
    mean_batch: float = 0.0
    memory_mb: float = 0.0
    time_ms: dict[str, float] = field(default_factory=dict)  # A request's mean time, by where it goes.
    within_limit: bool = False


@dataclass(frozen=True)
class Bench:
    settings: Settings
    sample: Path
    seconds: float
    max_p95_ms: float
    clients: int | None

    def run(self, batch_size: int, workers: int, progress: Callable[[str], None]) -> Trial:
        """Two clients for each place in a batch keep the workers busy. Over the limit, fewer are tried."""
        clients = self.clients or min(2 * batch_size * workers, MAX_CLIENTS)
        changes = {"batch_size": batch_size, "min_workers": workers, "max_workers": workers}
        changes |= {"lazy": False, "autoscale": False, "idle_timeout": 0}  # Whatever the settings say.
        queue = {"job_queue_size": max(clients, self.settings.job_queue_size)}
        try:
            progress("loading")
            with serving(self.settings, self.settings.models[0].model_copy(update=changes | queue)) as server:
                model = server.wait_ready(workers)
                while True:
                    progress(f"{clients} client{'s' * (clients > 1)}")
                    trial = self._measure(server, model, Trial(batch_size, workers, clients=clients))
                    if trial.within_limit or clients == 1 or self.clients:
                        return trial
                    clients //= 2
        except CannotServe as error:
            return Trial(batch_size, workers, error=str(error))

    def _measure(self, server: TrialServer, model: dict[str, Any], trial: Trial) -> Trial:
        body = sample_request(self.sample).fields[0]
        head = f"POST /predictions/{model['name']} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body.data)}\r\n"
        head += f"Content-Type: {body.content_type or 'application/octet-stream'}\r\n\r\n"

        def run_for(seconds: float) -> Timing:
            clients = [HttpClient(server.port, head.encode() + body.data) for _ in range(trial.clients)]
            try:
                return anyio.run(_time_over_http, clients, seconds, 2 * model["response_timeout"])
            except ServingError as error:
                failures = server.model().get("failures")
                cause = f"\nThe cause: {failures[0]['summary']}" if failures else ""
                raise CannotServe(error.message + cause) from None

        run_for(self.seconds / 4)  # The first batches pay for compiling, caches and checks.
        before = server.model()
        timing = run_for(self.seconds)
        if not (before and (after := server.model())):
            raise CannotServe("The server stopped answering")
        trial.requests = len(timing.latencies_s)
        trial.requests_per_s = timing.requests_per_s
        trial.p50_ms, trial.p95_ms, trial.p99_ms = map(timing.percentile_ms, (0.5, 0.95, 0.99))
        trial.within_limit = trial.p95_ms <= self.max_p95_ms
        trial.memory_mb = server.memory_bytes() / 1e6
        _divide_time(trial, before["totals"], after["totals"], sum(timing.latencies_s) / trial.requests)
        return trial


async def _time_over_http(clients: list[HttpClient], seconds: float, last_reply_s: float) -> Timing:
    try:
        with anyio.move_on_after(seconds + last_reply_s):
            return await time_clients(clients, seconds)
        raise ServingError(f"A reply had not ended after {last_reply_s:g} s")
    finally:
        for client in clients:
            client.close()


def best_of(trials: list[Trial]) -> Trial | None:
    fit = [trial for trial in trials if trial.within_limit]
    enough = AS_GOOD * max((trial.requests_per_s for trial in fit), default=0)
    as_good = (trial for trial in fit if trial.requests_per_s >= enough)
    return min(as_good, key=lambda trial: (trial.workers, trial.batch_size), default=None)


def _divide_time(trial: Trial, before: dict[str, Any], after: dict[str, Any], mean_s: float) -> None:
    """A request waits for the whole of its batch, or with continuous batching for several."""
    batches = max(after["batches"] - before["batches"], 1)
    batched = after["batched_requests"] - before["batched_requests"]
    trial.mean_batch = batched / batches
    seconds = {"queue": (after["queue_s"] - before["queue_s"]) / trial.requests}
    for stage, total in after["stages"].items():
        seconds[stage] = (total - before["stages"].get(stage, 0)) / batches * batched / trial.requests
    seconds["HTTP and the rest"] = max(mean_s - sum(seconds.values()), 0)
    trial.time_ms = {name: 1000 * value for name, value in seconds.items()}
