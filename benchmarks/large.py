"""The workloads that fill a GPU. They run on a CPU too, with smaller batches and fewer texts."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import bare, inputs, load
from benchmarks.inputs import on_a_gpu
from benchmarks.servers import BARE_MODEL, FAST, LIBRARY, Running, serving
from benchmarks.turns import READY, Figures, in_turns

BERT, MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
BATCHES_IN_FLIGHT = 4
TEXTS_A_REQUEST = 32
WARM_UP_S = 10  # Fast paths check themselves most often at first, and prepare each new shape.
MAX_SCORE_GAP = 0.05
MIN_COSINE = 0.98

_first_answers: dict[str, Any] = {}


def resnet50(name: str, seconds: int) -> Figures:
    size, traffic = _batch_size(), inputs.photo(512, 600)
    if name == BARE_MODEL:
        yield from _without_a_server("ResNet-50, req/s", seconds, bare.resnet50, size)
        return
    before_mb = _gpu_memory_mb() if on_a_gpu() else 0
    with serving(name, {"resnet50": inputs.resnet50(size)}, queue=1000) as server:
        _check_score(server, "resnet50", traffic)
        per_s = _warmed(server, "resnet50", traffic, size * BATCHES_IN_FLIGHT, seconds)
        used_mb = _gpu_memory_mb() - before_mb if on_a_gpu() else 0
        yield READY
        yield from in_turns("ResNet-50, req/s", per_s)
        yield from _alone(server, "resnet50", "ResNet-50", traffic)
        if on_a_gpu():
            yield "ResNet-50, GPU memory in MB", used_mb


def bert(name: str, seconds: int) -> Figures:
    size, traffic = _batch_size(), inputs.passages()
    if name == BARE_MODEL:
        # As under BaseHandler, a GPU multiplies in TF32.
        yield from _without_a_server("BERT handler, req/s", seconds, bare.encoder, BERT, on_a_gpu())
        return
    with serving(name, {"bert": inputs.bert_classifier(BERT, size)}, queue=1000) as server:
        _check_score(server, "bert", traffic)
        per_s = _warmed(server, "bert", traffic, size * BATCHES_IN_FLIGHT, seconds)
        yield READY
        yield from in_turns("BERT handler, req/s", per_s)
        yield from _alone(server, "bert", "BERT handler", traffic)


def embeddings(label: str, repository: str, name: str, seconds: int) -> Figures:
    many = f"{label}, {TEXTS_A_REQUEST} texts a request, texts/s"
    if name == BARE_MODEL:
        yield from _without_a_server(many, seconds, bare.encoder, repository)
        return
    if name == LIBRARY:
        yield from _without_a_server(many, seconds, bare.sentence_transformers, repository, TEXTS_A_REQUEST)
        return
    traffic, lists = inputs.passages(), inputs.passage_lists(TEXTS_A_REQUEST)
    with serving(name, {"embed": {"url": f"hf:{repository}", "task": "embeddings"}}, queue=1000) as server:
        server.first_answer("embed", traffic)
        cosine = _lowest_cosine(server, repository, lists)
        lists_per_s = _warmed(server, "embed", lists, 64, seconds)
        per_s = _warmed(server, "embed", traffic, 256 if on_a_gpu() else 32, seconds)
        yield READY
        yield from in_turns(many, lambda: TEXTS_A_REQUEST * lists_per_s())
        yield from in_turns(f"{label}, req/s", per_s)
        yield from _alone(server, "embed", label, traffic)
        if name == FAST:
            yield f"{label}, lowest cosine with exact", cosine


def _without_a_server(figure: str, seconds: int, model: Callable[..., bare.Work], *args: object) -> Figures:
    with bare.running(model, *args) as per_s:
        yield READY
        yield from in_turns(figure, lambda: per_s(seconds if on_a_gpu() else 1))


def _warmed(
    server: Running, model: str, traffic: load.Traffic, connections: int, seconds: int
) -> Callable[[], float]:
    """A function that measures the requests a second."""
    if on_a_gpu():
        server.flood(model, traffic, connections, WARM_UP_S)
        return lambda: server.flood(model, traffic, connections, seconds).per_s

    def send(count: int) -> float:
        started, path = time.monotonic(), server.path(model)
        with ThreadPoolExecutor(connections) as pool:
            list(
                pool.map(
                    lambda n: load.ask(server.port, path, traffic, n % len(traffic.bodies)), range(count)
                )
            )
        return count / (time.monotonic() - started)

    # A CPU finishes too few batches in a few seconds to count them, so it gets a fixed set of requests.
    warm_at = time.monotonic() + WARM_UP_S
    while time.monotonic() < warm_at:
        send(len(traffic.bodies))
        if server.wait_for_converter(model, traffic):
            warm_at = time.monotonic() + WARM_UP_S
    return lambda: send(len(traffic.bodies) if len(traffic.bodies) > 1 else connections)


def _alone(server: Running, model: str, label: str, traffic: load.Traffic) -> Figures:
    if on_a_gpu():
        server.flood(model, traffic, 1, 2)
    yield f"{label} for one client, median ms", server.flood(model, traffic, 1, 2).median_ms


def _batch_size() -> int:
    return 32 if on_a_gpu() else 8


def _check_score(server: Running, model: str, traffic: load.Traffic) -> None:
    """The best score must be near the first server's. The second answer counts, as it takes the fast path."""
    server.first_answer(model, traffic)
    score = max(each for each in server.first_answer(model, traffic).values() if isinstance(each, float))
    if abs(score - (expected := _first_answers.setdefault(model, score))) > MAX_SCORE_GAP:
        raise RuntimeError(f"{server.name} scored {score} for {model}, and another {expected}")


def _lowest_cosine(server: Running, repository: str, lists: load.Traffic) -> float:
    """Against the first server, which runs with `exact`."""
    vectors = load.ask(server.port, server.path("embed"), lists)
    if server.name == FAST and repository not in _first_answers:
        raise RuntimeError("fast is compared with exact, so run that too")
    cosine = min(
        sum(a * b for a, b in zip(one, other, strict=True)) / math.hypot(*one) / math.hypot(*other)
        for one, other in zip(vectors, _first_answers.setdefault(repository, vectors), strict=True)
    )
    if cosine < MIN_COSINE:
        raise RuntimeError(f"{server.name} gave a vector at a cosine of {cosine} from another's")
    return cosine


def _gpu_memory_mb() -> float:
    """All that is in use on the first GPU, since in a container the driver's pids are not ours."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / 2**20
