"""What is measured. A workload runs one server once, and yields its figures."""

import contextlib
import importlib
import math
import subprocess
import sys
import time
import urllib.error
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks import inputs, load
from benchmarks.servers import (
    HERE,
    IN_PROCESS,
    LITSERVE,
    MOSEC,
    ONE_THREAD,
    RELIGHT,
    TORCHSERVE,
    Running,
    serving,
)

BARE_LOOP = "a bare loop"
ROWS = {"Short": 512, "Long": 4096}

Figures = Iterator[tuple[str, float]]
_answers: dict[str, Any] = {}


class Workload(NamedTuple):
    run: Callable[[str, int], Figures]  # Given a server's name, and the seconds for one measurement.
    servers: tuple[str, ...]


def echo(name: str, seconds: int) -> Figures:
    with serving(name, {"echo": inputs.archive("echo")}) as server:
        _warm(server, "echo", inputs.ECHO, 64)
        yield "Echo, req/s", server.flood("echo", inputs.ECHO, 64, seconds).per_s
        _check(server, "echo", inputs.ECHO)


def mlp(name: str, seconds: int) -> Figures:
    with serving(name, {"mlp": _mlp_archive()}) as server:
        _check(server, "mlp", inputs.VECTOR)
        yield "Start to first prediction, s", time.monotonic() - server.started
        _warm(server, "mlp", inputs.VECTOR, 64)
        yield "MLP, req/s", server.flood("mlp", inputs.VECTOR, 64, seconds).per_s
        yield "MLP for one client, median ms", server.flood("mlp", inputs.VECTOR, 1, 2).median_ms
        _check(server, "mlp", inputs.VECTOR)
        yield "Memory with one MLP, MB", server.memory_mb()


def four_models(name: str, seconds: int) -> Figures:
    models = {f"mlp{number}": _mlp_archive() for number in range(4)}
    with serving(name, models) as server:
        for model in models:
            _check(server, model, inputs.VECTOR, same_as="mlp")
        load.flood(server.port, list(map(server.path, models)), inputs.VECTOR, 64, 2)
        yield "Memory with four MLPs, MB", server.memory_mb()


def text(name: str, seconds: int) -> Figures:
    traffic = inputs.texts()
    with serving(name, {"sentiment": inputs.example("sentiment")}) as server:
        _check(server, "sentiment", traffic)
        server.flood("sentiment", traffic, 8, 1)
        result = server.flood("sentiment", traffic, 32, seconds * 3)
        yield "DistilBERT, req/s", result.per_s
        yield "DistilBERT, p99 ms", result.p99_ms


def images(name: str, seconds: int) -> Figures:
    traffic = inputs.photo()
    with serving(name, {"resnet18": inputs.example("resnet18")}, workers=2) as server:
        _check(server, "resnet18", traffic)
        server.flood("resnet18", traffic, 4, 4)
        yield "ResNet-18, req/s", server.flood("resnet18", traffic, 8, seconds).per_s


def compute(name: str, seconds: int) -> Figures:
    if name == BARE_LOOP:
        for size, rows in ROWS.items():
            code = f"from benchmarks.workloads import bare_loop; bare_loop({rows}, {seconds})"
            output = subprocess.check_output([sys.executable, "-c", code], cwd=HERE.parent)
            yield f"{size} compute-bound calls, req/s", float(output)
        yield "The same while refusing excess, req/s", float(output)
        return
    with serving(name, {"deep": inputs.archive("deep")}) as server:
        for size, rows in ROWS.items():
            _warm(server, "deep", traffic := inputs.rows(rows), 2)
            yield f"{size} compute-bound calls, req/s", server.flood("deep", traffic, 4, seconds).per_s
        result = load.flood(server.port, [server.path("deep")], traffic, 164, seconds, refusals=True)
        if not result.refused_per_s:
            raise RuntimeError("164 connections did not overflow a queue of 100")
        yield "The same while refusing excess, req/s", result.per_s


def bare_loop(rows: int, seconds: int) -> None:
    """Print how often the compute-bound handler can be called with no server around it."""
    sys.path.insert(0, str(HERE / "handlers"))
    handler = importlib.import_module("deep").Handler()
    handler.initialize(None)
    for limit_s in (1, seconds):
        started, calls = time.monotonic(), 0
        while (elapsed_s := time.monotonic() - started) < limit_s:
            handler.handle([{"body": {"x": inputs.X, "rows": rows}}], None)
            calls += 1
    print(calls / elapsed_s)


