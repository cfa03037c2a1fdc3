"""Read a request into a task's form. Whatever does not fit is a 400 that names the field."""

import json
import re
from typing import Any, TypeVar

from pydantic import ValidationError

from ts._rows import payload
from ts.torch_handler._inputs import read_text
from ts.utils.util import PredictionException
from workers.hub.forms import Form

_MEANT_AS_JSON = re.compile(r'\s*[\[{]\s*"')
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*\"")


def refusal(message: str) -> PredictionException:
    return PredictionException(message, 400)


def too_long(what: str, tokens: int, limit: int) -> PredictionException:
    return refusal(
        f"{what} has {tokens} tokens, and this model takes {limit}; "
        "shorten it, or set truncate to true in the request or in the model's config.hub"
    )


F = TypeVar("F", bound=Form)


def as_object(row: Any, key: str) -> dict[str, Any]:
    """The request as one flat object. Anything but an object, such as plain text, is the value of `key`."""
    value = payload(row, row)
    if isinstance(value, bytes | bytearray):  # It has no content type, or says JSON and is not.
        value = _json_or_text(read_text(value))
    elif isinstance(value, str):
        value = read_text(value)
    return _flattened(value if isinstance(value, dict) else {key: value}, row)


def as_file(row: Any, form: type[Form]) -> tuple[Any, dict[str, Any]]:
    """The request's file, as bytes or in base64, and its parameters. Other fields beside it are ignored."""
    value = payload(row, row)
    if isinstance(value, bytes | bytearray) and _JSON_OBJECT.match(value):
        value = _json_or_text(read_text(value))
    if isinstance(value, dict) and "inputs" not in value:
        raise refusal('The request has no file: send it as the body, as "data", or in base64 as "inputs"')
    file, beside = (value["inputs"], value) if isinstance(value, dict) else (value, row)
    given = {
        name: read_text(each) if isinstance(each, bytearray) else each
        for name, each in (beside.items() if isinstance(beside, dict) else ())
        if name in form.model_fields
    }
    parameters = value.get("parameters") if isinstance(value, dict) else None
    return file, _flattened(given | {"parameters": parameters}, row)


def parse(form: type[F], values: dict[str, Any]) -> F:
    if any(isinstance(value, bytearray) for value in values.values()):
        raise refusal("The body was read as a form; send it with a Content-Type of text/plain or JSON")
    try:
        return form.model_validate(values)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, found['loc'])):.100}: {found['msg'].removeprefix('Value error, ')}"
            for found in error.errors()[:3]
        ]
        raise refusal("; ".join(problem.removeprefix(": ") for problem in problems)) from None


def spread(values: dict[str, Any], name: str, inner: Any) -> dict[str, Any]:
    """`values` with the members of `inner`, which the request called `name`. A null member is left out."""
    if inner is None:
        return values
    if not isinstance(inner, dict):
        raise refusal(f"{name}: Input should be a JSON object")
    given = {key: value for key, value in inner.items() if value is not None}
    if twice := given.keys() & values.keys():
        raise refusal(f"{min(twice):.100}: given both in {name} and beside it")
    return values | given


def _flattened(document: dict[str, Any], row: Any) -> dict[str, Any]:
    values = dict(document)
    parameters = values.pop("parameters", None)
    # A form has them in a field of their own. Those of a v2 tensor are the protocol's.
    if parameters is None and isinstance(row, dict) and "datatype" not in row:
        parameters = row.get("parameters")
    if isinstance(parameters, bytes | bytearray):
        parameters = _json_or_text(read_text(parameters))
    if isinstance(values.get("inputs"), dict):
        inputs = values.pop("inputs")
        values = spread(values, "inputs", inputs)
    return spread(values, "parameters", parameters)


def _json_or_text(text: str) -> Any:
    """A JSON object or array, however it is spaced. Text such as "[1] A footnote" stays text."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if _MEANT_AS_JSON.match(text):
            raise refusal(f"The body looks like JSON, but is not valid: {error}") from None
        return text
