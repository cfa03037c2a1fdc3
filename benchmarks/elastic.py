"""Measure lazy, sleeping and shared models. It needs Linux, and wrk for `idle`."""

import argparse
import contextlib
import http.client
import io
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import load
from benchmarks.servers import HERE, RELIGHT, Running, free_port, kill

WIDTH = 2500  # A layer of 25 MB.
MODEL = """
import torch

class Wide(torch.nn.Sequential):
    def __init__(self):
        super().__init__(*(torch.nn.Linear({width}, {width}) for _ in range({layers})))
"""
ROW = json.dumps([1.0] * WIDTH).encode()


class Served(Running):
    def call(self, method: str, path: str, body: bytes | None = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=150)) as link:
            link.request(
                method, path, body, {"Content-Type": "application/json", "Authorization": "Bearer key"}
            )
            response = link.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise ConnectionError(f"{path} answered {response.status}: {text}")
        return text if path == "/metrics" else json.loads(text)

    def predict_s(self, model: str) -> float:
        started = time.monotonic()
        self.call("POST", f"/predictions/{model}", ROW)
        return time.monotonic() - started

    def describe(self, model: str) -> Any:
        return self.call("GET", f"/models/{model}")[0]

    def megabytes(self) -> float:
        """PSS, which counts a shared page once over all the processes that share it."""
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total / 1e6


