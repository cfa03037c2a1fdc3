"""Turn a finished run's rows into Parquet. They are read twice, since the last may change a column's type."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from app.archives.unpack import Checkpoint
from app.files import values
from app.files.columns import ColumnType
from app.files.inputs.parquet import Parquet
from app.files.inputs.table import Table
from workers.formats import codec

GROUP_ROWS, GROUP_BYTES = 16_384, 8 * 2**20  # Of JSON, which takes several times as much as objects.


def convert(
    rows: Path, target: Path, table: Table, kept: dict[str, str], checkpoint: Checkpoint
) -> list[str]:
    """`kept` has each carried column's name in the output. Returns the columns that hold JSON as text."""
    # A Parquet input's own columns are copied, so that they keep their types.
    copied = _Copier(table, kept) if isinstance(table, Parquet) and kept else None
    inferred = {name: ColumnType() for name in [*([] if copied else kept.values()), "output"]}
    for group in _groups(rows, checkpoint):
        for name, column in inferred.items():
            for row in group:
                column.add(_value(row, name, decode=True))
    types = {name: column.arrow() for name, column in inferred.items()}
    fields = [(name, pa.string() if kind is None else kind) for name, kind in types.items()]
    schema = pa.schema(
        [("index", pa.int64()), *(copied.fields if copied else ()), *fields, ("error", pa.string())]
    )
    # A dictionary of a vector's numbers would only cost time.
    with pq.ParquetWriter(target, schema, use_dictionary=["error", *kept.values()]) as writer:
        for group in _groups(rows, checkpoint):
            arrays = [[row["index"] for row in group], *(copied.take(len(group)) if copied else ())]
            for name, kind in types.items():
                if kind is None:
                    found = (_value(row, name, decode=False) for row in group)
                    arrays.append([None if each is None else codec.compact(each).decode() for each in found])
                else:
                    arrays.append(pa.array([_value(row, name, decode=True) for row in group], kind))
            writer.write_table(pa.table([*arrays, [row.get("error") for row in group]], schema=schema))
    return [name for name, kind in types.items() if kind is None]


def _value(row: dict[str, Any], name: str, *, decode: bool) -> Any:
    if name != "output":
        return row["kept"][name] if "kept" in row else None
    if "bytes" in row:
        return values.bytes_in(row["bytes"]) if decode else row["bytes"]
    return row.get("output")


def _groups(rows: Path, checkpoint: Checkpoint) -> Iterator[list[dict[str, Any]]]:
    group, size = [], 0
    with rows.open("rb") as file:
        for line in file:
            group.append(codec.loads(line))
            if (size := size + len(line)) >= GROUP_BYTES or len(group) == GROUP_ROWS:
                checkpoint()
                yield group
                group, size = [], 0
    if group:
        yield group


class _Copier:
    def __init__(self, table: Parquet, kept: dict[str, str]) -> None:
        self.fields = [table.schema.field(name).with_name(shown) for name, shown in kept.items()]
        self._names = list(kept)
        self._batches = table.batches(self._names)
        self._rest: list[Any] = []

    def take(self, count: int) -> list[Any]:
        """Each column's next values."""
        while sum(map(len, self._rest)) < count:
            self._rest.append(next(self._batches))
        table = pa.Table.from_batches(self._rest)
        self._rest = table.slice(count).to_batches()
        return [table.slice(0, count).column(name) for name in self._names]
