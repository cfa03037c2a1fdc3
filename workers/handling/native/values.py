"""From a request's fields and JSON to the values that pydantic validates."""

import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args, get_origin

from relight import HTTPError
from ts._decoding import to_text
from workers.formats import codec
from workers.handling.native.annotations import FILES, SCALARS, Kind, bare, item_of, kind_of
from workers.messages import Field

MAX_PROBLEMS = 10  # In one 422. The rest are counted.
MAX_ITEMS = 4096  # In one request that holds several, such as KServe's instances.


class Misfit(Exception):
    """A value cannot be what its annotation asks for. `path` leads to it from the arguments."""

    def __init__(self, message: str, *path: str | int) -> None:
        self.message = message
        self.path = path


def refusal(problems: Sequence[tuple[str, str | None]]) -> HTTPError:
    """The 422 for some names, each with what is wrong with its value, or None if the name is unknown."""
    lines = [
        f"{name or 'body':.300}: {problem:.300}"
        if problem
        else f"This model does not take the parameter {name!r:.300}"
        for name, problem in problems[:MAX_PROBLEMS]
    ]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_PROBLEMS} more")
    return HTTPError(422, "; ".join(lines))


def check_count(items: int) -> None:
    if items > MAX_ITEMS:
        raise HTTPError(400, f"One request may hold at most {MAX_ITEMS} items, and this has {items}")


def at(key: str | int, convert: Callable[..., Any], *arguments: Any) -> Any:
    """Convert the value under `key`, which a misfit then names."""
    try:
        return convert(*arguments)
    except Misfit as misfit:
        raise Misfit(misfit.message, key, *misfit.path) from None


def is_json(content_type: str) -> bool:
    return content_type.lower().endswith(("application/json", "+json"))


def is_text(content_type: str) -> bool:
    return content_type.lower().startswith("text/")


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
        return to_text(data)
    except UnicodeDecodeError as error:
        raise Misfit(f"Input should be {error.encoding} text: {error.reason}") from None


def from_fields(annotation: Any, kind: Kind, fields: Sequence[Field]) -> Any:
    """The value of the fields that share a name. A file stays a `Field`, for `files.Readers`."""
    field = fields[-1]
    if kind is Kind.TEXTS:
        whole = None if len(fields) > 1 or is_text(field.content_type) else collection_in(field.data)
        if isinstance(whole, list):
            return whole
        return [read_text(each.data) for each in fields] if len(fields) > 1 else read_text(field.data)
    if kind is Kind.LIST:
        item_kind = kind_of(item := item_of(annotation))
        whole = collection_in(field.data) if len(fields) == 1 and item_kind not in FILES else None
        if isinstance(whole, list):
            return whole
        return [at(index, from_fields, item, item_kind, [each]) for index, each in enumerate(fields)]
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