def neighbours(name: str, seconds: int) -> Figures:
    light = inputs.rows(1)
    with serving(name, {"deep": inputs.archive("deep"), "busy": inputs.archive("busy")}) as server:
        _check(server, "busy", inputs.BUSY)
        _warm(server, "deep", light, 1)
        with ThreadPoolExecutor() as pool:
            busy = pool.submit(server.flood, "busy", inputs.BUSY, 2, seconds + 4)
            server.flood("deep", light, 1, 3)
            yield "Beside busy Python, median ms", server.flood("deep", light, 1, seconds).median_ms
        busy.result()


def tenfold(name: str, seconds: int) -> Figures:
    """Ten times the usual, next to the usual."""
    models = {f"echo{number}": inputs.archive("echo") for number in range(50)}
    with serving(name, models | {"length": inputs.archive("length")}, queue=1000) as server:
        for model in models:
            _check(server, model, inputs.ECHO, same_as="echo")
        paths = list(map(server.path, models))
        for label, used, connections in [
            ("64 connections", 1, 64),
            ("640 connections", 1, 640),
            ("5 models", 5, 64),
            ("50 models", 50, 64),
        ]:
            yield (
                f"Echo, {label}, req/s",
                load.flood(server.port, paths[:used], inputs.ECHO, connections, 3).per_s,
            )
        for size_mb in (0.6, 6):
            per_s = server.flood("length", inputs.zeros(int(size_mb * 1e6)), 8, 3).per_s
            yield f"{size_mb} MB bodies, MB/s", per_s * size_mb
        megabyte, sent = inputs.zeros(10**6), 0
        for total in (500, 5000):
            for sent in range(sent, total):  # noqa: B020
                if load.ask(server.port, server.path("length"), megabyte) != 10**6:
                    raise RuntimeError(f"request {sent} lost part of its body")
            yield f"Memory after {total} bodies of 1 MB, MB", server.memory_mb()


def recovery(name: str, seconds: int) -> Figures:
    """The worst of ten of each fault, for a torch model that takes no time to load."""
    with serving(name, {"faulty": inputs.archive("faulty", responseTimeout=1)}) as server:
        server.first_answer("faulty", inputs.ECHO)
        for fault, status, limit_s in [("exit", 500, 0), ("hang", 504, 1)]:
            late_ms, next_ms = [], []
            for _ in range(10):
                started = time.monotonic()
                with contextlib.suppress(urllib.error.HTTPError):
                    load.ask(server.port, server.path("faulty"), inputs.fault(fault))
                failed = time.monotonic()
                load.ask(server.port, server.path("faulty"), inputs.ECHO)
                late_ms.append((failed - started - limit_s) * 1000)
                next_ms.append((time.monotonic() - failed) * 1000)
            if limit_s:
                yield f"From the deadline to the {status}, ms", max(late_ms)
            yield f"From the {status} of a worker's {fault} to the next answer, ms", max(next_ms)


_EVERY_SERVER = (RELIGHT, IN_PROCESS, TORCHSERVE, MOSEC, LITSERVE)
WORKLOADS = {
    "echo": Workload(echo, _EVERY_SERVER),
    "mlp": Workload(mlp, _EVERY_SERVER),
    "memory": Workload(four_models, (RELIGHT, TORCHSERVE)),
    "text": Workload(text, (RELIGHT, TORCHSERVE)),
    "images": Workload(images, (RELIGHT, TORCHSERVE, ONE_THREAD)),
    "compute": Workload(compute, (RELIGHT, BARE_LOOP)),
    "neighbours": Workload(neighbours, (RELIGHT, TORCHSERVE)),
    "recovery": Workload(recovery, (RELIGHT, IN_PROCESS)),
    "tenfold": Workload(tenfold, (RELIGHT,)),
}


def _mlp_archive() -> Any:
    return inputs.archive("mlp", batchSize=32, maxBatchDelay=5)


def _warm(server: Running, model: str, traffic: load.Traffic, connections: int) -> None:
    _check(server, model, traffic, same_as=f"{model} {traffic.bodies[0]!r}")
    # The JVM compiles as it runs.
    server.flood(model, traffic, connections, 8 if server.name == TORCHSERVE else 1)


def _check(server: Running, model: str, traffic: load.Traffic, same_as: str = "") -> None:
    """Every server must answer as the first one did."""
    answer = server.first_answer(model, traffic)
    expected = _answers.setdefault(same_as or model, answer)
    if not _close(answer, expected):
        raise RuntimeError(f"{server.name} answered {answer!r} for {model}, and another {expected!r}")


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_close(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_close, one, other))
    return math.isclose(one, other, abs_tol=1e-4) if isinstance(one, float) else one == other
