"""From a row to the request that a model gets, and to the values that are carried into the output."""

import mimetypes
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from shlex import quote
from typing import Any, NamedTuple

from app.files import values
from app.files.errors import Refused
from app.files.inputs.folder import CONTENTS, NAME
from app.files.inputs.numbers import with_point
from app.files.inputs.table import MAX_ROW_BYTES, TOO_LARGE, Cells, Row
from app.files.signature import Signature
from workers.formats import codec
from workers.handling.native.results import BINARY
from workers.messages import Field

RESERVED = ("index", "output", "error")
FORM = "multipart/form-data"
_FOR_TASKS = ("inputs", "parameters")  # A typed handler opens these, though it has no such inputs.
_MAX_NAMED = 12


class Body(NamedTuple):
    """A request as a client would send it."""

    fields: list[Field]  # With any type but a form's, there is one.
    content_type: str
    query: Sequence[Field] = ()

    @property
    def size(self) -> int:
        return sum(len(each.data) for each in self.fields)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The user's choice of columns."""

    body: str | None = None  # The one column whose value is the request.
    named: dict[str, str] = field(default_factory=dict)  # Or the column for each input. Neither means all.
    kept: dict[str, str] = field(default_factory=dict)  # Each column's name in the output.
    parameters: dict[str, str] = field(default_factory=dict)  # Inputs that are the same for every row.

    @classmethod
    def parse(
        cls,
        columns: Sequence[str],
        keep: Sequence[str],
        parameters: Mapping[str, str],
        known: Sequence[str],
        has_column: Callable[[str], bool],
    ) -> "Selection":
        """Each of `columns` is `COLUMN` or `INPUT=COLUMN`. Commas separate several. Raises Refused."""

        def separate(texts: Sequence[str]) -> list[str]:
            return [part for text in texts for part in ([text] if text in known else text.split(","))]

        def checked(name: str) -> str:
            if not has_column(name):
                has = f"its columns are {_listed(known)}" if known else "its rows are not JSON objects"
                raise Refused(f"The input has no column {name!r}; {has}")
            return name

        named: dict[str, str] = {}
        for text in (chosen := separate(columns)):
            name, _, column = (text, "", text) if text in known or "=" not in text else text.partition("=")
            if named.setdefault(name, checked(column)) != column:
                raise Refused(f"Both {named[name]!r} and {column!r} are chosen for the input {name!r}")
        kept = {checked(name): name for name in separate(keep)}
        for name in kept.keys() & RESERVED:
            while kept[name] == name or kept[name] in kept:
                kept[name] = f"input_{kept[name]}"
        if len(chosen) == 1 and chosen[0] in named:
            return cls(body=chosen[0], kept=kept, parameters=dict(parameters))
        return cls(named=named, kept=kept, parameters=dict(parameters))


