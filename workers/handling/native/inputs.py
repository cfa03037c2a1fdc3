"""From one request to one call's arguments: find each parameter's value, and validate them together."""

import json
import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from relight import HTTPError
from ts._decoding import to_text
from ts._rows import PAYLOAD_NAMES
from workers.formats import codec
from workers.formats.validation import Validator, is_mostly_brackets, problems
from workers.handling.envelopes.instances import is_b64
from workers.handling.native import values
from workers.handling.native.annotations import FILES, Kind, class_names, item_of, kind_of, takes_other_names
from workers.handling.native.conversion import Converter, is_left_blank
from workers.handling.native.functions import Function, cannot_call
from workers.handling.native.shapes import ANYTHING, Shape, shape_of_input
from workers.handling.native.values import Misfit, at
from workers.messages import Field, Request
from workers.spec import ModelSpec

Arguments = dict[str, Any]
Result = TypeVar("Result")

# What a request's items share may be copied up to so many bytes, and so many times the request's size more.
MAX_COPIED_BYTES, MAX_COPIES = 2**24, 16
NO_BODY: Any = object()  # JSON's null is a body.

_typed_dict: Any = TypedDict  # Type checkers expect its fields to be written out.
_VALUE_BYTES = 256  # What a value may take as an object, beside its text.
_TOO_DEEP = "Input is nested too deeply"
_BINARY = "application/octet-stream"  # The type of a body that names none.
_TEXTS = (str, int, float)
_FORMS = (b"multipart/form-data", b"application/x-www-form-urlencoded")
_OPENS_AS_JSON = re.compile(r'[\s\[]*[\[{]\s*"')  # Text such as "[1] A footnote" does not.
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")  # Pydantic's errors for an unknown name.
_FASTAPIS_OWN = {f"fastapi.params.{name}" for name in ("Depends", "Header", "Cookie")}
_TASK_INPUTS = ("inputs", "prompt", "messages")  # What the routes for tasks call the main input.
# JSON has no such values. In strict mode pydantic makes them from JSON's text, but not from parsed JSON.
_NOT_IN_JSON = (
    *("date", "time", "datetime", "timedelta", "uuid", "decimal", "complex", "enum", "bytes"),
    *("tuple", "named-tuple", "set", "frozenset", "deque", "dataclass", "lax-or-strict"),
)


