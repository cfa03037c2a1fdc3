"""Measuring one combination, and choosing among them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from app.cli.bench.client import HttpClient
from app.cli.bench.server import CannotServe, TrialServer, serving
from app.cli.bench.timing import Timing, time_clients
from app.config.settings import Settings
from workers.errors import ServingError
from workers.scheduling.warmup import sample_request

MAX_CLIENTS = 512
AS_GOOD = 0.95  # Of the highest throughput. Runs differ by about this much, so the cheaper one wins.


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
