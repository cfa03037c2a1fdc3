"""How far `fast` moves a hub model's answers to your own inputs, through real servers.

The inputs are a folder of pictures, or a file with a text on each line. The first half is sent until the fast
paths have settled. The second half, which they have not seen, is compared with `optimize = "off"`.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import load
from benchmarks.servers import RELIGHT, serving


def read(path: Path) -> load.Traffic:
    if path.is_dir():
        return load.Traffic(
            [each.read_bytes() for each in sorted(path.iterdir())], "application/octet-stream"
        )
    lines = filter(None, path.read_text().splitlines())
    return load.Traffic([json.dumps({"inputs": each}).encode() for each in lines])


def answers(repository: str, level: str, traffic: load.Traffic) -> list[Any]:
    half = len(traffic.bodies) // 2
    with serving(RELIGHT, {"model": {"url": f"hf:{repository}", "optimize": level}}) as server:
        server.first_answer("model", traffic)
        for index in range(0 if level == "off" else half):
            load.ask(server.port, server.path("model"), traffic, index)
            server.wait_for_converter("model", traffic, index)
        started, indices = time.monotonic(), range(half, len(traffic.bodies))
        found = [load.ask(server.port, server.path("model"), traffic, index) for index in indices]
        print(
            f"{level}: {len(found) / (time.monotonic() - started):.1f} req/s, {server.optimizations('model')}"
        )
        return found


def difference(found: list[Any], expected: list[Any]) -> str:
    if isinstance(expected[0], list):
        one, other = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (found, expected))
        cosines = (one * other).sum(axis=1)
        return f"Cosines of {len(cosines)}: {cosines.min():.4f} at least, and {cosines.mean():.4f} on average"
    same = sum(_verdict(one) == _verdict(other) for one, other in zip(found, expected, strict=True))
    return f"{same} of {len(found)} have the same top class or text"


def _verdict(answer: dict[str, Any]) -> str:
    """The text that it wrote, or its best label."""
    name, value = next(iter(answer.items()))
    return value if isinstance(value, str) else name


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("repository", help="a model that embeds, classifies, summarises or translates")
    parser.add_argument("inputs", type=Path)
    options = parser.parse_args()
    traffic = read(options.inputs)
    print(difference(*(answers(options.repository, level, traffic) for level in ("fast", "off"))))


if __name__ == "__main__":
    main()
