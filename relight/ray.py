"""A relight model as a step of Ray Data.

dataset.map_batches(Predictor, fn_constructor_args=["hf:ORG/NAME"], batch_size=1024)
"""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import anyio.from_thread
import pyarrow as pa

from app.config.load import load_settings
from app.config.settings import ModelSettings
from app.files import values
from app.files.columns import ColumnType
from app.files.errors import Refused, RunError
from app.files.inputs.parquet import rows_of
from app.files.inputs.table import Row
from app.files.local import LocalModel
from app.files.requests import Requests, Selection
from app.files.scoring import Scored, Scorer, sole_error
from workers.formats import codec
from workers.logs import log

__all__ = ["Predictor", "RunError"]


class Predictor:
    """Runs `target` in each of Ray's actors, and adds the columns `output` and `error` to each batch.

    `columns` and `parameters` are `relight run`'s `--column` and `--param`, and `options` are the model's
    settings. With `as_json`, each output is its JSON as text, for outputs that have no one type. Raises
    RunError if the model does not load, or does not take the dataset's columns.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        columns: str | Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
        as_json: bool = False,
        **options: Any,
    ) -> None:
        self._columns, self._as_json = [columns] if isinstance(columns, str) else columns, as_json
        self._parameters = {
            name: value if isinstance(value, str) else values.for_request(value).decode()
            for name, value in (parameters or {}).items()
        }
        self._model = model = LocalModel(load_settings(), _declared(os.fspath(target), options))
        stack = contextlib.ExitStack()
        self.close = weakref.finalize(self, stack.close)
        try:
            self._portal = portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(_loaded(model)))
        except BaseException:
            self.close()  # Not `with`, which would send the error through the portal's task group.
            raise
        for note in model.notes:
            log.warning("%s", note.replace("add --split-failed-batches", "pass split_failed_batches=True"))

    def __call__(self, batch: Any) -> Any:
        """It takes each of Ray's batch formats, and gives an Arrow table."""
        table = batch if isinstance(batch, pa.Table) else _as_arrow(batch)
        names = table.column_names
        if taken := {"output", "error"}.intersection(names):
            raise Refused(f"The dataset has a column {min(taken)!r} already. Rename it with rename_columns")
        # Every column stays in the dataset, so one that the model does not take is not lost.
        selection = Selection.parse(self._columns, names, self._parameters, names, names.__contains__)
        requests = Requests(selection, self._model.signature, "typed", names)
        scored = self._portal.call(self._score, requests, _rows(table))
        if requests.is_doubtful and scored and all(row.answer.status == 422 for row in scored):
            raise Refused(
                f"The model refuses the rows: {scored[0].answer.error}. It takes "
                f"{', '.join(self._model.signature.inputs)}; choose among {', '.join(names)} with `columns`"
            )
        errors = pa.array([row.answer.error or None for row in scored], pa.string())
        return table.append_column("output", self._outputs(scored)).append_column("error", errors)

    async def _score(self, requests: Requests, rows: list[Row]) -> list[Scored]:
        scored: list[Scored] = []
        await Scorer(self._model, requests, scored.extend).run(iter(rows))
        return scored

    def _outputs(self, scored: list[Scored]) -> Any:
        answers = [row.answer for row in scored]
        if self._as_json:
            return pa.array([None if each.error else each.output.decode() for each in answers], pa.string())
        outputs, column = [], ColumnType()
        for answer in answers:
            output = None if answer.error else codec.loads(answer.output)
            outputs.append(values.bytes_in(str(output)) if answer.is_binary else output)
            column.add(outputs[-1])
        if (kind := column.arrow()) is None:
            raise Refused("The model's outputs have no one type. Pass as_json=True to get each as JSON text")
        return pa.array(outputs, kind)


@contextlib.asynccontextmanager
async def _loaded(model: LocalModel) -> AsyncIterator[None]:
    with sole_error():
        async with model.running():
            await model.load()
            yield


def _declared(target: str, options: dict[str, Any]) -> ModelSettings:
    if target.partition(":")[0].endswith(".py"):
        return ModelSettings(handler=os.path.abspath(target), **options)
    return ModelSettings(url=os.path.abspath(target) if os.path.exists(target) else target, **options)


def _as_arrow(batch: Any) -> Any:
    from ray.data.block import BlockAccessor  # It knows how Ray stores tensors and ragged arrays.

    return BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()


def _rows(table: Any) -> list[Row]:
    """Arrow would flatten each of a column's tensors, so those are read as arrays."""
    rows = rows_of(table)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if isinstance(column.type, pa.BaseExtensionType) and "tensor" in column.type.extension_name:
            from ray.data.block import BlockAccessor

            for row, array in zip(rows, BlockAccessor.for_block(table).to_numpy(name), strict=True):
                row.value[name] = array
    return rows
