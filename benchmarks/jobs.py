"""How many small jobs a server accepts and finishes, and what a backlog costs an online client.

Run it as `python -m benchmarks.jobs`. It needs wrk. With RELIGHT_JOB_DATABASE set, it measures PostgreSQL.
"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks import inputs, load, servers

SECONDS, RUNS = 5, 3
AS_JOBS = replace(inputs.ECHO, headers=["Prefer: respond-async"])
AS_BULK = replace(inputs.ECHO, headers=["X-Priority: low"])
BULK_CLIENTS = 150
BATCH_MS = 20
SLEEPER = f"""
import time

def predict(batch):
    time.sleep({BATCH_MS / 1000})
    return batch
"""


def main() -> None:
    for clients in 1, 16, 64:
        runs = [_submit(clients) for _ in range(RUNS)]
        accepted, median_ms, finished = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{clients} clients: {accepted:,.0f} jobs accepted a second, in {median_ms:.1f} ms each. "
            f"From the first submission to the last result, that is {finished:,.0f} a second."
        )
    for backlog, traffic in ("jobs", AS_JOBS), ("low-priority requests", AS_BULK):
        online = _beside(traffic)
        print(
            f"Beside {BULK_CLIENTS} clients with {backlog}, where a batch takes {BATCH_MS} ms, an online "
            f"request takes {online.median_ms:.0f} ms, and {online.p99_ms:.0f} ms at the 99th percentile."
        )


def _submit(clients: int) -> tuple[float, float, float]:
    with servers.serving(servers.RELIGHT, {"echo": inputs.archive("echo")}) as server:
        server.first_answer("echo", inputs.ECHO)
        server.flood("echo", AS_JOBS, 1, 1)  # The store opens.
        _wait_for_the_backlog(server)
        started = time.monotonic()
        submitted = server.flood("echo", AS_JOBS, clients, SECONDS)
        _wait_for_the_backlog(server)
        return submitted.per_s, submitted.median_ms, submitted.per_s * SECONDS / (time.monotonic() - started)


def _beside(backlog: load.Traffic) -> load.Load:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        (handler := Path(folder, "sleeper.py")).write_text(SLEEPER)
        model = {"handler": str(handler), "batch_size": 8, "max_batch_delay_ms": 1}
        with servers.serving(servers.RELIGHT, {"sleeper": model}) as server:
            server.first_answer("sleeper", inputs.ECHO)
            flood = server.port, [server.path("sleeper")], backlog, BULK_CLIENTS, SECONDS + 2
            bulk = pool.submit(load.flood, *flood, refusals=True)
            time.sleep(1)
            online = server.flood("sleeper", inputs.ECHO, 1, SECONDS)
            bulk.result()
            return online


def _wait_for_the_backlog(server: servers.Running) -> None:
    def has(status: str) -> bool:
        return bool(load.get(server.port, f"/jobs?status={status}&limit=1", servers.KEY)["jobs"])

    while has("queued") or has("running"):
        time.sleep(0.1)
    assert not has("failed")


if __name__ == "__main__":
    main()