class Inputs:
    """A JSON object, a form and the query give inputs by name. Any other body is the first parameter's.

    A first parameter that is a record is spread: its own fields are names too.
    """

    def __init__(self, spec: ModelSpec, function: Function, *, has_task: bool) -> None:
        """Raises EntryPointError for a type that no request could give."""
        if problem := next(filter(None, map(_unavailable, function.inputs)), ""):
            raise cannot_call(function.target, problem)
        try:
            self.adapter, self._all = _adapter_for(function.inputs)
        except (pydantic.PydanticUserError, NameError) as error:
            cause = str(getattr(error, "message", error)).partition("\n")[0].partition(". Set `arbitrary")[0]
            raise cannot_call(function.target, f"a request cannot be read as those types. {cause}") from None
        self.converter = Converter(self._all, spec)
        lax = _NOT_IN_JSON if self.converter.makes_objects else ()
        self._validator = Validator(self.adapter.core_schema, forbid_unknown=True, lax=lax)
        self.has_task, self._batches = has_task, function.batches
        self.count = len(function.inputs)
        self.first = next(iter(self._all.names), "")
        first = self._all.at(self.first)
        self._spread = first.kind is Kind.RECORD
        # Whether the request as a whole is the first parameter, whose name no client can know.
        self.is_whole = function.batches or (self._spread and self.count == 1)
        self._record = record = first if self._spread else ANYTHING
        self.named = self._all.members | record.members  # What a client can name.
        self._spellings = self._all.names | record.names
        self._other = (first.values if self.count == 1 else None) or ANYTHING  # A form may fill a dict.
        required = self._all.required + record.required
        self._required = {spelling for name in required for spelling in self._spellings[name]}
        # The model's main input. Pydantic lists inherited fields first, and those are usually options.
        usual = [name for name in _TASK_INPUTS if name in record.members]
        self.leading = next(iter([*record.required, *usual, *record.names]), self.first)
        # One name for each input. That of a first parameter which only gathers the others is left out.
        rest = [name for name in self._spellings if name != self.first or name in record.names]
        self.published = [name for name in dict.fromkeys([self.leading, *rest]) if name]
        self.for_body = self.leading if has_task else self.first  # What a bare body usually is.
        is_lenient = takes_other_names(first.annotation)
        self._opens_parameters = "parameters" not in self.named and (has_task or not is_lenient)
        # Only a union may choose another member for Python's objects than for their JSON.
        has_unions = any(each.is_union for each in self._all.within())
        self._takes_fields_directly = not (has_unions or self.converter.makes_objects)
        is_usual = self.count and not (self.converter.makes_objects or is_lenient)
        self._read_json = self._one_pass_reader(function.inputs[0]) if is_usual else None

    def read(self, request: Request) -> tuple[list[Any], bool]:
        """The request's items, and whether their results go back as a list. Raises a 422."""
        if self._read_json and len(request.fields) == 1:
            field = request.fields[0]
            is_json = field.content_type == codec.JSON and field.name == "body"
            is_usual = is_json and not is_mostly_brackets(field.data)
            if is_usual and not (self.converter.takes_integers and values.may_round_integers(field.data)):
                try:
                    return [self._read_json(field.data)], False
                except pydantic.ValidationError:
                    pass  # The longer way takes more shapes, and words the error.
        fields = self._filled_in(request.fields, request.headers)
        given, had_json = self.refusing(self._gather, fields, {}, NO_BODY)
        self.check_pictures([given])
        texts = given.get(self.leading)
        if self.has_task and isinstance(texts, list) and texts and self._kind(self.leading) is Kind.TEXT:
            values.check_count(len(texts))  # A task's client sends several texts, and the handler takes one.
            self.check_shared(request, len(texts), given | {self.leading: ""})
            return [self.item(given | {self.leading: each}) for each in texts], True
        if self._takes_fields_directly and not had_json:
            try:
                return [self._item(self._validator.validate_python(self._by_parameter(given)))], False
            except pydantic.ValidationError:
                pass  # In strict mode, JSON's rules take more.
        return [self.item(given)], False

    def gather(self, fields: Sequence[Field], named: Arguments, body: Any = NO_BODY) -> Arguments:
        """The inputs in some fields, some named values and a decoded body, as JSON has them. Raises a 422."""
        return self.refusing(self._gather, self._filled_in(fields, ()), named, body)[0]

    def check_shared(self, request: Request, items: int, shared: Any) -> None:
        """Each item gets its own copy of what they all share. Raises a 400 if those are too large."""
        if items > 1:
            text = self.refusing(codec.compact, shared, lambda file: " " * len(file))
            size = items * (len(text) + _VALUE_BYTES * text.count(b","))
            limit = MAX_COPIED_BYTES + MAX_COPIES * sum(len(field.data) for field in request.fields)
            if size > limit:
                raise HTTPError(
                    400,
                    f"The inputs that these {items} items share would take {size} bytes as copies, "
                    f"and the limit for this request is {limit}; send fewer items at once",
                )

    def check_pictures(self, gathered: Sequence[Arguments]) -> None:
        """Raises a 422 if the pictures of a whole request are too large together."""
        if self.converter.takes_pictures:
            self.refusing(self.converter.check_pictures, map(self._by_parameter, gathered))

    def item(self, given: Arguments) -> Any:
        """One call's arguments, or a batch's item, from what was gathered. Raises a 422."""
        return self._item(self.refusing(self._validate, given))

    def with_parameters(self, document: Arguments) -> Arguments:
        """Its "parameters" move to the top. To a task's clients, a null there means that it is not set."""
        if isinstance(inner := document.get("parameters"), dict) and not self.has_task:
            nulls = [name for name, value in inner.items() if value is None and name in self.named]
            document = {name: None for name in nulls if "none" in self.named[name].types} | document
        return codec.flatten(document, "parameters")

    def refusing(self, step: Callable[..., Result], *arguments: Any) -> Result:
        """Run a step, and turn what it finds wrong with the request into a 422."""
        try:
            return step(*arguments)
        except Misfit as misfit:
            raise values.refusal([(self._shown(misfit.path), misfit.message)]) from None
        except RecursionError:
            raise values.refusal([("", _TOO_DEEP)]) from None
        except pydantic.ValidationError as error:
            found = [(self._shown(each["loc"]), _wording(each)) for each in problems(error)]
            raise values.refusal(found, error.error_count()) from None

    def _one_pass_reader(self, first: Parameter) -> Callable[[bytes], Any] | None:
        """The usual request is JSON with no files or decimals in it, which pydantic reads by itself."""
        if not self.is_whole:
            takes_objects = self._spread or self._kind(self.first) is Kind.OTHER
            return None if takes_objects else self._validator.try_json
        schema = pydantic.TypeAdapter(first.annotation).core_schema
        validate = Validator(schema, forbid_unknown=True).try_json
        return validate if self._batches else lambda data: {first.name: validate(data)}

    # Finding the values.

    def _filled_in(self, fields: Sequence[Field], headers: Sequence[tuple[bytes, bytes]]) -> Sequence[Field]:
        """Without what stands for no value: an empty body, and what a browser sends for an unused field."""
        if fields and not fields[0].data and fields[0].name == "body":
            is_input = "body" in self.named and not fields[0].content_type and _is_form(headers)
            fields = fields if is_input else fields[1:]
        if all(field.data for field in fields):
            return fields
        in_form, filled = _is_form(headers), {field.name for field in fields if field.data or field.filename}

        def is_unused(name: str) -> bool:
            shape, required = self.named.get(name, self._other), name in self._required
            is_blank = is_left_blank(shape, in_form=in_form, required=required, alone=name not in filled)
            return is_blank or (name == "body" and name not in self.named)

        return [field for field in fields if field.data or field.filename or not is_unused(field.name)]

    def _gather(self, fields: Sequence[Field], named: Arguments, body: Any) -> tuple[Arguments, bool]:
        """Every value under the name that its client knows, and whether there was a JSON body."""
        by_name, bodies = self._sort(fields)
        given = {name: at(name, self._value, name, by_name[name]) for name in by_name}
        target = self._target(given)
        if len(bodies) == 1 and self._is_document(bodies[0], target):
            body = values.read_json(bodies[0].data, self.converter.loads)
        elif bodies and target:
            name = bodies[0].name if len(bodies) > 1 else target
            given = _joined(given, {target: at(name, self._value, target, bodies)})
        elif given and body is NO_BODY and self._is_value(given, target) and self.count == 1:
            given = {target: given}  # A form or a query fills a dict.
        given = _joined(given, named)
        if isinstance(body, dict) and not self._is_value(body, target):
            given = _joined(given, body)
        elif body is not NO_BODY and target:
            others = {
                name: body[name] for name in self._all.members if isinstance(body, dict) and name in body
            }
            given = _joined(given, ({} if self.is_whole else others) | {target: body})
        if self._opens_parameters and "parameters" in given:
            given = self.with_parameters(given)
        return _for_task(given, self.named, self.leading) if self.has_task else given, body is not NO_BODY

    def _target(self, given: Arguments) -> str:
        """The input that a body is for: the first that is required and has no value yet."""
        for name in self._all.required:
            if given.keys().isdisjoint(self._all.names[name]):
                return self.for_body if name == self.first else name
        return self.for_body

    def _sort(self, fields: Sequence[Field]) -> tuple[dict[str, list[Field]], list[Field]]:
        """The fields that give a value by name, and those that stand for the request's body."""
        by_name: dict[str, list[Field]] = {}
        bodies = []
        is_lone_value = self._batches and not self._spread  # It may come under any name.
        for field in fields:
            is_known = field.name in self.named
            if self._is_body(field) if is_known else field.name in PAYLOAD_NAMES:
                bodies.append(field if field.content_type else field._replace(content_type=_BINARY))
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
            names = {*self._spellings[target], *(["inputs"] if self.has_task else [])}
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
        if kind is not Kind.OTHER or (self.has_task and "inputs" in document):
            return False
        if not document.keys().isdisjoint(self._spellings.get(target, ())):
            return False
        return bool(target and document.keys() - self.named.keys()) if document else target in self._required

    def _value(self, name: str, fields: list[Field]) -> Any:
        return self.converter.from_fields(self.named.get(name, self._other), fields)

    def _kind(self, name: str) -> Kind:
        return self.named.get(name, ANYTHING).kind

    # Validating them.

    def _by_parameter(self, given: Arguments) -> Arguments:
        """Put a spread parameter's fields under its name, unless they came so."""
        if not self._spread:
            return given
        members = self._record.members
        others = self._all.members.keys() - members.keys() - {self.first}
        own = {name: value for name, value in given.items() if name not in others}
        if self.first in own and self.first not in members and (len(own) == 1 or others):
            return given
        rest = {name: value for name, value in given.items() if name in others}
        return rest | {self.first: own} if own or self.first in self._all.required else rest

    def _item(self, arguments: Arguments) -> Any:
        return next(iter(arguments.values())) if self._batches else arguments

    def _validate(self, given: Arguments) -> Any:
        """Pydantic reads JSON's text by other rules than Python's objects, so every encoding becomes that."""
        arguments = self._by_parameter(given)
        if self.converter.makes_objects:
            return self._validator.validate_python(self.converter.with_objects(arguments))
        try:
            text = pydantic_core.to_json(arguments)
        except ValueError:
            if misfit := _why_no_json(given):
                raise misfit from None
            return self._validator.validate_python(arguments)
        return self._validator.validate_json(text, arguments)

    def _shown(self, path: Sequence[str | int]) -> str:
        if path and path[0] == self.first and (self._spread or self._batches):
            path = path[1:]  # The client never wrote that name.
        return ".".join(f"{part!s:.80}" for part in path)


