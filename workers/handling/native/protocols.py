"""What a typed handler is asked, in each format of request. One request may make several calls."""

from dataclasses import dataclass, replace
from typing import Any

from relight import HTTPError
from ts._rows import PAYLOAD_NAMES
from ts.context import RequestProcessor
from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.handling.envelopes import V1, V2, arrays
from workers.handling.envelopes.signature import Port, Signature, declared
from workers.handling.envelopes.v2 import V2Request
from workers.handling.native import files, results, tasks, values
from workers.handling.native.annotations import Kind, bare, item_of, kind_of, members_of
from workers.handling.native.forms import Form
from workers.handling.native.inputs import Arguments, Inputs, check_count
from workers.handling.native.returns import Narrowed
from workers.messages import Field, Request
from workers.spec import ModelSpec

_DATATYPES = {bool: "BOOL", int: "INT64", float: "FP64"}
_MANY = (Kind.ARRAY, Kind.LIST)


@dataclass(slots=True)
class Asked:
    """As it stands, a request that is one call, and takes its result as it is."""

    calls: list[Arguments]
    may_stream = True

    def wrap(self, answers: list[Any], response: RequestProcessor) -> Any:
        """The reply's value, from a result for each call. It may set the response's headers."""
        return answers[0]


class Several(Asked):
    """A task's request with a list of texts, for a handler that takes one."""

    may_stream = False

    def wrap(self, answers: list[Any], response: RequestProcessor) -> Any:
        return answers


class Instances(Several):
    def wrap(self, answers: list[Any], response: RequestProcessor) -> Any:
        return {"predictions": answers}


class Tensors(Several):
    def __init__(self, calls: list[Arguments], message: oip.Message) -> None:
        super().__init__(calls)
        self._message = message

    def wrap(self, answers: list[Any], response: RequestProcessor) -> Any:
        return _Outputs(self._message, []).wrap(answers, response)


class _Outputs(V2Request):
    def name_outputs(self, results: Any) -> dict[str, Any]:
        """An output for each field of a result that has fields. The results of several calls are stacked."""
        rows = [_fields_of(result) for result in results]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise ValueError("its results have different fields, so they make no tensors")
        columns = {name: [_element(row[name]) for row in rows] for name in rows[0]}
        return columns if len(rows) > 1 else {name: column[0] for name, column in columns.items()}


class Protocols:
    def __init__(self, spec: ModelSpec, inputs: Inputs, task: str | None) -> None:
        self._spec = spec
        self._inputs = inputs
        self._task = task

    def open(self, request: Request) -> Asked:
        """Raises HTTPError or BadRequest."""
        envelope = self._spec.envelope if request.envelope in (None, V1) else request.envelope
        if envelope in (V2, "kservev2"):
            return self._open_tensors(request)
        if envelope in ("json", "kserve") or (request.envelope == V1 and self._has_instances(request)):
            return self._open_instances(codec.json_object(oip.body_of(request)), self._beside(request))
        if self._task:
            calls, is_list = tasks.read(request, self._inputs)
            return Several(calls) if is_list else Asked(calls)
        return Asked([self._inputs.read(request.fields)])

    def _beside(self, request: Request) -> list[Field]:
        """The inputs that a form or the query gives beside a message. They go to each of its calls."""
        others = (field for field in request.fields if field.name not in PAYLOAD_NAMES)
        return [field for field in others if field.filename or field.name in self._inputs.named]

    def _has_instances(self, request: Request) -> bool:
        document = values.collection_in(oip.body_of(request))
        return isinstance(document, dict) and "instances" in document.keys() - self._inputs.named.keys()

    def _open_instances(self, document: dict[str, Any], beside: list[Field]) -> Asked:
        instances, parameters = document.get("instances"), document.get("parameters") or {}
        if not (isinstance(instances, list) and instances and isinstance(parameters, dict)):
            raise BadRequest('The body needs "instances", a list of inputs; any "parameters" are an object')
        check_count(len(instances))
        calls = []
        for index, each in enumerate(instances):
            is_named = isinstance(each, dict) and ("b64" not in each or "b64" in self._inputs.named)
            try:
                calls.append(
                    self._inputs.combine(
                        beside, parameters | (each if is_named else {self._inputs.leading: each})
                    )
                )
            except HTTPError as error:
                raise HTTPError(error.status, f"instance {index}: {error.message}", error.headers) from None
        return Instances(calls)

    def _open_tensors(self, request: Request) -> Asked:
        """An input that takes one value and is sent several makes a call for each, as in a batch."""
        message = oip.parse(*oip.split(oip.body_of(request), oip.header_length_of(request)), "inputs")
        spec, inputs, named = self._spec, self._inputs, self._inputs.named
        arrays.check_objects(message.tensors, sum(map(arrays.count_lists, message.tensors)))
        given = {tensor.name: arrays.to_numpy(tensor) for tensor in message.tensors}
        if inputs.types and len(given) == 1 and not given.keys() & named.keys():
            (array,) = given.values()
            takes_json = array.dtype == object and array.size and values.collection_in(array.flat[0])
            given = {inputs.first if takes_json else inputs.leading: array}
        if unknown := given.keys() - named.keys():
            takes = ", ".join(_named(inputs)) or "none"
            raise BadRequest(f"The model has no input {unknown.pop()!r:.80}; it has {takes}")
        sizes = [array.size for name, array in given.items() if not _takes_many(named[name], array)]
        count = max([1, *sizes])
        check_count(count)
        parameters = {name: value for name, value in message.parameters.items() if name in named}
        if twice := parameters.keys() & given.keys():
            raise BadRequest(f"The request has both an input and a parameter named {twice.pop()!r:.80}")
        beside = self._beside(request)
        calls = [self._call_on(_row(given, index, count), parameters, beside) for index in range(count)]
        message = replace(message, model_name=spec.name, model_version=spec.version)
        return Tensors(calls, replace(message, id=message.id or request.id))

    def _call_on(self, given: dict[str, Any], parameters: dict[str, Any], beside: list[Field]) -> Arguments:
        fields, document = list(beside), dict(parameters)
        for name, array in given.items():
            annotation = self._inputs.named[name]
            if array.dtype == object:
                fields += [Field(name, element) for element in array.flat]
            elif kind_of(annotation) is Kind.ARRAY:
                document[name] = array
            else:
                is_one = array.size == 1 and not _takes_many(annotation, array)
                document[name] = array.item() if is_one else array.tolist()
        return self._inputs.combine(fields, document)


