"""`relight bench`."""

import dataclasses
import functools
import itertools
import json
import math
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tomli_w
import typer
from rich.table import Table
from typer import Argument, Option

from app.cli import targets as shared
from app.cli.output.terminal import console, fail, plain, row
from app.config.settings import Settings
from app.registry.limits import MAX_WORKERS

if TYPE_CHECKING:
    from app.cli.bench.trials import Trial

MAX_BATCH_SIZE = 4096
FEW_REQUESTS = 100  # With fewer, a 95th percentile rests on a handful.


@shared.with_model_flags
def bench(
    target: Annotated[str, Argument(help=shared.TARGET_HELP, metavar="TARGET")],
    sample: Annotated[
        Path,
        Option("--sample", "-s", exists=True, dir_okay=False, help="A request's body, as clients send it."),
    ],
    batch_size: Annotated[str, Option(help="The batch sizes to try.", metavar="N,N")] = "1,8,32",
    workers: Annotated[str, Option(help="The numbers of workers to try.", metavar="N,N")] = "1,2",
    max_p95: Annotated[
        str | None, Option(help="A limit on the 95th percentile, such as 200ms or 1.5s.", metavar="TIME")
    ] = None,
    seconds: Annotated[float, Option(min=0.1, max=3600, help="The length of each measurement.")] = 5,
    clients: Annotated[
        int | None, Option(min=1, max=512, help="Always this many at once.", metavar="N")
    ] = None,
    config: shared.Config = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    **options: Any,
) -> None:
    """Find the batch size and workers that serve a model best. Exits with 1 if none will do."""
    sizes = _numbers("--batch-size", batch_size, MAX_BATCH_SIZE)
    counts = _numbers("--workers", workers, MAX_WORKERS)
    limit_ms = _milliseconds(max_p95)
    settings = shared.settings_for([target], config, options)
    if len(settings.models) != 1:
        fail("The target must be one model, and not a workflow", 2)
    if sample.stat().st_size > settings.max_request_size:
        fail(f"{sample} is larger than max_request_size ({settings.max_request_size} bytes)", 2)

    from app.cli.bench.trials import Bench, best_of

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding stops the trial's server.
    plan, trials = Bench(settings, sample, seconds, limit_ms, clients), list["Trial"]()
    for count, size in itertools.product(counts, sizes):
        title = f"[{len(trials) + 1}/{len(sizes) * len(counts)}] batch size {size}, workers {count}"
        trials.append(plan.run(size, count, functools.partial(_progress, title)))
        if trials[-1].error:
            _progress(title, trials[-1].error)
            if len(trials) == 1:  # What fails at the smallest will fail at the rest.
                break
    best = best_of(trials)
    measured = [trial.p95_ms for trial in trials if not trial.error]
    toml = _toml(settings, best) if best else None
    if as_json:
        found = {"trials": list(map(dataclasses.asdict, trials)), "best": best and dataclasses.asdict(best)}
        typer.echo(json.dumps(found | {"toml": toml}, indent=2))
    elif measured:
        _show(trials, best, toml)
    if not measured:
        fail("Nothing was measured")
    if best is None:
        fail(f"The lowest p95 was {min(measured):.3g} ms, above {max_p95}")


def _numbers(flag: str, text: str, most: int) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"\d{1,9}", word) and 1 <= int(word) <= most for word in words):
        fail(f"{flag} takes numbers from 1 to {most}, such as 1,2,4", 2)
    return sorted(set(map(int, words)))


def _milliseconds(text: str | None) -> float:
    if text is None:
        return math.inf
    if not (match := re.fullmatch(r"(\d*\.?\d+) *(ms|s)", text.strip())):
        fail("--max-p95 takes a time with its unit, such as 200ms or 1.5s", 2)
    return float(match[1]) * (1000 if match[2] == "s" else 1)


def _progress(title: str, news: str) -> None:
    console(stderr=True).print(plain(f"{title}: {news}", "dim"))


def _toml(settings: Settings, best: "Trial") -> str:
    table = settings.models[0].model_dump(mode="json", exclude_defaults=True)
    table |= {"batch_size": best.batch_size, "min_workers": best.workers}
    if best.clients > settings.job_queue_size:
        table["job_queue_size"] = best.clients
    config = table.pop("config", None)
    config_table = tomli_w.dumps({"models": {"config": config}}) if config else ""
    return f"[[models]]\n{tomli_w.dumps(table)}{config_table}"


def _show(trials: list["Trial"], best: "Trial | None", toml: str | None) -> None:
    out, table = console(), Table(box=None, pad_edge=False)
    for title in "BATCH", "WORKERS", "CLIENTS", "REQ/S", "P50 MS", "P95 MS", "MEAN BATCH", "MB", "":
        table.add_column(title, justify="right" if title else "left", no_wrap=True)
    for each in trials:
        figures = each.clients, each.requests_per_s, each.p50_ms, each.p95_ms, each.mean_batch, each.memory_mb
        note = "failed" if each.error else "best" if each is best else "" if each.within_limit else "too slow"
        cells = ("" if each.error else _figure(value) for value in figures)
        style = "bold" if each is best else ""
        table.add_row(str(each.batch_size), str(each.workers), *cells, note, style=style)
    out.print()
    out.print(table, soft_wrap=False)
    if best is None:
        return
    out.print("\nWhere a request's time goes in the best", style="bold")
    for name, value in best.time_ms.items():
        out.print(plain(f"  {name:<18}{value:9.2f} ms {value / sum(best.time_ms.values()):4.0%}"))
    if best.requests < FEW_REQUESTS:
        out.print(row("note", f"only {best.requests} requests were measured; raise --seconds", "yellow"))
    out.print("\nFor config.toml\n", style="bold")
    typer.echo(toml, nl=False)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
