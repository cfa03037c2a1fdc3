"""From one request to one call's arguments: find each parameter's value, and validate them together."""

import json
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from relight import HTTPError
from ts._rows import PAYLOAD_NAMES
from workers.handling.native import files, values
from workers.handling.native.annotations import FILES, Kind, kind_of, members_of
from workers.handling.native.forms import Form, Shape
from workers.handling.native.values import Misfit, at
from workers.messages import Field

MAX_PROBLEMS = 10  # In one 422. The rest are counted.
MAX_CALLS = 4096  # For one request that holds several items, such as KServe's instances.

Arguments = dict[str, Any]

_typed_dict: Any = TypedDict  # Type checkers expect its fields to be written out.
_NEVER_EMPTY = (Kind.SCALAR, Kind.IMAGE, Kind.ARRAY)
_TEXTS = (str, int, float)


class Inputs:
    """A JSON object, a form and the query give inputs by name. Any other body is the first parameter's.

    A first parameter that is a model or a dataclass is spread: its own fields are names too.
    """

    def __init__(self, form: Form, *, upright: bool = True) -> None:
        """Raises EntryPointError for a type that no request could give."""
        self.types = {each.name: each.annotation for each in form.inputs}
        self.first = next(iter(self.types), "")
        self.is_item = form.shape is not Shape.SINGLE  # A batch's item has no name that a client could know.
        self._required = [each.name for each in form.inputs if _is_required(each)]
        self._spread = kind_of(self.types.get(self.first)) is Kind.RECORD
        self.is_one_record = self._spread and len(self.types) == 1
        try:
            self._members = members_of(self.types[self.first]) if self._spread else {}
            self._read_files = files.Readers(upright=upright).for_members(self.types)
            arguments = _typed_dict("Input", {each.name: _with_default(each) for each in form.inputs})
            # Pydantic is left to refuse a class that it does not know, unless that may be one of the files.
            arguments.__pydantic_config__ = {"arbitrary_types_allowed": bool(self._read_files)}
            self.adapter: pydantic.TypeAdapter[Arguments] = pydantic.TypeAdapter(arguments)
            self.adapter.rebuild()
        except (pydantic.PydanticUserError, NameError) as error:
            cause = str(getattr(error, "message", error)).partition("\n")[0].partition(". Set `arbitrary")[0]
            raise form.error(f"a request cannot be read as those types. {cause}") from None
        self._kinds = {name: kind_of(annotation) for name, annotation in self.types.items()}
        self.named = self.types | self._members  # What a client can name.
        self.leading = next(iter(self._members), self.first)  # The first of those that it has to name.
        self._read_json = self._one_pass_reader()

    def read(self, fields: Sequence[Field]) -> Arguments:
        """Raises a 422."""
        if self._read_json and len(fields) == 1:
            field = fields[0]
            if field.content_type == "application/json" and field.name == "body":
                try:
                    return self._read_json(field.data)
                except pydantic.ValidationError:
                    pass  # The longer way takes more shapes, and words the error.
        return self.combine(fields, {})

    def combine(self, fields: Sequence[Field], document: Any) -> Arguments:
        """The arguments in some fields and in decoded JSON. Raises a 422."""
        if not self.types:
            return {}
        try:
            named, bodies = self._sort(fields)
            given = {name: at(name, values.from_fields, self.named[name], named[name]) for name in named}
            target = next((name for name in self._required if name not in given), self.first)
            if len(bodies) == 1 and self._is_document(bodies[0], target):
                read = values.read_json(bodies[0].data)
                document = joined(document, read) if isinstance(read, dict) else read
            elif bodies:
                name = bodies[0].name if len(bodies) > 1 else target
                given = joined(given, {target: at(name, values.from_fields, self.types[target], bodies)})
            is_json = not given and not self._read_files
            given = self._arrange(given, document, target)
            if is_json:  # A strict model takes a date or a tuple only from JSON's own text.
                return self.adapter.validate_json(json.dumps(given))
            return self.adapter.validate_python(self._read_files(given) if self._read_files else given)
        except Misfit as misfit:
            raise self._refusal([(misfit.path, misfit.message)]) from None
        except RecursionError:
            raise self._refusal([((), "Input is nested too deeply")]) from None
        except pydantic.ValidationError as error:
            found = error.errors(include_url=False, include_context=False, include_input=False)
            raise self._refusal([(each["loc"], each["msg"]) for each in found]) from None

    def _one_pass_reader(self) -> Callable[[bytes], Arguments] | None:
        """The usual request is JSON with no files in it, which pydantic reads by itself."""
        if self._read_files or not self.types:
            return None
        if self.is_one_record:
            first, validate = self.first, pydantic.TypeAdapter(self.types[self.first]).validator.validate_json
            return lambda data: {first: validate(data)}
        takes_objects = self._spread or self._kinds[self.first] is Kind.OTHER
        return None if takes_objects else self.adapter.validator.validate_json

    def _sort(self, fields: Sequence[Field]) -> tuple[dict[str, list[Field]], list[Field]]:
        """The fields that name an input, and those that stand for the request's body."""
        named: dict[str, list[Field]] = {}
        bodies, others = [], []
        for field in fields:
            if not field.data and (
                field.name == "body" or kind_of(self.named.get(field.name)) in _NEVER_EMPTY
            ):
                continue  # A browser sends the fields of a form that were left blank.
            if field.name in self.named and not self._is_body(field):
                named.setdefault(field.name, []).append(field)
            elif field.name in PAYLOAD_NAMES:
                bodies.append(field)
            else:
                others.append(field)
        files = [field for field in others if field.filename]
        if self.is_item and not self._spread:  # Its one input may come under any name.
            if len(bodies := bodies + files or ([] if named else others[:1])) > 1:
                raise Misfit(f"Input should be one file, and {bodies[1].name!r:.80} is another")
        elif files:
            raise Misfit(f"No input takes this file; they are {', '.join(self.named)}", files[0].name)
        return named, bodies

    def _is_body(self, field: Field) -> bool:
        """Whether a field that is named like an input is rather the whole request, as routes name it."""
        if field.name not in PAYLOAD_NAMES or field.filename:
            return False
        return bool(field.name == "body" and field.content_type) or field.name in self._names_in(field)

    def _is_document(self, body: Field, target: str) -> bool:
        """Whether the body is JSON that holds inputs, rather than `target` as it stands."""
        kind = self._kinds[target]
        if kind in (Kind.BYTES, Kind.UPLOAD):  # A JSON file is a file too.
            return not body.filename and target in self._names_in(body)
        if kind is Kind.RECORD or values.is_json(body.content_type):
            return True
        is_text = kind is Kind.TEXT and body.content_type.lower().startswith("text/")
        return not is_text and bool(self._names_in(body))  # gRPC's inputs have no content type.

    def _names_in(self, body: Field) -> set[str]:
        """The inputs that the body names, if it is a JSON object."""
        document = values.collection_in(body.data)
        return document.keys() & self.named.keys() if isinstance(document, dict) else set()

    def _arrange(self, given: Arguments, document: Any, target: str) -> Arguments:
        """Put each value under its parameter's name."""
        if not isinstance(document, dict):
            return joined(given, {target: document})
        merged = joined(given, document)
        if self._spread:
            is_whole = self.first in (given if self.is_one_record else merged)
            if is_whole and self.first not in self._members:
                return merged
            others = self.types.keys() - self._members.keys() - {self.first}
            own = {name: value for name, value in merged.items() if name not in others}
            return merged | {self.first: own} if own or self.first in self._required else merged
        if document and target not in merged:
            kind = self._kinds[target]
            if kind is Kind.OTHER or (kind in FILES and "b64" in document):
                merged[target] = document
        return merged

    def _refusal(self, problems: Sequence[tuple[Sequence[str | int], str]]) -> HTTPError:
        lines = []
        for path, message in problems[:MAX_PROBLEMS]:
            if path and path[0] == self.first and (self._spread or self.is_item):
                path = path[1:]  # The client never wrote that name.
            lines.append(f"{'.'.join(f'{part!s:.80}' for part in path) or 'body':.300}: {message:.300}")
        if len(problems) > MAX_PROBLEMS:
            lines.append(f"and {len(problems) - MAX_PROBLEMS} more")
        return HTTPError(422, "; ".join(lines))


def joined(one: Arguments, other: Arguments) -> Arguments:
    """The inputs in two parts of a request, such as its query and its JSON. Raises Misfit if they clash."""
    for name in one.keys() & other.keys():
        first, second = one[name], other[name]
        # A query has only text, so "3" and 3 are the same.
        if not (isinstance(first, _TEXTS) and isinstance(second, _TEXTS) and str(first) == str(second)):
            raise Misfit("Input should be sent once, and the request has two values for it", name)
    return one | other


def check_count(calls: int) -> None:
    if calls > MAX_CALLS:
        raise HTTPError(400, f"One request may hold at most {MAX_CALLS} items, and this has {calls}")


def _is_required(parameter: Parameter) -> bool:
    default = parameter.default
    return default.is_required() if isinstance(default, FieldInfo) else default is Parameter.empty


def _with_default(parameter: Parameter) -> Any:
    default = parameter.default
    if default is Parameter.empty:
        return parameter.annotation
    field = default if isinstance(default, FieldInfo) else pydantic.Field(default)
    return Annotated[parameter.annotation, field]
