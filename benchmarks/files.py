"""`relight run`: its rate on MiniLM beside a server under full load, and its memory as the rows grow.

The server and the command take turns, on the same texts and with the same converted model.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import inputs, load
from benchmarks.large import MINILM, TEXTS_A_REQUEST
from benchmarks.servers import CACHE, HERE, RELIGHT, Running, serving

CONNECTIONS = 256  # Enough for full batches of similar sizes, as a run has.
LIST_CONNECTIONS = CONNECTIONS // TEXTS_A_REQUEST
WARM_UP_S = 2
WARM_UP_ROWS = 6000  # A new worker often compares its engine with torch. The server has that behind it too.


@contextlib.contextmanager
def running(model: object, source: Path, target: Path, *options: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "app.cli.relight", "run", model, source, "-o", target, *options]
    environment = os.environ | {"RELIGHT_STATE_DIR": str(CACHE / "state")}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)), cwd=source.parent, env=environment, stdout=log, stderr=log
        )
        try:
            yield process
        except Exception:
            log.seek(0)
            print(f"relight run wrote:\n{log.read().decode()[-4000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()


def rate_of_a_run(source: Path, target: Path, seconds: int) -> float:
    """Rows that reach the disk each second, once the model has loaded and warmed up."""
    partial = target.with_name(f"{target.name}.partial")
    with running(f"hf:{MINILM}", source, target) as process:

        def next_write() -> tuple[float, int]:
            """Rows come in bursts, so time is counted from one burst to another."""
            size = partial.stat().st_size if partial.exists() else 0
            while not partial.exists() or partial.stat().st_size == size:
                if process.poll() is not None:
                    raise RuntimeError(f"The run ended early, with {process.returncode}")
                time.sleep(0.01)
            return time.monotonic(), partial.stat().st_size

        started, start = next_write()
        while partial.read_bytes().count(b"\n") < WARM_UP_ROWS:
            started, start = next_write()
        time.sleep(seconds)
        ended, end = next_write()
    rows = partial.read_bytes()[start:end]
    if b'"error"' in rows:
        raise RuntimeError(f"Rows have failed, in {partial}")
    return rows.count(b"\n") / (ended - started)


def rate_of_lists(server: Running, lists: load.Traffic, count: int) -> float:
    """Texts a second. A fixed set is timed, since too few of these requests end in some seconds to count."""
    count, started = max(count, LIST_CONNECTIONS), time.monotonic()
    ask = functools.partial(load.ask, server.port, server.path("embed"), lists)
    with ThreadPoolExecutor(LIST_CONNECTIONS) as threads:
        texts = sum(map(len, threads.map(ask, (n % len(lists.bodies) for n in range(count)))))
    return texts / (time.monotonic() - started)


def speed(folder: Path, turns: int, seconds: int) -> None:
    texts, lists = inputs.passages(), inputs.passage_lists(TEXTS_A_REQUEST)
    lines = [json.dumps({"text": text.decode()}) + "\n" for text in texts.bodies]
    with (source := folder / "texts.jsonl").open("w") as file:
        file.writelines(itertools.islice(itertools.cycle(lines), 500_000))
    table = {"embed": {"url": f"hf:{MINILM}"}}
    with serving(RELIGHT, table, queue=1000, state=CACHE / "state") as server:
        server.first_answer("embed", texts)
        server.wait_for_converter("embed", lists)
        server.flood("embed", texts, CONNECTIONS, WARM_UP_S)
        print(f"Fast paths: {server.optimizations('embed')['inUse']}", flush=True)
        measured = []
        for turn in range(turns):
            singly = server.flood("embed", texts, CONNECTIONS, seconds).per_s
            in_lists = rate_of_lists(server, lists, round(singly * seconds / TEXTS_A_REQUEST))
            measured.append((singly, in_lists, rate_of_a_run(source, folder / f"{turn}.jsonl", seconds)))
    print(f"MiniLM, relight run: {statistics.median(each[2] for each in measured):.0f} texts/s")
    for side, label in enumerate(["a text", f"{TEXTS_A_REQUEST} texts"]):
        ratios = [each[2] / each[side] for each in measured]
        served = statistics.median(each[side] for each in measured)
        print(
            f"MiniLM, served with {label} a request: {served:.0f} texts/s; the run is "
            f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def memory(folder: Path, rows: int, suffix: str) -> None:
    with (source := folder / f"in-{rows}.jsonl").open("w") as file:
        file.writelines(f"[{row}.0, 1.5, 2.5, 3.5]\n" for row in range(rows))
    options, own_mb, all_mb = ("--batch-size", "256", "--split-failed-batches"), 0.0, 0.0
    started = time.monotonic()
    with running(HERE / "handlers/linear.py", source, folder / f"out-{rows}{suffix}", *options) as process:
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # One of them has just ended.
                own_mb = max(own_mb, parent.memory_info().rss / 2**20)
                every = [parent, *parent.children(recursive=True)]
                all_mb = max(all_mb, sum(each.memory_full_info().pss for each in every) / 2**20)
            time.sleep(0.2)
        if process.returncode:
            raise RuntimeError(f"The run ended with {process.returncode}")
    print(
        f"{rows:,} rows to {suffix} in {time.monotonic() - started:.0f} s; peak memory: {all_mb:.0f} MB "
        f"of PSS for all its processes, {own_mb:.0f} MB resident for the command's own",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=12)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--output", choices=["jsonl", "parquet"], default="jsonl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "memory":
            speed(Path(folder), options.turns, options.seconds)
        for rows in options.rows if options.only != "speed" else ():
            memory(Path(folder), rows, f".{options.output}")


if __name__ == "__main__":
    main()