def _wording(error: Any) -> str | None:
    return None if error["type"] in _UNKNOWN else str(error["msg"]).removeprefix("Value error, ")


def _names_in(body: Field) -> set[str]:
    document = values.collection_in(body.data)
    return set(document) if isinstance(document, dict) else set()


def _why_no_json(given: Arguments) -> Misfit | None:
    """None if the reason is bytes, which an input that takes anything may be sent."""
    for name, value in given.items():
        try:
            json.dumps([name, value], ensure_ascii=False).encode()
        except TypeError:
            return None
        except UnicodeEncodeError:
            return Misfit("Input should be unicode, and has half a surrogate pair", ascii(name)[1:-1])
    return Misfit(_TOO_DEEP)


def _is_form(headers: Sequence[tuple[bytes, bytes]]) -> bool:
    return any(name == b"content-type" and value.lower().startswith(_FORMS) for name, value in headers)


def _adapter_for(parameters: list[Parameter]) -> tuple[pydantic.TypeAdapter[Arguments], Shape]:
    """Pydantic is left to refuse a class that it does not know, unless there are files, which are such."""

    def build(*, any_class: bool) -> tuple[pydantic.TypeAdapter[Arguments], Shape]:
        arguments = _typed_dict("Input", {each.name: _with_default(each) for each in parameters})
        arguments.__pydantic_config__ = {"arbitrary_types_allowed": any_class}
        (adapter := pydantic.TypeAdapter(arguments)).rebuild()
        return adapter, shape_of_input(adapter.core_schema)

    try:
        return build(any_class=False)
    except pydantic.PydanticSchemaGenerationError:
        if (found := build(any_class=True))[1].has_files:
            return found
        raise


