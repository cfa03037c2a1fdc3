"""Medians, ratios against the targets, and a chart of them."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple
from xml.sax.saxutils import escape

from benchmarks.servers import IN_PROCESS, LITSERVE, MOSEC, ONE_THREAD, RELIGHT, TORCHSERVE
from benchmarks.workloads import BARE_LOOP

Results = dict[str, dict[str, list[float]]]  # By figure, then by server: one value for each round.


class Target(NamedTuple):
    figure: str
    peers: tuple[str, ...]  # The best of them counts.
    ratio: float  # How many times better we mean to be.
    server: str = RELIGHT


TARGETS = [
    Target("Echo, req/s", (TORCHSERVE,), 4),
    Target("Echo, req/s", (MOSEC,), 1),
    Target("Echo, req/s", (TORCHSERVE,), 2, IN_PROCESS),
    Target("MLP, req/s", (TORCHSERVE,), 2.5),
    Target("MLP, req/s", (MOSEC,), 1),
    Target("MLP, req/s", (TORCHSERVE,), 2, IN_PROCESS),
    Target("MLP for one client, median ms", (TORCHSERVE, MOSEC, LITSERVE), 5),
    Target("MLP for one client, median ms", (TORCHSERVE,), 2, IN_PROCESS),
    Target("DistilBERT, req/s", (TORCHSERVE,), 1.5),
    Target("ResNet-18, req/s", (TORCHSERVE,), 3),
    Target("ResNet-18, req/s", (ONE_THREAD,), 1.15),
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
    target: float


def ratios(results: Results) -> Iterator[Ratio]:
    for figure, peers, target, server in TARGETS:
        medians = {name: statistics.median(values) for name, values in results.get(figure, {}).items()}
        if medians.keys() >= {server, *peers}:
            power = 1 if figure.endswith("/s") else -1  # Of anything but a rate, less is better.
            value, peer = min(((medians[server] / medians[peer]) ** power, peer) for peer in peers)
            label = figure.rpartition(",")[0] + (", process worker" if server == IN_PROCESS else "")
            yield Ratio(label, peer, value, target)


def tables(results: Results) -> Iterator[str]:
    """The lines of two Markdown tables."""
    yield "| Figure | Server | Median | Range |\n|---|---|--:|--:|"
    for figure, servers in results.items():
        for index, (server, values) in enumerate(servers.items()):
            median, low, high = map(_number, (statistics.median(values), min(values), max(values)))
            yield f"| {'' if index else figure} | {server} | {median} | {low}-{high} |"
    yield "\n| Figure | Against | Times better | Target | |\n|---|---|--:|--:|---|"
    for label, peer, value, target in ratios(results):
        yield f"| {label} | {peer} | {value:.2f} | {target:g} | {'met' if value >= target else 'missed'} |"


def chart(results: Results) -> str:
    """An SVG with a bar for each ratio and a mark at its target."""
    bars = list(ratios(results))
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
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
