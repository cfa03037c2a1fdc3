"""Parquet, read a few rows at a time. It needs the `parquet` extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from app.archives.unpack import Checkpoint
from app.files.errors import Refused
from app.files.inputs.table import Row, Table

BATCH_BYTES = 8 * 2**20
MAX_BATCH_ROWS = 1024


class Parquet(Table):
    cells = "typed"

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        super().__init__(path, checkpoint)
        try:
            with pq.ParquetFile(path) as file:
                self.schema, self.count = file.schema_arrow, file.metadata.num_rows
        except pa.ArrowException as error:
            raise Refused(f"{path} cannot be read as Parquet: {error}") from None
        if len(set(self.schema.names)) < len(self.schema.names):
            raise Refused(f"{path} has two columns of one name. Give each a name of its own")
        # pandas saves the row labels of a table that was filtered or sorted, and nobody thinks of them.
        self.columns = [name for name in self.schema.names if not name.startswith("__index_level_")]

    def has_column(self, name: str) -> bool:
        return name in self.schema.names

    def rows(self, start: int = 0) -> Iterator[Row]:
        for batch in self.batches():
            if start < len(batch):
                yield from rows_of(batch.slice(start))
            start = max(start - len(batch), 0)

    def batches(self, columns: list[str] | None = None) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                for number in range(file.num_row_groups):
                    group = file.metadata.row_group(number)
                    fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                    size = min(max(fitting, 1), MAX_BATCH_ROWS)
                    yield from file.iter_batches(size, [number], columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise Refused(f"{self.path} cannot be read as Parquet: {error}") from None


def rows_of(batch: Any) -> list[Row]:
    """A value that Python cannot hold, such as a date after the year 9999, fails only its row."""
    try:
        return list(map(Row, batch.to_pylist(maps_as_pydicts="strict")))
    except (ValueError, OverflowError, KeyError, TypeError) as error:
        if len(batch) == 1:
            return [Row({}, error=f"A value of this row cannot be read: {error}")]
        return rows_of(batch.slice(0, len(batch) // 2)) + rows_of(batch.slice(len(batch) // 2))
