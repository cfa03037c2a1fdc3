"""A server is measured only once it is warm, and only if it answers as the others do."""

import math
from typing import Any

from benchmarks import load
from benchmarks.servers import TORCHSERVE, Running

_answers: dict[str, Any] = {}


def warm(server: Running, model: str, traffic: load.Traffic, connections: int) -> None:
    check(server, model, traffic, same_as=f"{model} {traffic.bodies[0]!r}")
    # The JVM compiles as it runs.
    server.flood(model, traffic, connections, 8 if server.name == TORCHSERVE else 1)
    server.wait_for_converter(model, traffic)


def check(server: Running, model: str, traffic: load.Traffic, same_as: str = "") -> None:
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
