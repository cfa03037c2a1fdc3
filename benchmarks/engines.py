"""Hub models served by relight, as a share of OpenVINO called directly. Needs wrk."""

import argparse
import contextlib
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from benchmarks import bare, inputs, load, openvino_direct
from benchmarks.servers import CACHE, RELIGHT, Running, serving
from ts._optimize.optimizer import COLLECTING, ON_TRIAL, PREPARING

WARM_UP_CALLS = 256  # The engine is compared with torch on calls 1, 2, 4 and so on.


class Figure(NamedTuple):
    name: str
    traffic: load.Traffic
    clients: int
    items: int  # In a request.
    bare_size: int  # The items that the engine alone takes at once.


class Workload(NamedTuple):
    repository: str
    bare: Callable[..., bare.Work]
    figures: list[Figure]


def workloads() -> dict[str, Workload]:
    query = load.Traffic([json.dumps({"inputs": inputs.QUERY}).encode()])
    lists, photo = inputs.passage_lists(32, 256), inputs.flower()
    texts = [
        Figure("32 texts a request, texts/s", lists, 2, 32, 32),
        Figure("one query, req/s", query, 1, 1, 1),
    ]
    photos = [Figure("16 clients, req/s", photo, 16, 1, 8), Figure("one client, req/s", photo, 1, 1, 1)]
    return {
        "minilm": Workload("sentence-transformers/all-MiniLM-L6-v2", openvino_direct.embeddings, texts),
        "resnet": Workload("microsoft/resnet-50", openvino_direct.pictures, photos),
    }


@contextlib.contextmanager
def sped_up(repository: str, level: str, traffic: load.Traffic) -> Iterator[Running]:
    """A server whose model has got its engine on this traffic."""
    wanted = "OpenVINO in int8" if level == "fast" else "OpenVINO"
    table = {"url": f"hf:{repository}", "optimize": level}
    with serving(RELIGHT, {"model": table}, state=CACHE / "engines") as server:
        server.first_answer("model", traffic)
        ready, sent = time.monotonic(), 0
        while wanted not in (record := server.optimizations("model"))["inUse"]:
            if record["notInUse"].get(wanted, PREPARING) not in (PREPARING, COLLECTING, ON_TRIAL):
                break
            load.ask(server.port, server.path("model"), traffic, (sent := sent + 1) % len(traffic.bodies))
            server.wait_for_converter("model", traffic)
        print(f"{time.monotonic() - ready:.1f} s after the first answer: {record}", flush=True)
        yield server


def served(port: int, path: str, figure: Figure, seconds: int) -> float:
    if figure.clients == 1:
        return load.flood(port, [path], figure.traffic, 1, seconds).per_s
    # A CPU finishes too few batches in a few seconds to count them, so it gets a fixed set of requests.
    count = max(len(figure.traffic.bodies), 4 * figure.clients)
    started, ask = time.monotonic(), partial(load.ask, port, path, figure.traffic)
    with ThreadPoolExecutor(figure.clients) as pool:
        list(pool.map(ask, (each % len(figure.traffic.bodies) for each in range(count))))
    return figure.items * count / (time.monotonic() - started)


def _for_openai(figure: Figure) -> Figure:
    bodies = [
        json.dumps({"model": "", "input": json.loads(each)["inputs"]}) for each in figure.traffic.bodies
    ]
    return figure._replace(traffic=load.Traffic([each.encode() for each in bodies]))


def compare(name: str, rates: dict[str, Callable[[int], float]], turns: int, seconds: int) -> None:
    """The first turn is a warm-up."""
    _, *measured = ({who: rate(seconds) for who, rate in rates.items()} for _ in range(turns + 1))
    medians = ", ".join(f"{statistics.median(each[who] for each in measured):.1f} {who}" for who in rates)
    share = statistics.median(each["served"] / each["directly"] for each in measured)
    print(f"{name}: {medians}; a share of {share:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("workload", choices=workloads())
    parser.add_argument("level", choices=["exact", "fast"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of one measurement")
    parser.add_argument("--beside", type=int, metavar="PORT", help="of another server with /v1/embeddings")
    options = parser.parse_args()
    CACHE.mkdir(exist_ok=True)
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    workload = workloads()[options.workload]
    with sped_up(workload.repository, options.level, workload.figures[0].traffic) as server:
        for _ in range(WARM_UP_CALLS):
            server.first_answer("model", workload.figures[-1].traffic)
        for figure in workload.figures:
            arguments = workload.repository, options.level == "fast", figure.bare_size
            with bare.running(workload.bare, *arguments) as directly:
                rates = {
                    "served": partial(served, server.port, server.path("model"), figure),
                    "directly": directly,
                }
                if options.beside:
                    rates["beside"] = partial(served, options.beside, "/v1/embeddings", _for_openai(figure))
                compare(figure.name, rates, options.turns, options.seconds)
        print(f"Memory: {server.memory_mb():.0f} MB, with {server.optimizations('model')}")


if __name__ == "__main__":
    main()