class Requests:
    """Makes each row's request. Creating it raises Refused."""

    def __init__(
        self, selection: Selection, signature: Signature, cells: Cells, columns: Sequence[str]
    ) -> None:
        self.notes: list[str] = []
        self.decimal_mark = "."
        self._selection, self._signature, self._cells, self._columns = selection, signature, cells, columns
        self._query = [Field(name, text.encode()) for name, text in selection.parameters.items()]
        self._body, self._named = selection.body, dict(selection.named)
        self._renamed: dict[str, str] = {}  # Where all columns are sent: the input for one of them.
        self._left_out: Collection[str] = ()
        self._by_name = bool(signature.inputs)  # Whether the model converts each value by its annotation.
        self.is_doubtful = False  # Whether the columns seem not to fit the model's inputs.
        if cells == "file" and (self._body or self._named):
            raise Refused("--column does not go with a folder, where each file is a request's body")
        if self._query and not signature.inputs:
            raise Refused("--param needs a handler with type hints, or a hub model")
        if signature.inputs and cells != "file":
            self._fit()

    @property
    def numeric_columns(self) -> list[str]:
        sent = self._named or {self._renamed.get(name, name): name for name in self._columns}
        return [column for name, column in sent.items() if self._by_name and self._signature.is_numeric(name)]

    def advice(self) -> str:
        """What to change if the model refuses every row."""
        inputs, columns = list(self._signature.inputs), self._columns
        if self._cells == "file" or not columns:
            return ""
        unknown = [name for name in columns if name not in inputs]
        if not inputs:
            if self._body or self._named:
                return ""
            return (
                "The handler gets each row as a JSON object. To send one column's value alone, add "
                f"--column {quote(_likeliest(columns))}"
            )
        if not self.is_doubtful:
            return ""
        missing = self._missing([name for name in columns if name in inputs])
        options = [f"--column {quote(name)}" for name in columns if name in inputs and missing]
        if len(missing) == 1 and unknown and not options:
            unknown.remove(chosen := _likeliest(unknown))
            options = [f"--column {quote(chosen)}"]
        else:
            options += [f"--column {name}=COLUMN" for name in missing]
        options += [f"--keep {quote(','.join(unknown))}"] if unknown and len(unknown) <= _MAX_NAMED else []
        return (
            f"The model takes {_listed(inputs)}, and the input has the columns {_listed(columns)}. Choose "
            "what is sent with --column, and what is only carried along with --keep"
            + (f", as in: {' '.join(options)}" if options else "")
        )

    def kept(self, row: Row) -> dict[str, Any]:
        if not (kept := self._selection.kept):
            return {}
        found = row.value if isinstance(row.value, dict) else {}
        if row.line and any(isinstance(found.get(name), float | list | dict) for name in kept):
            found = values.exactly(row.line, keep_nan=False)
        return {shown: found.get(name) for name, shown in kept.items()}

    def body(self, row: Row) -> Body:
        """Raises ValueError with the reason why the row cannot be sent."""
        if row.error:
            raise ValueError(row.error)
        if (
            body := self._file(row.value) if self._cells == "file" else self._chosen(row)
        ).size > MAX_ROW_BYTES:
            raise ValueError(f"The request {TOO_LARGE}")
        return body

    def _fit(self) -> None:
        """Leave out what is only carried, and give a lone column to the model's main input."""
        inputs, selection = self._signature.inputs, self._selection
        given = [self._body] if self._body else list(self._named or self._columns)
        missing = self._missing(given)
        unknown = [name for name in given if name not in inputs and name not in _FOR_TASKS]
        has_one_main = len(set(self._signature.required) - selection.parameters.keys()) <= 1
        if self._body:
            name = missing[0] if missing and self._body not in inputs else self._body
            self._named = {name: self._body}
            self._body = None
            self.is_doubtful = bool(self._missing([name]))
        elif missing and has_one_main and self._signature.takes_object(missing[0]):
            self._by_name = False  # The row as a whole is that input.
        else:
            if not self._named:
                self._left_out = {name for name in selection.kept if name not in inputs and [name] != given}
                unknown = [name for name in unknown if name not in self._left_out]
            if has_one_main and len(missing) == len(unknown) == 1 and not self._named:
                self._renamed = {unknown[0]: missing[0]}
                self.notes.append(f"The column {unknown.pop()} is sent as the input {missing.pop()}.")
            self.is_doubtful = bool(given and (unknown or missing))

    def _missing(self, given: Sequence[str]) -> list[str]:
        """The inputs that still need a value. A model that requires none needs its main one."""
        inputs, required = self._signature.inputs, self._signature.required
        if not required and not any(name in inputs for name in given):
            required = tuple(inputs)[:1]
        if "inputs" in given and "inputs" not in inputs:
            required = required[1:]
        return [name for name in required if name not in given and name not in self._selection.parameters]

    def _file(self, row: dict[str, Any]) -> Body:
        media_type, compression = mimetypes.guess_type(name := os.path.basename(row[NAME]))
        media_type = BINARY if compression else media_type or BINARY
        if self._signature.inputs:  # Only an upload has a file's name.
            return Body([Field("data", row[CONTENTS], media_type, name)], FORM, self._query)
        return self._whole(row[CONTENTS], media_type)

    def _chosen(self, row: Row) -> Body:
        is_object = isinstance(row.value, dict)
        if not (self._body or self._named):
            if row.line and not (is_object and (self._renamed or self._left_out)):
                return self._whole(row.line, codec.JSON)
        elif not is_object:
            raise ValueError("The row is not a JSON object, so it has no columns")
        found = values.exactly(row.line) if row.line else row.value
        if self._body:
            if found.get(self._body) is None:
                raise ValueError(f"The row has no value for {self._body!r}")
            if isinstance(value := _contents(found[self._body]), bytes):
                return self._whole(value, BINARY)
            return self._whole(value.encode(), "text/plain") if type(value) is str else self._json(value)
        if self._named:
            inputs = {name: found[column] for name, column in self._named.items() if column in found}
        else:
            names = found if row.line else self._columns
            inputs = {
                self._renamed.get(name, name): found[name] for name in names if name not in self._left_out
            }
            if row.line and any(old in found and new in found for old, new in self._renamed.items()):
                return self._whole(row.line, codec.JSON)  # Renaming would lose one of the two.
        return self._form(inputs) if self._by_name and not row.line else self._json(inputs)

    def _form(self, inputs: dict[str, Any]) -> Body:
        signature = self._signature
        if self._cells == "text":
            for name in filter(signature.is_numeric, inputs):
                try:
                    inputs[name] = with_point(inputs[name], self.decimal_mark)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
        else:
            # In a table a null is a missing value, so an input that cannot be None gets its default.
            inputs = {
                name: _contents(value)
                for name, value in inputs.items()
                if value is not None or signature.takes_null(name)
            }
            if not any(isinstance(value, bytes) for value in inputs.values()):
                return self._json(inputs)
        fields = [_field(name, value) for name, value in inputs.items() if value is not None]
        return Body(fields, FORM, self._query)

    def _json(self, value: Any) -> Body:
        return self._whole(
            codec.compact(value) if self._cells == "json" else values.for_request(value), codec.JSON
        )

    def _whole(self, data: bytes, media_type: str) -> Body:
        return Body([Field("body", data, media_type)], media_type, self._query)


def _field(name: str, value: Any) -> Field:
    if isinstance(value, bytes):
        return Field(name, value, BINARY, name)
    if isinstance(value, str):
        return Field(name, value.encode())
    text = codec.loads(data := values.for_request(value))
    return Field(name, text.encode() if isinstance(text, str) else data)


def _contents(value: Any) -> Any:
    """Hugging Face's data sets store a picture or a recording as its bytes and its path."""
    is_file = isinstance(value, dict) and value.keys() == {"bytes", "path"} and type(value["bytes"]) is bytes
    return value["bytes"] if is_file else value


def _likeliest(columns: Sequence[str]) -> str:
    """For an example: the column that is most like an input, and least like an id."""
    usual = ("text", "prompt", "sentence", "review", "content", "body", "image", "audio")
    return next((name for name in columns if name.lower() in usual), columns[-1])


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(f"{name!r:.80}" for name in names[:_MAX_NAMED]) + more
