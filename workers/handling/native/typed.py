"""Read requests for a function with annotations, in each format. This is where pydantic comes in."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from relight import HTTPError
from ts._rows import PAYLOAD_NAMES
from workers.errors import BadRequest
from workers.formats import oip
from workers.handling.envelopes import arrays
from workers.handling.envelopes.instances import Instances, is_b64
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.signature import Port, Signature
from workers.handling.native import schemas, values
from workers.handling.native.annotations import Kind
from workers.handling.native.functions import Function
from workers.handling.native.inputs import Arguments, Inputs
from workers.handling.native.protocols import Reader, Several, Tensors
from workers.handling.native.shapes import ANYTHING, Shape, shape_of_result
from workers.messages import Field, Request
from workers.spec import ModelSpec

_DATATYPES = {("bool",): "BOOL", ("int",): "INT64", ("float",): "FP64", ("float", "int"): "FP64"}
_MANY = (Kind.ARRAY, Kind.LIST)


class TypedReader(Reader):
    def __init__(self, spec: ModelSpec, function: Function, *, has_task: bool) -> None:
        super().__init__(spec, function)
        self._inputs = inputs = Inputs(spec, function, has_task=has_task)
        self._loads = inputs.converter.loads
        names = [name for name in inputs.named if name != inputs.first]  # It may only gather the others.
        self.named = list(dict.fromkeys([*inputs.published, *names]))

    def describe(self, predict: Function) -> dict[str, Any]:
        """The tensors are as model-config.yaml declares them, or else as the annotations suggest."""
        inputs, result = self._inputs, shape_of_result(predict.returns)
        has_columns = result.members and not inputs.has_task
        outputs = result.members if has_columns else {"output_0": result}
        tensors = Signature(
            "python",
            self._signature.inputs or tuple(_port(name, inputs.named[name]) for name in inputs.published),
            self._signature.outputs or tuple(_port(*pair) for pair in outputs.items()),
        )
        found = {"reader": "typed", "parameters": tuple(self.named), "tensors": tensors.document()}
        return found | schemas.describe(predict, inputs)

    def check_prepared(self, size_bytes: int) -> None:
        if self._inputs.converter.takes_pictures:
            from ts._pictures import UnreadablePicture, check_prepared  # Most handlers do without Pillow.

            try:
                check_prepared(size_bytes)
            except UnreadablePicture as error:
                raise BadRequest(str(error)) from None

    def _open_fields(self, request: Request) -> Opened:
        items, is_list = self._inputs.read(request)
        return (Several if is_list else Opened)(request.id, items)

    def _open_instances(self, request: Request, envelope: str | None, beside: list[Field]) -> Opened:
        instances = Instances(request, decode_b64=False, loads=self._loads)
        values.check_count(len(instances.items))
        parameters = self._inputs.with_parameters(instances.others)
        self._inputs.check_shared(request, len(instances.items), [parameters, beside])
        gathered = _numbered(lambda each: self._instance(each, parameters, beside), instances.items)
        self._inputs.check_pictures(gathered)
        instances.items = _numbered(self._inputs.item, gathered)
        return instances

    def _instance(self, instance: Any, parameters: Arguments, beside: list[Field]) -> Arguments:
        """An instance's own value comes before the parameter that all instances share."""
        inputs, leading = self._inputs, self._inputs.leading
        if not isinstance(instance, dict) or (is_b64(instance) and "b64" not in self.named):
            return inputs.gather(beside, parameters | {leading: instance})
        # KServe's clients for TorchServe call the input `data` or `body`.
        alias = next((name for name in PAYLOAD_NAMES if name in instance and name not in self.named), None)
        if leading not in instance and inputs.named.get(leading, ANYTHING).kind is not Kind.OTHER:
            instance = {leading if name == alias else name: value for name, value in instance.items()}
        shared = {name: value for name, value in parameters.items() if name not in instance}
        return inputs.gather(beside, shared, instance)

    def _open_tensors(
        self, request: Request, message: oip.Message, named: dict[str, Any], beside: list[Field]
    ) -> Opened:
        """An input that takes one value and is sent several makes an item for each, as in a batch."""
        inputs = self._inputs
        arrays.check_objects(message.tensors, sum(map(arrays.count_lists, message.tensors)))
        given = {tensor.name: arrays.to_numpy(tensor) for tensor in message.tensors}
        if inputs.count and len(given) == 1 and not given.keys() & inputs.named.keys():
            (array,) = given.values()
            takes_json = array.dtype == object and array.size and values.collection_in(array.flat[0])
            given = {"data" if takes_json else inputs.leading: array}  # JSON is read as a body is.
        elif unknown := given.keys() - inputs.named.keys():
            takes = ", ".join(inputs.published) or "none"
            raise HTTPError(422, f"The model has no input {min(unknown)!r:.80}; it has {takes}")
        if twice := named.keys() & given.keys():
            raise BadRequest(f"The request has both an input and a parameter named {twice.pop()!r:.80}")
        shapes = [inputs.named.get(name, ANYTHING) for name in given]
        if inputs.converter.takes_decimals:
            given = dict(zip(given, map(_with_digits, shapes, message.tensors, given.values()), strict=True))
        many = [
            array for shape, array in zip(shapes, given.values(), strict=True) if _takes_many(shape, array)
        ]
        # The first size of a batch of arrays or lists counts its items, as it does with no annotation.
        by_rows = (
            self._function.batches and inputs.leading == inputs.first and bool(many) and many[0].ndim > 1
        )
        sizes = [array.size for array in given.values() if not any(array is each for each in many)]
        count = max([1, len(many[0])] if by_rows else [1, *sizes])
        values.check_count(count)
        lone = [array.item() for array in given.values() if array.size == 1]
        inputs.check_shared(request, count, [named, beside, lone])
        rows = [self._gather(_row(given, index, count, by_rows), named, beside) for index in range(count)]
        inputs.check_pictures(rows)
        opened = Tensors(request.id, list(map(inputs.item, rows)), message)
        opened.keeps_rows, opened.as_documents = by_rows, inputs.has_task
        return opened

    def _gather(self, given: dict[str, Any], parameters: Arguments, beside: list[Field]) -> Arguments:
        inputs, fields, named = self._inputs, list(beside), dict(parameters)
        for name, array in given.items():
            if (shape := inputs.named.get(name)) is None or _is_whole_request(name, array):
                fields += [Field(name, element) for element in array.flat]
            elif array.dtype == object:
                named[name] = inputs.refusing(values.at, name, inputs.converter.from_elements, shape, array)
            elif shape.kind is Kind.ARRAY:
                named[name] = array
            else:
                is_one = array.size == 1 and not _takes_many(shape, array)
                named[name] = array.item() if is_one else array.tolist()
        return inputs.gather(fields, named)


