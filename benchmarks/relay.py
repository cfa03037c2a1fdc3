"""llama.cpp's server through relight, as a share of the same server called directly.

Both stay up and take turns, with the same prompts, and with new ones in each turn.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.generation import NEW_TOKENS, complete, workload
from benchmarks.servers import RELIGHT, Running, free_port, serving

CLIENTS = (1, 16)
CONTEXT_PER_CLIENT = 2048


class Turn(NamedTuple):
    tokens: int
    seconds: float

    @property
    def per_s(self) -> float:
        return self.tokens / self.seconds


@contextlib.contextmanager
def client_of(port: int) -> Iterator[httpx.Client]:
    """It is yielded once the model answers."""
    url, limits = f"http://127.0.0.1:{port}/v1", httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(base_url=url, timeout=600, trust_env=False, limits=limits) as client:
        deadline = time.monotonic() + 120
        while True:
            try:
                complete(client, "model", "Hello", 2)
                break
            except httpx.HTTPError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield client


def take_turn(client: httpx.Client, clients: int, seed: int) -> Turn:
    requests, started = workload(max(2 * clients, len(NEW_TOKENS)), seed), time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        answers = list(threads.map(lambda asked: complete(client, "model", *asked), requests))
    return Turn(sum(answer.tokens for answer in answers), time.monotonic() - started)


def own_cpu_s(server: Running, program: str) -> float:
    """Of all relight's processes, without the engine."""
    ours: list[psutil.Process] = [each for each in server.processes() if each.cmdline()[0] != program]
    return sum(sum(each.cpu_times()[:2]) for each in ours)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.relay", description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--llama-server", default="llama-server", metavar="PROGRAM")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if not (found := shutil.which(options.llama_server)):
        parser.error(f"there is no program {options.llama_server}")
    program, port = str(Path(found).absolute()), free_port()
    command = [program, "--model", str(options.gguf.absolute()), "--parallel", str(max(CLIENTS))]
    command += ["--ctx-size", str(max(CLIENTS) * CONTEXT_PER_CLIENT)]
    with contextlib.ExitStack() as stack:
        alone = subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL)
        stack.enter_context(alone)
        stack.callback(alone.kill)
        table = {"command": [*command, "--host", "{socket}"]}
        server = stack.enter_context(serving(RELIGHT, {"model": table}))
        direct, relayed = (stack.enter_context(client_of(each)) for each in (port, server.port))
        for clients in CLIENTS:
            pairs, cpu_s = [], 0.0
            for turn in range(options.turns):
                seed = 1000 * clients + turn
                directly = take_turn(direct, clients, seed)
                cpu_s -= own_cpu_s(server, program)
                pairs.append((take_turn(relayed, clients, seed), directly))
                cpu_s += own_cpu_s(server, program)
            ours, theirs = (statistics.median(pair[side].per_s for pair in pairs) for side in (0, 1))
            shares = [through.per_s / directly.per_s for through, directly in pairs]
            token_us = 1e6 * cpu_s / sum(through.tokens for through, _ in pairs)
            print(
                f"Clients: {clients}; tokens/s: {ours:.1f} through relight, {theirs:.1f} directly; "
                f"a share of {statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f}); "
                f"relight's own CPU time: {token_us:.0f} µs a token",
                flush=True,
            )


if __name__ == "__main__":
    main()
