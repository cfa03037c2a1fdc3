"""Medians, ratios against the targets, and a chart of them."""

import os
import statistics
from collections.abc import Iterator
from typing import NamedTuple
from xml.sax.saxutils import escape

from benchmarks.inputs import on_a_gpu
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
)

Results = dict[str, dict[str, list[float]]]  # By figure, then by server: one value for each round.


class Target(NamedTuple):
    figure: str
    peers: tuple[str, ...]  # The best of them counts.
    ratio: float | None  # How many times better we mean to be, if we have said.
    server: str = RELIGHT


TARGETS = [
    Target("Echo, req/s", (TORCHSERVE,), 4),
    Target("Echo, req/s", (MOSEC,), 1),
    Target("Echo, req/s", (TORCHSERVE,), 2, IN_PROCESS),
    Target("MLP, req/s", (TORCHSERVE,), 2.5),
    Target("MLP, req/s", (MOSEC,), 1),
    Target("MLP, req/s", (TORCHSERVE,), 2, IN_PROCESS),
    Target("MLP under `torchserve`, req/s", (TORCHSERVE,), 1, LOGGING),
    Target("MLP for one client, median ms", (TORCHSERVE, MOSEC, LITSERVE), 5),
    Target("MLP for one client, median ms", (TORCHSERVE,), 2, IN_PROCESS),
    # The targets of these are for 16 cores, and mean nothing on a few.
    *(
        Target(f"{model} on several cores, req/s", (peer,), ratio if os.cpu_count() >= 16 else None, SEVERAL)
        for model in ("Echo", "MLP")
        for peer, ratio in [(TORCHSERVE, 2), (MOSEC, 1), (RELIGHT, 4.5)]
    ),
    Target("DistilBERT, req/s", (TORCHSERVE,), 1.5),
    Target("ResNet-18, req/s", (TORCHSERVE,), 3),
    Target("ResNet-18, req/s", (ONE_THREAD,), 1.15),
    Target("ResNet-50, req/s", (TORCHSERVE,), None),
    Target("ResNet-50, req/s", (BARE_MODEL,), None),
    Target("BERT handler, req/s", (TORCHSERVE,), 1.3),
    Target("BERT handler, req/s", (BARE_MODEL,), None),
    Target("BERT embeddings, 32 texts a request, texts/s", (LIBRARY,), None),
    Target("BERT embeddings, 32 texts a request, texts/s", (BARE_MODEL,), None),
    Target("MiniLM embeddings, 32 texts a request, texts/s", (LIBRARY,), None),
    Target("MiniLM embeddings, 32 texts a request, texts/s", (BARE_MODEL,), None),
    Target("MiniLM embeddings, 32 texts a request, texts/s", (RELIGHT,), 1.5, FAST),
    Target("Short compute-bound calls, req/s", (BARE_LOOP,), 0.95),
    Target("Long compute-bound calls, req/s", (BARE_LOOP,), 0.95),
    Target("The same while refusing excess, req/s", (BARE_LOOP,), 0.95),
    Target("Beside busy Python, median ms", (TORCHSERVE,), 0.5),
    Target("Memory with one MLP, MB", (TORCHSERVE,), 1.5),
    Target("Memory with four MLPs, MB", (TORCHSERVE,), 3),
    Target("Start to first prediction, s", (TORCHSERVE,), 1.5),
]


class Ratio(NamedTuple):
    label: str
    peer: str
    value: float
    target: float | None

    @property
    def verdict(self) -> str:
        # On a CPU the bare model runs on torch, and a served one may run on a quicker engine.
        if (self.peer == BARE_LOOP or (self.peer == BARE_MODEL and on_a_gpu())) and self.value > 1:
            return "broken"  # A server does all that these do, and more.
        return "" if self.target is None else "met" if self.value >= self.target else "missed"


def ratios(results: Results) -> Iterator[Ratio]:
    for figure, peers, target, server in TARGETS:
        if (found := results.get(figure, {})).keys() >= {server, *peers}:
            power = 1 if figure.endswith("/s") else -1  # Of anything but a rate, less is better.
            value, peer = min((_median_ratio(found[server], found[peer]) ** power, peer) for peer in peers)
            label = figure.rpartition(",")[0] + server.removeprefix(RELIGHT)
            yield Ratio(label, peer, value, target)


def _median_ratio(ours: list[float], theirs: list[float]) -> float:
    """Of measurements that were next to each other in time."""
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=False))


def tables(results: Results) -> Iterator[str]:
    """The lines of two Markdown tables."""
    yield "| Figure | Server | Median | Range |\n|---|---|--:|--:|"
    for figure, servers in results.items():
        for index, (server, values) in enumerate(servers.items()):
            median, low, high = map(_number, (statistics.median(values), min(values), max(values)))
            yield f"| {'' if index else figure} | {server} | {median} | {low}-{high} |"
    yield "\n| Figure | Against | Times better | Target | |\n|---|---|--:|--:|---|"
    for each in ratios(results):
        yield f"| {each.label} | {each.peer} | {each.value:.2f} | {each.target or ''} | {each.verdict} |"


def chart(results: Results) -> str:
    """An SVG with a bar for each ratio that has a target, and a mark at that."""
    bars = [each for each in ratios(results) if each.target and each.verdict != "broken"]
    left, width, row = 400, 300, 24
    scale = width / max((max(bar.value, bar.target) for bar in bars), default=1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{row * len(bars) + 44}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20" font-weight="bold">Times better; the black mark is the target</text>',
    ]
    for index, (label, peer, value, target) in enumerate(bars):
        y, colour = 34 + row * index, "#e8772e" if value >= target else "#a8a8a8"
        end = left + max(value, target) * scale
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(f"{label} vs {peer}")}</text>',
            f'<rect x="{left}" y="{y}" width="{value * scale:.1f}" height="18" fill="{colour}"/>',
            f'<rect x="{left + target * scale - 1:.1f}" y="{y - 2}" width="2" height="22"/>',
            f'<text x="{end + 6:.1f}" y="{y + 13}">{value:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4f}" if 0.97 < value < 1 else f"{value:.3g}"
