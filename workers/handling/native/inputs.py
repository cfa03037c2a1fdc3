"""From one request to one call's arguments: find each parameter's value, and validate them together."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter
from typing import Annotated, Any, get_args

import pydantic
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from relight import HTTPError
from ts._decoding import to_text
from ts._rows import PAYLOAD_NAMES
from workers.formats import codec
from workers.handling.envelopes.instances import is_b64
from workers.handling.native import values
from workers.handling.native.annotations import (
    FILES,
    Kind,
    bare,
    class_names,
    item_of,
    kind_of,
    members_of,
    required_members,
    takes_other_names,
)
from workers.handling.native.functions import Function, cannot_call
from workers.handling.native.values import Misfit, at
from workers.messages import Field

Arguments = dict[str, Any]

NO_BODY: Any = object()  # JSON's null is a body.

_typed_dict: Any = TypedDict  # Type checkers expect its fields to be written out.
_NEVER_EMPTY = (Kind.SCALAR, Kind.IMAGE, Kind.ARRAY)
_TEXTS = (str, int, float)
_OPENS_AS_JSON = re.compile(r'[\s\[]*[\[{]\s*"')  # Text such as "[1] A footnote" does not.
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")  # Pydantic's errors for an unknown name.
_TASK_INPUTS = ("inputs", "prompt", "messages")  # What the routes for tasks call the main input.


class Inputs:
    """A JSON object, a form and the query give inputs by name. Any other body is the first parameter's.

    A first parameter that is a model or a dataclass is spread: its own fields are names too.
    """

    def __init__(self, function: Function, *, has_task: bool, upright: bool) -> None:
        """Raises EntryPointError for a type that no request could give."""
        self.types = {each.name: each.annotation for each in function.inputs}
        if problem := next(filter(None, map(_unavailable, function.inputs)), ""):
            raise cannot_call(function.target, problem)
        self.first = next(iter(self.types), "")
        self.has_task, self._batches = has_task, function.batches
        self._required = [each.name for each in function.inputs if _is_required(each)]
        self._spread = kind_of(self.types.get(self.first)) is Kind.RECORD
        # Whether the request as a whole is the first parameter, whose name no client can know.
        self.is_whole = function.batches or (self._spread and len(self.types) == 1)
        try:
            self._members = members_of(self.types[self.first]) if self._spread else {}
            self._read_files = values.file_reader(self.types, upright)
            arguments = _typed_dict("Input", {each.name: _with_default(each) for each in function.inputs})
            # Pydantic is left to refuse a class that it does not know, unless that may be one of the files.
            arguments.__pydantic_config__ = {"arbitrary_types_allowed": bool(self._read_files)}
            self.adapter: pydantic.TypeAdapter[Arguments] = pydantic.TypeAdapter(arguments)
            self.adapter.rebuild()
        except (pydantic.PydanticUserError, NameError) as error:
            cause = str(getattr(error, "message", error)).partition("\n")[0].partition(". Set `arbitrary")[0]
            raise cannot_call(function.target, f"a request cannot be read as those types. {cause}") from None
        self.named = self.types | self._members  # What a client can name.
        self._kinds = {name: kind_of(annotation) for name, annotation in self.named.items()}
        # The model's main input. Pydantic lists inherited fields first, and those are usually options.
        required = required_members(self.types[self.first]) if self._spread else []
        usual = [name for name in _TASK_INPUTS if name in self._members]
        self.leading = next(iter([*required, *usual, *self._members]), self.first)
        self.for_body = self.leading if has_task else self.first  # What a bare body usually is.
        keeps_any_name = takes_other_names(self.types.get(self.first)) and not has_task
        self._opens_parameters = "parameters" not in self.named and not keeps_any_name
        self._is_lenient = _has_lenient_model(self.adapter.core_schema)
        self._read_json = self._one_pass_reader()

    def read(self, fields: Sequence[Field]) -> tuple[list[Any], bool]:
        """The request's items, and whether their results go back as a list. Raises a 422."""
        if self._read_json and len(fields) == 1:
            field = fields[0]
            if field.content_type == codec.JSON and field.name == "body":
                try:
                    return [self._read_json(field.data)], False
                except pydantic.ValidationError:
                    pass  # The longer way takes more shapes, and words the error.
        given, is_json = self._refusing(self._gather, fields, {}, NO_BODY)
        texts = given.get(self.leading)
        if self.has_task and isinstance(texts, list) and texts and self._kind(self.leading) is Kind.TEXT:
            values.check_count(len(texts))  # A task's client sends several texts, and the handler takes one.
            return [self._refusing(self._item, given | {self.leading: each}, is_json) for each in texts], True
        return [self._refusing(self._item, given, is_json)], False

    def combine(self, fields: Sequence[Field], named: Arguments, body: Any = NO_BODY) -> Any:
        """The item in some fields, some named values and a decoded body. Raises a 422."""
        return self._refusing(self._item, *self._refusing(self._gather, fields, named, body))

    def _one_pass_reader(self) -> Callable[[bytes], Any] | None:
        """The usual request is JSON with no files in it, which pydantic reads by itself."""
        if self._read_files or self._is_lenient or not self.types:
            return None
        if not self.is_whole:
            takes_objects = self._spread or self._kind(self.first) is Kind.OTHER
            return None if takes_objects else partial(self.adapter.validator.validate_json, extra="forbid")
        first, validator = self.first, pydantic.TypeAdapter(self.types[self.first]).validator
        validate = partial(validator.validate_json, extra="forbid")
        return validate if self._batches else lambda data: {first: validate(data)}

    # Finding the values.

    def _gather(self, fields: Sequence[Field], named: Arguments, body: Any) -> tuple[Arguments, bool]:
        """Every value under the name that its client knows, and whether they all came from JSON."""
        by_name, bodies = self._sort(fields)
        given = {name: at(name, self._value, name, by_name[name]) for name in by_name}
        target = next((name for name in self._required if name not in given), self.first)
        target = self.for_body if target == self.first else target
        if len(bodies) == 1 and self._is_document(bodies[0], target):
            body = values.read_json(bodies[0].data)
        elif bodies and target:
            name = bodies[0].name if len(bodies) > 1 else target
            given = _joined(given, {target: at(name, self._value, target, bodies)})
        elif given and body is NO_BODY and self._is_value(given, target) and len(self.types) == 1:
            given = {target: given}  # A form or a query fills a dict.
        is_json, given = not given, _joined(given, named)
        if isinstance(body, dict) and not self._is_value(body, target):
            given = _joined(given, body)
        elif body is not NO_BODY and target:
            others = {name: body[name] for name in self.types if isinstance(body, dict) and name in body}
            given = _joined(given, ({} if self.is_whole else others) | {target: body})
        if self._opens_parameters:
            given = codec.flatten(given, "parameters")
        return _for_task(given, self._kinds, self.leading) if self.has_task else given, is_json

    def _sort(self, fields: Sequence[Field]) -> tuple[dict[str, list[Field]], list[Field]]:
        """The fields that give a value by name, and those that stand for the request's body."""
        by_name: dict[str, list[Field]] = {}
        bodies = []
        is_lone_value = self._batches and not self._spread  # It may come under any name.
        for field in fields:
            is_known = field.name in self.named
            if not field.data and (field.name == "body" or self._kind(field.name) in _NEVER_EMPTY):
                continue  # A browser sends the fields of a form that were left blank.
            if self._is_body(field) if is_known else field.name in PAYLOAD_NAMES:
                bodies.append(field)
            elif is_known or not field.filename or field.name == "parameters":
                by_name.setdefault(field.name, []).append(field)
            elif is_lone_value:
                bodies.append(field)
            else:
                raise Misfit(f"No input takes this file; they are {', '.join(self.named)}", field.name)
        if is_lone_value and len(bodies) > 1:
            raise Misfit(f"Input should be one file, and {bodies[1].name!r:.80} is another")
        if is_lone_value and not bodies and len(by_name) == 1 and self._kind(self.first) is not Kind.OTHER:
            return {}, by_name.popitem()[1]
        return by_name, bodies

    def _is_body(self, field: Field) -> bool:
        """Whether a field that is named like an input is rather the whole request, as routes name it."""
        if field.name not in PAYLOAD_NAMES or field.filename:
            return False
        return bool(field.name == "body" and field.content_type) or field.name in _names_in(field)

    def _is_document(self, body: Field, target: str) -> bool:
        """Whether the body is JSON to be read, rather than `target` as it stands."""
        kind = self._kind(target)
        if kind in (Kind.BYTES, Kind.UPLOAD):  # A JSON file is a file too.
            names = {target, "inputs"} if self.has_task else {target}
            return not body.filename and not names.isdisjoint(_names_in(body))
        if kind is Kind.RECORD or values.is_json(body.content_type):
            return True
        if kind in (Kind.TEXT, Kind.TEXTS) and values.is_text(body.content_type):
            return False
        # gRPC's inputs have no content type.
        if not self.has_task:
            return not self.named.keys().isdisjoint(_names_in(body))
        try:
            return isinstance(values.read_json(body.data), dict | list)
        except Misfit as misfit:
            may_be_text = kind not in FILES and not values.is_text(body.content_type)
            if may_be_text and _OPENS_AS_JSON.match(to_text(body.data, "replace")):
                raise Misfit(f"{misfit.message}. If it is meant as text, send it as text/plain") from None
            return False

    def _is_value(self, document: Arguments, target: str) -> bool:
        """Whether an object is the value of `target`, rather than inputs by name."""
        kind = self._kind(target)
        if kind in FILES and is_b64(document):
            return target not in document
        if self._batches and not self._spread:
            return kind is Kind.OTHER or not (target in document or self.has_task)
        if kind is not Kind.OTHER or target in document or (self.has_task and "inputs" in document):
            return False
        return bool(target and document.keys() - self.named.keys()) if document else target in self._required

    def _value(self, name: str, fields: list[Field]) -> Any:
        return values.from_fields(self.named.get(name), self._kind(name), fields)

    def _kind(self, name: str) -> Kind:
        return self._kinds.get(name, Kind.OTHER)

    # Validating them.

    def _item(self, given: Arguments, is_json: bool) -> Any:
        if self._spread:
            given = self._with_record(given)
        if is_json and not self._read_files:  # A strict model takes a date or a tuple only from JSON's text.
            validate = partial(self.adapter.validate_json, json.dumps(given))
        else:
            validate = partial(self.adapter.validate_python, (self._read_files or dict)(given))
        arguments = self._leniently(validate) if self._is_lenient else validate(extra="forbid")
        return arguments[self.first] if self._batches else arguments

    def _with_record(self, given: Arguments) -> Arguments:
        """Put the first parameter's fields under its name, unless they came so."""
        others = self.types.keys() - self._members.keys() - {self.first}
        own = {name: value for name, value in given.items() if name not in others}
        if self.first in own and self.first not in self._members and (len(own) == 1 or others):
            return given
        rest = {name: value for name, value in given.items() if name in others}
        return rest | {self.first: own} if own or self.first in self._required else rest

    def _leniently(self, validate: Callable[..., Arguments]) -> Arguments:
        """Pydantic can forbid unknown names only in every model at once, so the others are found apart."""
        arguments = validate()
        try:
            validate(extra="forbid")
        except pydantic.ValidationError as error:
            for each in error.errors(include_url=False, include_context=False, include_input=False):
                if each["type"] in _UNKNOWN and not self._is_allowed(each["loc"]):
                    raise values.refusal([(self._shown(each["loc"]), None)]) from None
        return arguments

    def _is_allowed(self, path: Sequence[str | int]) -> bool:
        """Whether the model that holds the name at the end of this path takes names that it lacks."""
        holder = self.types.get(str(path[0])) if len(path) > 1 else None
        for part in path[1:-1]:  # A union's member adds a part that leads nowhere.
            is_container = kind_of(holder) in (Kind.LIST, Kind.OTHER) and get_args(bare(holder))
            holder = get_args(bare(holder))[-1] if is_container else members_of(holder).get(str(part), holder)
        return takes_other_names(holder)

    def _refusing(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run a step, and turn what it finds wrong with the request into a 422."""
        try:
            return step(*arguments)
        except Misfit as misfit:
            raise values.refusal([(self._shown(misfit.path), misfit.message)]) from None
        except RecursionError:
            raise values.refusal([("", "Input is nested too deeply")]) from None
        except pydantic.ValidationError as error:
            found = error.errors(include_url=False, include_context=False, include_input=False)
            raise values.refusal([(self._shown(each["loc"]), _wording(each)) for each in found]) from None

    def _shown(self, path: Sequence[str | int]) -> str:
        if path and path[0] == self.first and (self._spread or self._batches):
            path = path[1:]  # The client never wrote that name.
        return ".".join(f"{part!s:.80}" for part in path)


def _wording(error: Any) -> str | None:
    return None if error["type"] in _UNKNOWN else str(error["msg"]).removeprefix("Value error, ")


def _names_in(body: Field) -> set[str]:
    document = values.collection_in(body.data)
    return set(document) if isinstance(document, dict) else set()


def _has_lenient_model(schema: Any) -> bool:
    """Whether any part of one of pydantic's core schemas allows or ignores unknown names."""
    if isinstance(schema, dict):
        is_lenient = schema.get("extra_fields_behavior") in ("allow", "ignore")
        return is_lenient or _has_lenient_model([schema[key] for key in schema if key != "default"])
    return isinstance(schema, list | tuple) and any(map(_has_lenient_model, schema))


def _unavailable(parameter: Parameter) -> str:
    """Why no request can fill this parameter, for the types that people expect to work."""
    name, annotation = parameter.name, parameter.annotation
    if Kind.PATH in (kind_of(annotation), kind_of(item_of(annotation))):
        return f"a client cannot choose a path on the server; annotate {name!r} as relight.Upload"
    if "starlette.requests.Request" in class_names(annotation):
        return f"a handler runs apart from the connection; annotate {name!r} as relight.Request"
    return ""


def _joined(one: Arguments, other: Arguments) -> Arguments:
    """The inputs in two parts of a request, such as its query and its JSON. Raises Misfit if they clash."""
    for name in one.keys() & other.keys():
        first, second = one[name], other[name]
        # A query has only text, so "3" and 3 are the same.
        if not (isinstance(first, _TEXTS) and isinstance(second, _TEXTS) and str(first) == str(second)):
            raise Misfit("Input should be sent once, and the request has two values for it", name)
    return one | other


def _is_required(parameter: Parameter) -> bool:
    default = parameter.default
    return default.is_required() if isinstance(default, FieldInfo) else default is Parameter.empty


def _with_default(parameter: Parameter) -> Any:
    default = parameter.default
    if default is Parameter.empty:
        return parameter.annotation
    field = default if isinstance(default, FieldInfo) else pydantic.Field(default)
    return Annotated[parameter.annotation, field]


def _for_task(given: Arguments, named: dict[str, Kind], leading: str) -> Arguments:
    """Fit a task's request, as the OpenAI, Cohere and other routes send it, to the handler's own names."""
    inputs = given.get("inputs")
    if isinstance(inputs, dict) and not is_b64(inputs):
        takes_objects = named.get("inputs", named.get(leading)) in (Kind.OTHER, Kind.RECORD)
        if not takes_objects or inputs.keys() <= named.keys():
            given = codec.flatten(given, "inputs")
    key = next((each for each in (*_TASK_INPUTS, leading) if each in given), None)
    if key is None or not leading or (key not in named and leading in given):
        return given
    name, value = key if key in named else leading, given[key]
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
    if is_chat and "messages" in named and "messages" not in given and named[name] is Kind.TEXT:
        name = "messages"  # As in transformers' pipeline, `inputs` may be a conversation.
    if isinstance(value, str) and named[name] is Kind.LIST:
        value = [{"role": "user", "content": value} if name == "messages" else value]
    elif key == "messages" and named[name] is Kind.TEXT:
        value = _prompt_in(value)
    return {other: given[other] for other in given if other != key} | {name: value}


def _prompt_in(messages: Any) -> Any:
    match messages:
        case [{"role": "user", "content": content}]:
            return content
    raise HTTPError(400, "This model takes a prompt, so messages must hold one message, from the user")
