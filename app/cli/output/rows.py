"""How far a run has come, and how long the rest will take."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from app.cli.output.terminal import plain
from app.files.run import Run
from app.sources import progress

FIRST_LINE_S, LINE_EVERY_S = 2, 10  # Where standard error is not a terminal.
RATE_OVER_S = 60


class Pace:
    """The rate of the last minute, since a fast path may take over in the middle of a run."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque()

    def describe(self, now: float, done: int, failed: int, total: int) -> str:
        self._seen.append((now, done))
        while len(self._seen) > 2 and now - self._seen[1][0] > RATE_OVER_S and self._seen[1][1] < done:
            self._seen.popleft()
        then, earlier = self._seen[0]
        text = f"{done:,} of {total:,} rows ({100 * done // max(total, 1)}%), {failed:,} failed"
        if done <= earlier or now == then:
            return text
        rate = (done - earlier) / (now - then)
        return f"{text}, {rate:,.{0 if rate >= 10 else 2}f} rows/s, {duration((total - done) / rate)} left"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextlib.contextmanager
def showing_rows(run: Run, console: Console) -> Iterator[None]:
    """A bar on a terminal, and anywhere else a line now and then."""
    pace, spinner, ended = Pace(), Spinner("dots", style="cyan"), threading.Event()

    def status() -> str:
        for transfer in list(progress.transfers):
            return f"Downloading {transfer.label}: {transfer.amount}"
        return run.stage or pace.describe(time.monotonic(), run.answered, run.output.totals.failed, run.total)

    def draw() -> RenderableType:
        table = Table.grid(padding=(0, 1))
        table.add_row(spinner if run.stage else ProgressBar(run.total, run.answered, 16), plain(status()))
        return table

    def print_lines() -> None:
        due, shown = 0.0, ""
        while not ended.wait(0.25):
            text, now = status(), time.monotonic()
            if run.stage or not due:
                due = now + FIRST_LINE_S
            if text != shown if run.stage and not progress.transfers else now >= due:
                console.print(plain(shown := text))
                due = now + LINE_EVERY_S

    if console.is_interactive:
        with Live(
            get_renderable=draw, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
        ):
            yield
        return
    (printer := threading.Thread(target=print_lines, name="progress")).start()
    try:
        yield
    finally:
        ended.set()
        printer.join()
