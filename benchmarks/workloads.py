"""What is measured. A workload runs one server once, and yields its figures."""

import contextlib
import time
import urllib.error
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from benchmarks import bare, inputs, large, load
from benchmarks.answers import check, warm
from benchmarks.cores import cores
from benchmarks.servers import (
    BARE_LOOP,
    BARE_MODEL,
    FAST,
    IN_PROCESS,
    LIBRARY,
    LITSERVE,
    LOGGING,
    MOSEC,
    ONE_THREAD,
    RELIGHT,
    SEVERAL,
    TORCHSERVE,
    serving,
)
from benchmarks.turns import READY, TURNS, Figures, in_turns

ROWS = {"Short": 512, "Long": 4096}


class Workload(NamedTuple):
    run: Callable[[str, int], Figures]  # Given a server's name, and the seconds for one measurement.
    servers: tuple[str, ...]
    together: bool = False  # Whether all its servers stay up, and take turns from one figure to the next.


def echo(name: str, seconds: int) -> Figures:
    with serving(name, {"echo": inputs.archive("echo")}) as server:
        warm(server, "echo", inputs.ECHO, 64)
        yield "Echo, req/s", server.flood("echo", inputs.ECHO, 64, seconds).per_s
        check(server, "echo", inputs.ECHO)


def typed(name: str, seconds: int) -> Figures:
    """Echo with type hints and without, in one server. They take turns by the second, against drift."""
    rates = dict.fromkeys(("echo", "typed_echo", "scalar_echo"), 0.0)
    with serving(name, {model: inputs.archive(model) for model in rates}) as server:
        for model in rates:
            check(server, model, inputs.ECHO, same_as="echo")
            server.flood(model, inputs.ECHO, 64, 1)
        for model in [*rates] * seconds:
            rates[model] += server.flood(model, inputs.ECHO, 64, 1).per_s / seconds
    yield "Echo beside typed handlers, req/s", rates["echo"]
    yield "Echo of a pydantic model, share of that", rates["typed_echo"] / rates["echo"]
    yield "Echo of two typed parameters, share of that", rates["scalar_echo"] / rates["echo"]


def mlp(name: str, seconds: int) -> Figures:
    with serving(name, {"mlp": inputs.batched_mlp()}) as server:
        check(server, "mlp", inputs.VECTOR)
        yield "Start to first prediction, s", time.monotonic() - server.started
        warm(server, "mlp", inputs.VECTOR, 64)
        yield "MLP, req/s", server.flood("mlp", inputs.VECTOR, 64, seconds).per_s
        yield "MLP for one client, median ms", server.flood("mlp", inputs.VECTOR, 1, 2).median_ms
        check(server, "mlp", inputs.VECTOR)
        yield "Memory with one MLP, MB", server.memory_mb()