@contextlib.contextmanager
def serving(archive: bytes, count: int, **settings: object) -> Iterator[Served]:
    """A ready server whose store has the archive under `count` names: m0, m1 and so on."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), free_port()
        (store := folder / "store").mkdir()
        (folder / "archive").write_bytes(archive)
        for number in range(count):
            os.link(folder / "archive", store / f"m{number}.mar")
        settings = {"model_store": store, "state_dir": folder / "state", "management_key": "key"} | settings
        variables = {f"RELIGHT_{key.upper()}": str(value) for key, value in settings.items()}
        command = [sys.executable, "-m", "uvicorn", "app.main:app", "--port", str(port)]
        with (log := folder / "log").open("wb") as output:
            started, environment = time.monotonic(), os.environ | variables | {"TEMP": scratch}
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        served = Served(RELIGHT, port, process, started)
        try:
            while not _is_ready(served):
                time.sleep(0.1)
            yield served
        except Exception:
            print(log.read_text(errors="replace")[-4000:], file=sys.stderr)
            raise
        finally:
            kill(served)


def _is_ready(served: Served) -> bool:
    try:
        served.call("GET", "/readyz")
    except ConnectionError:
        if served.process.poll() is not None or time.monotonic() - served.started > 120:
            raise
        return False
    return True


def _archive(files: Mapping[str, bytes], **model: str) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": model}))
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def echo() -> bytes:
    return _archive({"handler.py": (HERE / "handlers/echo.py").read_bytes()}, handler="handler.py")


def network(megabytes: int) -> bytes:
    """It is made in another process, since torch's pages would otherwise count as partly ours."""
    source = MODEL.format(width=WIDTH, layers=megabytes // 25)
    saving = f"{source}\nimport sys\ntorch.save(Wide().state_dict(), sys.stdout.buffer)"
    files = {"model.py": source.encode(), "w.pt": subprocess.check_output([sys.executable, "-c", saving])}
    return _archive(files, handler="array_handler", modelFile="model.py", serializedFile="w.pt")


def lazy(seconds: int) -> Iterator[str]:
    with serving(echo(), 1000, lazy=True) as served:
        yield f"1,000 lazy models: ready in {time.monotonic() - served.started:.1f} s"
        resident = psutil.Process(served.process.pid).memory_info().rss
        yield f"1,000 lazy models: {resident / 1e6:.0f} MB resident"


def wake(seconds: int) -> Iterator[str]:
    for name, archive in ("echo", echo()), ("100 MB", network(100)):
        with serving(archive, 1, lazy=True, idle_timeout=0.5) as served:
            first_s, wakes = served.predict_s("m0"), []
            for _ in range(9):
                while served.describe("m0")["status"] != "SLEEPING" or served.describe("m0")["workers"]:
                    time.sleep(0.1)
                woken_s, warm_s = served.predict_s("m0"), served.predict_s("m0")
                lines = served.call("GET", "/metrics").splitlines()
                load_ms = next(float(line.split()[-1]) for line in lines if line.startswith("WorkerLoadTime"))
                wakes.append((woken_s - warm_s - load_ms / 1000, load_ms / 1000))
        extra, loads = zip(*wakes, strict=True)
        yield (
            f"Waking {name}: its load of {statistics.median(loads):.2f} s, "
            f"plus {statistics.median(extra):.2f} s "
            f"({max(extra):.2f} s at most); the server's very first request took {first_s:.2f} s"
        )


def share(seconds: int) -> Iterator[str]:
    archive = network(400)
    for isolation in "thread", "process":
        used = {}
        for workers in 1, 4:
            with serving(archive, 1, isolation=isolation, default_workers_per_model=workers) as served:
                while [each["status"] for each in served.describe("m0")["workers"]] != ["READY"] * workers:
                    time.sleep(0.1)
                with ThreadPoolExecutor(8) as clients:
                    list(clients.map(served.predict_s, ["m0"] * 40))
                used[workers] = served.megabytes()
        yield f"400 MB in a {isolation}: {used[1]:.0f} MB with one worker, {used[4]:.0f} MB with four"


def budget(seconds: int) -> Iterator[str]:
    names, weights = [f"m{number}" for number in range(100)], [1 / rank for rank in range(1, 101)]
    with serving(network(100), 100, lazy=True, model_memory="1GB") as served:
        served.predict_s("m0")  # The launcher imports torch, which is no model's memory.
        served.call("PUT", "/models/m0?min_worker=0&synchronous=true")
        time.sleep(1)
        empty, samples, until = served.megabytes(), [], time.monotonic() + seconds
        served.call("PUT", "/models/m0?min_worker=1&synchronous=true")

        def client(seed: int) -> list[float]:
            chance = random.Random(seed)
            going = itertools.takewhile(lambda _: time.monotonic() < until, itertools.count())
            return [served.predict_s(chance.choices(names, weights)[0]) for _ in going]  # A failure raises.

        with ThreadPoolExecutor(8) as clients:
            asking = [clients.submit(client, seed) for seed in range(8)]
            while time.monotonic() < until:
                samples.append(served.megabytes() - empty)
                time.sleep(0.2)
        times = sorted(each for future in asking for each in future.result())
        lines = served.call("GET", "/metrics").splitlines()
    wakes = sum(float(line.split()[-1]) for line in lines if line.startswith("relight_wakes_total"))
    yield f"100 models of 100 MB in 1 GB: {len(times)} requests, none failed, {wakes:.0f} wake-ups"
    yield f"  latency: median {statistics.median(times):.2f} s, longest {times[-1]:.1f} s"
    yield f"  the server with every model asleep: {empty:.0f} MB"
    yield f"  above that: median {statistics.median(samples):.0f} MB, peak {max(samples):.0f} MB"


def idle(seconds: int) -> Iterator[str]:
    cases = {"5 models": (5, False), "50 models": (50, False), "1,000 asleep": (1000, True)}
    costs: dict[str, list[float]] = {name: [] for name in cases}
    for name, (count, asleep) in list(cases.items()) * 3:
        with serving(echo(), count, lazy=asleep) as served:
            process, traffic = psutil.Process(served.process.pid), load.Traffic([b"[1]"])
            served.flood("m0", traffic, 16, 1)
            before = sum(process.cpu_times()[:2])
            answered = served.flood("m0", traffic, 16, 3).per_s * 3
            costs[name].append((sum(process.cpu_times()[:2]) - before) / answered * 1e6)
    for name, each in costs.items():
        yield f"Echo beside {name}: {statistics.median(each):.0f} µs of CPU a request"


def register(seconds: int) -> Iterator[str]:
    with serving(echo(), 1, load_models="[]") as served:
        started, took = time.monotonic(), {}
        for number in range(1, 401):
            served.call("POST", f"/models?url=m0.mar&model_name=n{number}")
            took[number] = time.monotonic() - started
    yield f"Registering 40 took {took[40]:.2f} s, and 400 took {took[400]:.2f} s"


def main() -> None:
    parts = {part.__name__: part for part in (lazy, wake, share, idle, register, budget)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.elastic", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--seconds", type=int, default=300, help="of the budget's traffic")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for name in options.parts or parts:
        for line in parts[name](options.seconds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
