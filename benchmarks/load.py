"""Send requests: one, to check an answer, or a flood from wrk."""

import json
import subprocess
import tempfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Traffic:
    bodies: Sequence[bytes]
    content_type: str = "application/json"
    headers: Sequence[str] = ()  # More of them, for a flood.


@dataclass(frozen=True)
class Load:
    per_s: float  # Of successes.
    refused_per_s: float
    median_ms: float
    p99_ms: float


def ask(port: int, path: str, traffic: Traffic, index: int = 0) -> Any:
    url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": traffic.content_type}
    with _direct.open(urllib.request.Request(url, traffic.bodies[index], headers), timeout=120) as response:
        return json.load(response)


def get(port: int, path: str, key: str) -> Any:
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", headers={"Authorization": f"Bearer {key}"}
    )
    with _direct.open(request, timeout=120) as response:
        return json.load(response)


def flood(
    port: int,
    paths: Sequence[str],
    traffic: Traffic,
    connections: int,
    seconds: int,
    *,
    refusals: bool = False,
) -> Load:
    """Unless `refusals` are expected, a single failed request spoils the run."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(number)) for number in range(len(traffic.bodies) + 1)]
        for file, content in zip(files, ["\n".join(paths).encode(), *traffic.bodies], strict=True):
            file.write_bytes(content)
        script = Path(__file__).with_name("wrk.lua")
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=120s", f"--script={script}"]
        command += [f"--header={header}" for header in traffic.headers]
        command += [f"http://127.0.0.1:{port}", "--", traffic.content_type, *map(str, files)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    answered, duration_us, refused, broken, median_us, p99_us = map(int, output.splitlines()[-1].split())
    if broken or (refused and not refusals):
        raise RuntimeError(f"{refused} requests failed and {broken} connections broke:\n{output}")
    elapsed_s = duration_us / 1e6
    return Load((answered - refused) / elapsed_s, refused / elapsed_s, median_us / 1000, p99_us / 1000)
