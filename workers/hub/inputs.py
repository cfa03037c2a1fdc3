"""What hub models make of a request. Whatever they cannot use is a 400 that says why."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ts.torch_handler._inputs import read_text
from ts.utils.util import PredictionException

MAX_TEXTS = 2048  # In one request, as at OpenAI.
MAX_TEXT_CHARS = 1_000_000


def refusal(message: str) -> PredictionException:
    return PredictionException(message, 400)


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which tokenizers choke on.
    return text


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS), AfterValidator(_encodable)]
Texts = Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS), BeforeValidator(_listed)]


class Form(BaseModel):
    """A request's JSON object."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


F = TypeVar("F", bound=Form)


def body_of(row: Any) -> Any:
    """The input named `data`, else the body. Under an envelope a row may be the bare value."""
    if isinstance(row, dict) and ("data" in row or "body" in row):
        return row.get("data", row.get("body"))
    return row


def as_object(row: Any, key: str) -> dict[str, Any]:
    """The request's JSON object. Anything else, such as plain text, is taken for the value of `key`."""
    value = body_of(row)
    if isinstance(value, bytes | bytearray):  # It has no content type, or says JSON and is not.
        value = read_text(value)
        if value.lstrip().startswith(('{"', '["')):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise refusal(f"The body looks like JSON, but is not valid: {error}") from None
    return value if isinstance(value, dict) else {key: value}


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