def _numbered(step: Callable[[Any], Any], instances: Iterable[Any]) -> list[Any]:
    """Run a step for each instance. A refusal says which one it concerns."""
    done: list[Any] = []
    try:
        done.extend(map(step, instances))
    except HTTPError as error:
        raise HTTPError(error.status, f"instance {len(done)}: {error.message}", error.headers) from None
    return done


def _with_digits(shape: Shape, tensor: oip.Tensor, array: Any) -> Any:
    """Floats for a decimal become text: the digits that were sent, or the fewest that the float needs."""
    if array.dtype.kind != "f" or not any("decimal" in each.types for each in shape.within()):
        return array
    if isinstance(tensor.data, bytes):
        return array.astype(bytes).astype(object)
    return arrays.to_numpy(replace(tensor, datatype="BYTES"))


def _row(given: dict[str, Any], index: int, count: int, by_rows: bool) -> dict[str, Any]:
    """One item's part of each tensor. A tensor of one element goes to every item."""
    if by_rows:
        return {name: array[index] if len(array) else array for name, array in given.items()}
    if count == 1:
        return given
    for name, array in given.items():
        if array.size != 1 and array.shape[0] != count:
            raise BadRequest(f"The input {name!r} must have one element, or a first size of {count}")
    return {name: array if array.size == 1 else array[index, ...] for name, array in given.items()}


def _is_whole_request(name: str, array: Any) -> bool:
    """Whether a tensor that is named like an input is rather JSON with all of them, as a form's may be."""
    is_one_text = array.dtype == object and array.size == 1
    return name in PAYLOAD_NAMES and is_one_text and name in (values.collection_in(array.item()) or ())


def _takes_many(shape: Shape, array: Any) -> bool:
    return shape.kind in _MANY or (shape.kind is Kind.OTHER and array.dtype != object)


def _port(name: str, shape: Shape) -> Port:
    sizes: list[int] = []
    level = {shape}  # The items of a tuple may differ.
    while level and all(each.kind is Kind.LIST for each in level) and len(sizes) < oip.MAX_RANK:
        counts = {len(each.places) if "list" in each.types and not each.items else -1 for each in level}
        sizes.append(counts.pop() if len(counts) == 1 else -1)
        level = {item for each in level for item in [*each.places, each.items] if item}
    if array := next((each for each in level if each.kind is Kind.ARRAY), None):
        dtype = values.dtype_of(array.annotation)
        return Port(name, "FP32" if dtype is None else arrays.datatype_of(dtype), [*sizes, -1])
    types = {kind for each in level for kind in each.types} - {"none"}
    has_texts = any(isinstance(choice, str) for each in level for choice in each.choices.values())
    datatype = "BYTES" if has_texts else _DATATYPES.get(tuple(sorted(types)), "BYTES")
    is_unknown = types == {"any"} and all(each.annotation is Any for each in level)
    return Port(name, "" if is_unknown else datatype, sizes or [1])
