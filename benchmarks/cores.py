"""Small models on several cores, where one event loop is the limit. Every server gets as many workers."""

import os

from benchmarks import inputs
from benchmarks.answers import check, warm
from benchmarks.servers import serving
from benchmarks.turns import Figures

WORKERS = min(len(os.sched_getaffinity(0)), 6)
CONNECTIONS = 64 * WORKERS


def cores(name: str, seconds: int) -> Figures:
    for label, model, archive, traffic in [
        ("Echo", "echo", inputs.archive("echo"), inputs.ECHO),
        ("MLP", "mlp", inputs.batched_mlp(), inputs.VECTOR),
    ]:
        with serving(name, {model: archive}, workers=WORKERS, queue=2 * CONNECTIONS) as server:
            warm(server, model, traffic, CONNECTIONS)
            yield f"{label} on several cores, req/s", server.flood(model, traffic, CONNECTIONS, seconds).per_s
            check(server, model, traffic)