def _unavailable(parameter: Parameter) -> str:
    """Why no request can fill this parameter, for the types that people expect to work."""
    name, annotation = parameter.name, parameter.annotation
    if Kind.PATH in (kind_of(annotation), kind_of(item_of(annotation))):
        return f"a client cannot choose a path on the server; annotate {name!r} as relight.Upload"
    if "starlette.requests.Request" in class_names(annotation):
        return f"a handler runs apart from the connection; annotate {name!r} as relight.Request"
    for marker in parameter.default, *getattr(annotation, "__metadata__", ()):
        if class_names(type(marker)) & _FASTAPIS_OWN:
            return f"only FastAPI fills {name!r} from {type(marker).__name__}(); use relight.Request or load"
    return ""


def _joined(one: Arguments, other: Arguments) -> Arguments:
    """The inputs in two parts of a request, such as its query and its JSON. Raises Misfit if they clash."""
    for name in one.keys() & other.keys():
        first, second = one[name], other[name]
        # A query has only text, so "3" and 3 are the same.
        if not (isinstance(first, _TEXTS) and isinstance(second, _TEXTS) and str(first) == str(second)):
            raise Misfit("Input should be sent once, and the request has two values for it", name)
    return one | other


def _with_default(parameter: Parameter) -> Any:
    default = parameter.default
    if default is Parameter.empty:
        return parameter.annotation
    field = default if isinstance(default, FieldInfo) else pydantic.Field(default)
    return Annotated[parameter.annotation, field]


def _for_task(given: Arguments, named: dict[str, Shape], leading: str) -> Arguments:
    """Fit a task's request, as the OpenAI, Cohere and other routes send it, to the handler's own names."""
    inputs = given.get("inputs")
    if isinstance(inputs, dict) and not is_b64(inputs):
        takes_objects = named.get("inputs", named.get(leading, ANYTHING)).kind in (Kind.OTHER, Kind.RECORD)
        if not takes_objects or inputs.keys() <= named.keys():
            given = codec.flatten(given, "inputs")
    key = next((each for each in (*_TASK_INPUTS, leading) if each in given), None)
    if key is None or not leading or (key not in named and leading in given):
        return given
    name, value = key if key in named else leading, given[key]
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
    if is_chat and "messages" in named and "messages" not in given and named[name].kind is Kind.TEXT:
        name = "messages"  # As in transformers' pipeline, `inputs` may be a conversation.
    if isinstance(value, str) and named[name].kind is Kind.LIST:
        value = [{"role": "user", "content": value} if name == "messages" else value]
    elif key == "messages" and named[name].kind is Kind.TEXT:
        value = _prompt_in(value)
    return {other: given[other] for other in given if other != key} | {name: value}


def _prompt_in(messages: Any) -> Any:
    match messages:
        case [{"role": "user", "content": content}]:
            return content
    raise HTTPError(400, "This model takes a prompt, so messages must hold one message, from the user")
