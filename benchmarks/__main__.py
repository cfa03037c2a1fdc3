"""Measure relight and its peers in turn, and print medians and ratios. Needs Linux, wrk and Java."""

import argparse
import json
import os
import shutil
import sys

from benchmarks import report
from benchmarks.servers import CACHE, TORCHSERVE, install_peers
from benchmarks.turns import interleaved
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=6, help="of one measurement")
    parser.add_argument("--only", default="", help="only the servers whose names start with this")
    parser.add_argument("--no-torchserve", action="store_true", help="for a machine without Java")
    parser.add_argument("--resume", action="store_true", help="add these rounds to the last run's")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    programs = ("wrk",) if options.no_torchserve else ("wrk", "java")
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"install {' and '.join(missing)} first")
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    install_peers()
    saved = CACHE / "results.json"
    results: report.Results = json.loads(saved.read_text()) if options.resume and saved.exists() else {}
    for workload in (WORKLOADS[name] for name in options.workloads or WORKLOADS):
        servers = [server for server in workload.servers if server.startswith(options.only)]
        servers = [each for each in servers if not (options.no_torchserve and each.startswith(TORCHSERVE))]
        # Servers take turns within each round, so that a slow minute of the machine falls on them all.
        groups = [servers] if workload.together else [[server] for server in servers]
        for group in groups * options.rounds:
            runs = {server: workload.run(server, options.seconds) for server in group}
            for server, figure, value in interleaved(runs):
                results.setdefault(figure, {}).setdefault(server, []).append(value)
                print(f"{figure}: {value:.2f} for {server}", file=sys.stderr)
                saved.write_text(json.dumps(results, indent=2))
    print(*report.tables(results), sep="\n")
    (CACHE / "chart.svg").write_text(report.chart(results))
    print(f"\nThe chart is {CACHE / 'chart.svg'}")


if __name__ == "__main__":
    main()