def metadata(spec: ModelSpec, form: Form, inputs: Inputs) -> dict[str, Any]:
    """The model's tensors, as model-config.yaml declares them or else as its annotations suggest."""
    own = declared(spec.yaml_config)
    outputs = members_of(form.returns) if kind_of(form.returns) is Kind.RECORD else {"output_0": form.returns}
    ports = (tuple(_port(*pair) for pair in each.items()) for each in (_named(inputs), outputs))
    return Signature(
        "python", *(given or found for given, found in zip(own[1:], ports, strict=True))
    ).document()


def _named(inputs: Inputs) -> dict[str, Any]:
    """The inputs, without the parameter that only gathers some of them."""
    is_spread = inputs.leading != inputs.first
    return {name: each for name, each in inputs.named.items() if not (is_spread and name == inputs.first)}


def _row(given: dict[str, Any], index: int, count: int) -> dict[str, Any]:
    """One call's part of each tensor. A tensor of one element goes to every call."""
    if count == 1:
        return given
    for name, array in given.items():
        if array.size != 1 and array.shape[0] != count:
            raise BadRequest(f"The input {name!r} must have one element, or a first size of {count}")
    return {name: array if array.size == 1 else array[index, ...] for name, array in given.items()}


def _takes_many(annotation: Any, array: Any) -> bool:
    kind = kind_of(annotation)
    return kind in _MANY or (kind is Kind.OTHER and array.dtype != object)


def _port(name: str, annotation: Any) -> Port:
    shape: list[int] = []
    while kind_of(annotation) is Kind.LIST and len(shape) < oip.MAX_RANK:
        shape, annotation = [*shape, -1], item_of(annotation)
    if kind_of(annotation) is Kind.ARRAY:
        dtype = files.dtype_of(annotation)
        return Port(name, "FP32" if dtype is None else arrays.datatype_of(dtype), [*shape, -1])
    datatype = next((each for cls, each in _DATATYPES.items() if bare(annotation) is cls), "BYTES")
    return Port(name, "" if annotation is Any else datatype, shape or [1])


def _fields_of(result: Any) -> dict[str, Any]:
    if isinstance(result, Narrowed):
        result = result.serializer.to_python(result.value, by_alias=True)
    elif kind_of(type(result)) is Kind.RECORD:
        result = result.model_dump(by_alias=True) if hasattr(result, "model_dump") else vars(result)
    if not isinstance(result, dict) or not result:
        return {"output_0": result}
    return {str(name): value for name, value in result.items()}


def _element(value: Any) -> Any:
    """Numbers stay as they are. Anything else is BYTES: text, a file's contents, or JSON."""
    if isinstance(value, list | tuple):
        return [_element(each) for each in value]
    return value if isinstance(value, int | float) or arrays.is_array(value) else results.encode(value)[0]
