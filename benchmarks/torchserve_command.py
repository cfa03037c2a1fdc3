"""What the `torchserve` command's defaults cost: a process for each worker, and the log files. Needs wrk."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.servers import CACHE, Running, free_port

VARIANTS = {
    "The defaults": {},
    "log_files=false": {"log_files": "false"},
    "isolation=auto": {"isolation": "auto"},
    "Both": {"isolation": "auto", "log_files": "false"},
}
MLPS = [f"mlp{number}" for number in range(4)]


@contextlib.contextmanager
def serving(settings: dict[str, str]) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as folder:
        mlp = inputs.archive("mlp", batchSize=32, maxBatchDelay=5)
        models = {"echo": inputs.archive("echo")} | dict.fromkeys(MLPS, mlp)
        port, management, metrics, grpc_inference, grpc_management = (free_port() for _ in range(5))
        properties = settings | {
            "inference_address": f"http://127.0.0.1:{port}",
            "management_address": f"http://127.0.0.1:{management}",
            "metrics_address": f"http://127.0.0.1:{metrics}",
            "grpc_inference_port": grpc_inference,
            "grpc_management_port": grpc_management,
            "load_models": ",".join(f"{name}={archive}" for name, archive in models.items()),
        }
        Path(folder, "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        command = [Path(sys.executable).with_name("torchserve"), "--start", "--foreground", "--ncs", "--dt"]
        env = os.environ | dict.fromkeys(["TMPDIR", "TEMP", "XDG_STATE_HOME"], folder)
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            [*command, "--model-store", "."], cwd=folder, env=env, stdout=quiet, stderr=quiet
        ) as process:
            try:
                yield Running("torchserve", port, process, time.monotonic())
            finally:
                process.terminate()


def measure(server: Running, seconds: int) -> dict[str, float]:
    for model in MLPS:
        server.first_answer(model, inputs.VECTOR)
    server.flood("echo", inputs.ECHO, 64, 1)
    return {
        "Echo, req/s": server.flood("echo", inputs.ECHO, 64, seconds).per_s,
        "MLP, req/s": server.flood(MLPS[0], inputs.VECTOR, 64, seconds).per_s,
        "Memory, MB": server.memory_mb(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torchserve_command", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3, help="of one measurement")
    options = parser.parse_args()
    CACHE.mkdir(exist_ok=True)
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in VARIANTS}
    for name in [*VARIANTS] * options.rounds:  # In turns, so that a slow minute falls on them all.
        with serving(VARIANTS[name]) as server:
            rounds[name].append(measure(server, options.seconds))
    for name, results in rounds.items():
        for figure in results[0]:
            values = [result[figure] for result in results]
            print(
                f"{name}: {figure}: {statistics.median(values):,.0f} ({min(values):,.0f}-{max(values):,.0f})"
            )


if __name__ == "__main__":
    main()