def command(name: str, seconds: int) -> Figures:
    """The MLP under our `torchserve` command with its defaults, in short turns with a silent TorchServe."""
    with serving(name, {"mlp": inputs.batched_mlp()}) as server:
        warm(server, "mlp", inputs.VECTOR, 64)
        if name == TORCHSERVE:  # On two cores, its JVM is still compiling for half a minute.
            server.flood("mlp", inputs.VECTOR, 64, 25)
        yield READY
        for _ in range(TURNS * seconds // 2):
            yield "MLP under `torchserve`, req/s", server.flood("mlp", inputs.VECTOR, 64, 2).per_s
        check(server, "mlp", inputs.VECTOR)


def four_models(name: str, seconds: int) -> Figures:
    models = {f"mlp{number}": inputs.batched_mlp() for number in range(4)}
    with serving(name, models) as server:
        for model in models:
            check(server, model, inputs.VECTOR, same_as="mlp")
        load.flood(server.port, list(map(server.path, models)), inputs.VECTOR, 64, 2)
        yield "Memory with four MLPs, MB", server.memory_mb()


def text(name: str, seconds: int) -> Figures:
    traffic = inputs.texts()
    with serving(name, {"sentiment": inputs.example("sentiment")}) as server:
        check(server, "sentiment", traffic)
        server.flood("sentiment", traffic, 8, 1)
        yield READY
        for _ in range(TURNS):
            yield "DistilBERT, req/s", (result := server.flood("sentiment", traffic, 32, seconds * 2)).per_s
        yield "DistilBERT, p99 ms", result.p99_ms


def images(name: str, seconds: int) -> Figures:
    traffic = inputs.photo()
    with serving(name, {"resnet18": inputs.example("resnet18")}, workers=2) as server:
        warm(server, "resnet18", traffic, 4)
        server.flood("resnet18", traffic, 4, 4)
        yield "ResNet-18, req/s", server.flood("resnet18", traffic, 8, seconds).per_s


def compute(name: str, seconds: int) -> Figures:
    figures = {f"{size} compute-bound calls, req/s": rows for size, rows in ROWS.items()}
    refusing, seconds = "The same while refusing excess, req/s", max(seconds // 2, 1)
    if name == BARE_LOOP:
        with bare.running(bare.deep, ROWS["Short"]) as short, bare.running(bare.deep, ROWS["Long"]) as long:
            yield READY
            for figure, per_s in zip([*figures, refusing], (short, long, long), strict=True):
                yield from in_turns(figure, partial(per_s, seconds))
        return
    with serving(name, {"deep": inputs.archive("deep")}) as server:
        for rows in ROWS.values():
            warm(server, "deep", inputs.rows(rows), 2)
        yield READY
        for figure, rows in figures.items():
            traffic = inputs.rows(rows)
            yield from in_turns(figure, lambda: server.flood("deep", traffic, 4, seconds).per_s)  # noqa: B023

        def while_refusing() -> float:
            result = load.flood(server.port, [server.path("deep")], traffic, 164, seconds, refusals=True)
            if not result.refused_per_s:
                raise RuntimeError("164 connections did not overflow a queue of 100")
            server.first_answer("deep", traffic)  # The last call must not run on into the next one's turn.
            return result.per_s

        yield from in_turns(refusing, while_refusing)


def neighbours(name: str, seconds: int) -> Figures:
    light = inputs.rows(1)
    with serving(name, {"deep": inputs.archive("deep"), "busy": inputs.archive("busy")}) as server:
        check(server, "busy", inputs.BUSY)
        warm(server, "deep", light, 1)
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
            check(server, model, inputs.ECHO, same_as="echo")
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
_EMBEDDERS = (RELIGHT, FAST, LIBRARY, BARE_MODEL)
WORKLOADS = {
    "echo": Workload(echo, (*_EVERY_SERVER, LOGGING)),
    "typed": Workload(typed, (RELIGHT, IN_PROCESS)),
    "mlp": Workload(mlp, _EVERY_SERVER),
    "command": Workload(command, (LOGGING, TORCHSERVE), True),
    "cores": Workload(cores, (RELIGHT, SEVERAL, TORCHSERVE, MOSEC)),
    "memory": Workload(four_models, (RELIGHT, TORCHSERVE)),
    "text": Workload(text, (RELIGHT, TORCHSERVE), True),
    "images": Workload(images, (RELIGHT, TORCHSERVE, ONE_THREAD)),
    "resnet50": Workload(large.resnet50, (RELIGHT, FAST, TORCHSERVE, BARE_MODEL), True),
    "bert": Workload(large.bert, (RELIGHT, FAST, TORCHSERVE, BARE_MODEL), True),
    "embeddings": Workload(partial(large.embeddings, "BERT embeddings", large.BERT), _EMBEDDERS, True),
    "minilm": Workload(partial(large.embeddings, "MiniLM embeddings", large.MINILM), _EMBEDDERS, True),
    "compute": Workload(compute, (RELIGHT, BARE_LOOP), True),
    "neighbours": Workload(neighbours, (RELIGHT, TORCHSERVE)),
    "recovery": Workload(recovery, (RELIGHT, IN_PROCESS)),
    "tenfold": Workload(tenfold, (RELIGHT,)),
}
