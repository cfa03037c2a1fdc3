"""A shared machine's speed drifts within seconds, so some workloads keep all their servers up at once."""

from collections.abc import Callable, Iterator, Mapping

Figures = Iterator[tuple[str, float]]

TURNS = 3
READY = ("", 0.0)  # What a workload yields once its server is warm, to let the others start.


def in_turns(figure: str, measure: Callable[[], float]) -> Figures:
    for _ in range(TURNS):
        yield figure, measure()


def interleaved(runs: Mapping[str, Figures]) -> Iterator[tuple[str, str, float]]:
    """One measurement of each server, and then the next. Gives the server, the figure and its value."""
    waiting = dict(runs)
    try:
        while waiting:
            for server, run in list(waiting.items()):
                if (measured := next(run, None)) is None:
                    del waiting[server]
                elif measured is not READY:
                    yield server, *measured
    finally:
        for run in waiting.values():
            run.close()
