"""From a request's fields and JSON to the values that pydantic validates."""

import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args, get_origin

from workers.formats import codec
from workers.handling.native.annotations import FILES, SCALARS, Kind, bare, item_of, kind_of
from workers.messages import Field


class Misfit(Exception):
    """A value cannot be what its annotation asks for. `path` leads to it from the arguments."""

    def __init__(self, message: str, *path: str | int) -> None:
        self.message = message
        self.path = path


def at(key: str | int, convert: Callable[..., Any], *arguments: Any) -> Any:
    """Convert the value under `key`, which a misfit then names."""
    try:
        return convert(*arguments)
    except Misfit as misfit:
        raise Misfit(misfit.message, key, *misfit.path) from None


def is_json(content_type: str) -> bool:
    return content_type.lower().endswith(("application/json", "+json"))


def read_json(data: bytes) -> Any:
    try:
        return codec.loads(data)
    except (ValueError, RecursionError) as error:
        raise Misfit(f"Invalid JSON: {error}") from None


def collection_in(data: bytes) -> dict[str, Any] | list[Any] | None:
    """The JSON object or list that these bytes spell, if they do."""
    try:
        value = codec.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def read_text(data: bytes) -> str:
    try:
        return codec.text(data)
    except UnicodeDecodeError as error:
        raise Misfit(f"Input should be {error.encoding} text: {error.reason}") from None


def from_fields(annotation: Any, fields: Sequence[Field]) -> Any:
    """The value of the fields that share a name. A file stays a `Field`, for `files.Readers`."""
    kind, field = kind_of(annotation), fields[-1]
    if kind is Kind.LIST:
        item = item_of(annotation)
        whole = collection_in(field.data) if len(fields) == 1 and kind_of(item) not in FILES else None
        if isinstance(whole, list):
            return whole
        return [at(index, from_fields, item, [each]) for index, each in enumerate(fields)]
    if len(fields) > 1 and (field.filename or len(set(fields)) > 1):  # The same text twice loses nothing.
        raise Misfit(f"Input should be sent once, not {len(fields)} times")
    if kind in FILES:
        return field
    if kind in SCALARS:
        text = read_text(field.data)
        return text if kind is Kind.TEXT else _choices(annotation).get(text.strip(), text.strip())
    if kind is Kind.RECORD or is_json(field.content_type):
        return read_json(field.data)
    if (collection := collection_in(field.data)) is not None:
        return collection
    try:
        return read_text(field.data)
    except Misfit:
        return field.data


def _choices(annotation: Any) -> dict[str, Any]:
    """A query has only text, and pydantic does not take "2" for `Literal[2]`."""
    annotation = bare(annotation)
    if inspect.isclass(annotation) and issubclass(annotation, enum.Enum):
        return {str(member.value): member for member in annotation}
    return {str(each): each for each in get_args(annotation)} if get_origin(annotation) is Literal else {}
