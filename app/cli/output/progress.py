"""A line at the foot of a terminal, saying what is being downloaded or loaded."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from app.cli.output.terminal import plain
from app.sources import progress


@contextlib.contextmanager
def showing_progress(loading: Callable[[], Sequence[str]], stream: TextIO) -> Iterator[None]:
    """`loading` names the models that are, and is called from another thread. A pipe gets only the log."""
    console = Console(file=stream)
    if not console.is_interactive:
        yield
        return
    started, spinner = time.monotonic(), Spinner("dots", style="cyan")

    def draw() -> RenderableType:
        table = Table.grid(padding=(0, 1))
        for transfer in list(progress.transfers):
            bar = ProgressBar(transfer.total or None, transfer.done, width=24)
            table.add_row(spinner, plain(f"Downloading {transfer.label}"), bar, transfer.amount)
        if not table.rows:
            names = ", ".join(loading()) or "the models"
            table.add_row(spinner, plain(f"Loading {names}"), f"{time.monotonic() - started:.0f} s")
        return table

    live = Live(
        get_renderable=draw, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    with live, _log_above(console):
        yield


@contextlib.contextmanager
def _log_above(console: Console) -> Iterator[None]:
    """Send the log through the console, which moves the status out of each line's way."""
    root = logging.getLogger()
    output = root.handlers[0]
    named = [logger for logger in root.manager.loggerDict.values() if isinstance(logger, logging.Logger)]
    loggers = [logger for logger in (root, *named) if output in logger.handlers]

    class Above(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(Text(output.format(record)), soft_wrap=True)

    def swap(old: logging.Handler, new: logging.Handler) -> None:
        for logger in loggers:
            logger.handlers = [new if handler is old else handler for handler in logger.handlers]

    swap(output, above := Above(output.level))
    try:
        yield
    finally:
        swap(above, output)
