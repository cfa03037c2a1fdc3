"""Read requests for a function with annotations, in each format. This is where pydantic comes in."""

from typing import Any

from relight import HTTPError
from ts._rows import PAYLOAD_NAMES
from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.handling.envelopes import arrays
from workers.handling.envelopes.instances import Instances, is_b64
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.signature import Port, Signature
from workers.handling.native import schemas, values
from workers.handling.native.annotations import Kind, bare, item_of, kind_of, members_of
from workers.handling.native.functions import Function
from workers.handling.native.inputs import Inputs
from workers.handling.native.protocols import Reader, Several, Tensors
from workers.messages import Field, Request
from workers.spec import ModelSpec

_DATATYPES = {bool: "BOOL", int: "INT64", float: "FP64"}
_MANY = (Kind.ARRAY, Kind.LIST)


class TypedReader(Reader):
    def __init__(self, spec: ModelSpec, function: Function, *, has_task: bool) -> None:
        super().__init__(spec, function)
        self._inputs = inputs = Inputs(function, has_task=has_task, upright=spec.exif_orientation)
        names = [name for name in inputs.named if name != inputs.first]  # It may only gather the others.
        self.named = {name: inputs.named[name] for name in [inputs.leading, *names] if name}

    def describe(self, predict: Function) -> dict[str, Any]:
        """The tensors are as model-config.yaml declares them, or else as the annotations suggest."""
        returns = predict.returns
        outputs = members_of(returns) if kind_of(returns) is Kind.RECORD else {"output_0": returns}
        tensors = Signature(
            "python",
            self._signature.inputs or tuple(_port(*pair) for pair in self.named.items()),
            self._signature.outputs or tuple(_port(*pair) for pair in outputs.items()),
        )
        found = {"reader": "typed", "parameters": tuple(self.named), "tensors": tensors.document()}
        return found | schemas.describe(predict, self._inputs)

    def _open_fields(self, request: Request) -> Opened:
        items, is_list = self._inputs.read(request.fields)
        return (Several if is_list else Opened)(request.id, items)

    def _open_instances(self, request: Request, envelope: str | None, beside: list[Field]) -> Opened:
        instances = Instances(request, decode_b64=False)
        values.check_count(len(instances.items))
        parameters = codec.flatten(instances.others, "parameters")
        for index, instance in enumerate(instances.items):
            try:
                instances.items[index] = self._instance(instance, parameters, beside)
            except HTTPError as error:
                raise HTTPError(error.status, f"instance {index}: {error.message}", error.headers) from None
        return instances

    def _instance(self, instance: Any, parameters: dict[str, Any], beside: list[Field]) -> Any:
        """An instance's own value comes before the parameter that all instances share."""
        leading = self._inputs.leading
        if not isinstance(instance, dict) or (is_b64(instance) and "b64" not in self.named):
            return self._inputs.combine(beside, parameters | {leading: instance})
        # KServe's clients for TorchServe call the input `data` or `body`.
        alias = next((name for name in PAYLOAD_NAMES if name in instance and name not in self.named), None)
        if leading not in instance and kind_of(self.named.get(leading)) is not Kind.OTHER:
            instance = {leading if name == alias else name: value for name, value in instance.items()}
        shared = {name: value for name, value in parameters.items() if name not in instance}
        return self._inputs.combine(beside, shared, instance)

    def _open_tensors(
        self, request_id: str, message: oip.Message, named: dict[str, Any], beside: list[Field]
    ) -> Opened:
        """An input that takes one value and is sent several makes an item for each, as in a batch."""
        inputs = self._inputs
        arrays.check_objects(message.tensors, sum(map(arrays.count_lists, message.tensors)))
        given = {tensor.name: arrays.to_numpy(tensor) for tensor in message.tensors}
        if inputs.types and len(given) == 1 and not given.keys() & inputs.named.keys():
            (array,) = given.values()
            takes_json = array.dtype == object and array.size and values.collection_in(array.flat[0])
            given = {"data" if takes_json else inputs.leading: array}  # JSON is read as a body is.
        elif unknown := given.keys() - inputs.named.keys():
            takes = ", ".join(self.named) or "none"
            raise HTTPError(422, f"The model has no input {min(unknown)!r:.80}; it has {takes}")
        if twice := named.keys() & given.keys():
            raise BadRequest(f"The request has both an input and a parameter named {twice.pop()!r:.80}")
        many = [array for name, array in given.items() if _takes_many(inputs.named.get(name), array)]
        # The first size of a batch of arrays or lists counts its items, as it does with no annotation.
        by_rows = (
            self._function.batches and inputs.leading == inputs.first and bool(many) and many[0].ndim > 1
        )
        sizes = [array.size for array in given.values() if not any(array is each for each in many)]
        count = max([1, len(many[0])] if by_rows else [1, *sizes])
        values.check_count(count)
        rows = [_row(given, index, count, by_rows) for index in range(count)]
        opened = Tensors(request_id, [self._item_in(row, named, beside) for row in rows], message)
        opened.keeps_rows, opened.as_documents = by_rows, inputs.has_task
        return opened

    def _item_in(self, given: dict[str, Any], parameters: dict[str, Any], beside: list[Field]) -> Any:
        fields, named = list(beside), dict(parameters)
        for name, array in given.items():
            annotation = self._inputs.named.get(name)
            if array.dtype == object:
                fields += [Field(name, element) for element in array.flat]
            elif kind_of(annotation) is Kind.ARRAY:
                named[name] = array
            else:
                is_one = array.size == 1 and not _takes_many(annotation, array)
                named[name] = array.item() if is_one else array.tolist()
        return self._inputs.combine(fields, named)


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


def _takes_many(annotation: Any, array: Any) -> bool:
    kind = kind_of(annotation)
    return kind in _MANY or (kind is Kind.OTHER and array.dtype != object)


def _port(name: str, annotation: Any) -> Port:
    shape: list[int] = []
    while kind_of(annotation) is Kind.LIST and len(shape) < oip.MAX_RANK:
        shape, annotation = [*shape, -1], item_of(annotation)
    if kind_of(annotation) is Kind.ARRAY:
        dtype = values.dtype_of(annotation)
        return Port(name, "FP32" if dtype is None else arrays.datatype_of(dtype), [*shape, -1])
    datatype = next((each for cls, each in _DATATYPES.items() if bare(annotation) is cls), "BYTES")
    return Port(name, "" if annotation is Any else datatype, shape or [1])
