"""One run over a file, from the checks before it to the finished output."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from anyio import from_thread, to_thread

from app.files.errors import Refused, Stopped
from app.files.inputs import Reading, open_table
from app.files.inputs.folder import NAME
from app.files.inputs.table import Row, Table
from app.files.local import LocalModel
from app.files.output import Identity, Output, is_of_a_run
from app.files.remote import RemoteModel
from app.files.requests import Requests, Selection
from app.files.scoring import DEFAULT_PATIENCE_S, Scored, Scorer, sole_error

FIRST_ROWS = 10  # If so many fail before any succeeds, the command is more likely to be wrong than they are.
SHOWN_ERRORS = 5


@dataclass(frozen=True, kw_only=True)
class Options:
    reading: Reading = field(default_factory=Reading)
    columns: Sequence[str] = ()
    keep: Sequence[str] = ()
    parameters: dict[str, str] = field(default_factory=dict)
    patience_s: float = DEFAULT_PATIENCE_S


class Run:
    """`tell` shows the user a note. Another thread may read the attributes, to show progress."""

    def __init__(
        self,
        model: LocalModel | RemoteModel,
        source: Path,
        target: Path,
        options: Options,
        tell: Callable[[str], None],
    ) -> None:
        self.output = Output(target)
        self.stage = f"Reading {source}"  # It is empty while rows are scored.
        self.total = self.resumed_at = 0
        self.was_finished = False  # Before this command.
        self._model, self._source, self._options, self._tell = model, source, options, tell
        self._real_source = source.resolve()
        self._printed_to = [os.fstat(fd) for fd in (1, 2)]
        self._errors_shown: set[str] = set()
        self._all_invalid = True

    @property
    def answered(self) -> int:
        """It grows more evenly than the rows that are written, since batches are sorted by size."""
        return self.output.totals.rows + (0 if self.stage else self._scorer.waiting)

    async def run(self) -> None:
        """Raises RunError."""
        if self._real_source in (self.output.path.resolve(), self.output.partial.resolve()):
            raise Refused(f"{self._source} is the input, so it cannot be the output too")
        check = from_thread.check_cancelled
        with sole_error(), self.output.locked():
            table, selection = await to_thread.run_sync(self._open_input)
            self.total = table.count
            identity: Identity = {
                "The input": {"its contents": table.digest},
                "The options": self._options_that_matter(selection),
            }
            self.output.compare(identity)  # A mistake here should not wait for a download.
            self.stage = "Opening the model"
            async with self._model.running():
                identity["The model"] = await self._model.identify(self._is_not_the_models)
                self.output.compare(identity)
                self.was_finished = await to_thread.run_sync(self.output.is_finished, check)
                if self.was_finished:
                    return
                await self._score(table, selection, identity)
            self.stage = f"Finishing {self.output.path}"
            await to_thread.run_sync(self._finish, table, selection)

    def _open_input(self) -> tuple[Table, Selection]:
        options = self._options
        table = open_table(self._source, options.reading, self._is_ours, from_thread.check_cancelled)
        keep = [NAME, *options.keep] if table.cells == "file" else options.keep
        return table, Selection.parse(
            options.columns, keep, options.parameters, table.columns, table.has_column
        )

    def _options_that_matter(self, selection: Selection) -> dict[str, object]:
        reading = {
            f"--{name.replace('_', '-')}": value for name, value in vars(self._options.reading).items()
        }
        return reading | {
            "--column": [selection.body, *selection.named.items()],
            "--keep": list(selection.kept),
            "--param": selection.parameters,
        }

    async def _score(self, table: Table, selection: Selection, identity: Identity) -> None:
        model, output = self._model, self.output
        self.stage = "Loading the model"
        await model.load()
        self._requests = requests = Requests(selection, model.signature, table.cells, table.columns)
        given = self._options.reading.decimal
        requests.decimal_mark = given or await to_thread.run_sync(
            table.decimal_mark, requests.numeric_columns
        )
        notes = [*table.notes, *requests.notes, *model.notes]
        notes += (
            ["Numbers are read with decimal commas."] if requests.decimal_mark == "," and not given else []
        )
        notes += [f"The column {old} is kept as {new}." for old, new in selection.kept.items() if old != new]
        for note in notes:
            self._tell(note)
        await to_thread.run_sync(output.resume, identity, from_thread.check_cancelled)
        self.resumed_at = output.totals.rows
        if self.resumed_at:
            self._tell(f"Going on after {self.resumed_at:,} of {self.total:,} rows.")
        self._scorer = Scorer(model, requests, self._deliver, self._options.patience_s)
        self.stage = ""
        await self._scorer.run(self._rows(table))

    def _rows(self, table: Table) -> Iterator[Row]:
        try:
            yield from table.rows(self.resumed_at)
        except OSError as error:
            raise Stopped(f"Cannot read {error.filename or self._source}: {error.strerror}") from None

    def _deliver(self, rows: list[Scored]) -> None:
        done, failed = self.output.totals
        self.output.write(rows)
        for index, row in enumerate(rows, done):
            if error := row.answer.error:
                failed += 1
                self._all_invalid &= row.answer.status == 422
                if failed == index + 1 == min(FIRST_ROWS, self.total):
                    self._on_first_rows_failed(error)
                if len(self._errors_shown) < SHOWN_ERRORS and error not in self._errors_shown:
                    self._errors_shown.add(error)
                    if not (self._requests.is_doubtful and self._all_invalid and failed == index + 1):
                        self._tell(f"Row {index} failed: {error:.500}")

    def _on_first_rows_failed(self, error: str) -> None:
        advice = self._requests.advice()
        if self._requests.is_doubtful and self._all_invalid:
            self.output.discard()
            raise Refused(f"The model refuses the rows: {error:.500}\n{advice}")
        self._tell(f"Every row has failed so far. {advice}".strip())

    def _finish(self, table: Table, selection: Selection) -> None:
        check = from_thread.check_cancelled
        try:
            is_same = self.output.totals.rows == table.count and table.current_digest() == table.digest
        except OSError as error:
            raise Stopped(f"Cannot read {error.filename or self._source}: {error.strerror}") from None
        if not is_same:
            raise Refused(
                f"{self._source} changed during the run. Delete {self.output.partial} to start again"
            )
        self.output.finish(
            partial(self._to_parquet, table, selection) if self.output.is_parquet else None, check
        )

    def _to_parquet(self, table: Table, selection: Selection, rows: Path, target: Path) -> None:
        from app.files.to_parquet import convert

        for name in convert(rows, target, table, selection.kept, from_thread.check_cancelled):
            self._tell(f"The values of {name} have no one type, so that column holds their JSON as text.")

    def _is_ours(self, file: Path) -> bool:
        """Whether it is a run's output, or where the shell sends what we print."""
        try:
            return is_of_a_run(file) or any(os.path.samestat(file.stat(), each) for each in self._printed_to)
        except OSError:
            return False

    def _is_not_the_models(self, file: Path) -> bool:
        return self._is_ours(file) or (
            file.resolve().is_relative_to(self._real_source) and not file.name.endswith(".py")
        )
