"""What a native handler is asked, in each format of request. One request may hold several items."""

from collections.abc import Sequence
from typing import Any

from ts._rows import PAYLOAD_NAMES
from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.handling.diagnosis import first_refusal
from workers.handling.envelopes import V1, V2, arrays
from workers.handling.envelopes.instances import Instances, has_key
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.signature import Signature, declared_in
from workers.handling.envelopes.v2 import JoinedTensors, V2Request, read_message
from workers.handling.native import values
from workers.handling.native.functions import Function
from workers.handling.native.results import to_elements, to_fields, to_json
from workers.messages import Field, Request
from workers.spec import ModelSpec

# What the clients of the Open Inference Protocol say to a server, rather than to a model.
_PROTOCOLS_OWN = {
    *("binary_data_output", "content_type", "priority", "timeout"),
    *("sequence_id", "sequence_start", "sequence_end"),
}


class Reader:
    """Reads requests for a function with no annotation. An item is a body, unchecked.

    `typed.TypedReader` extends this for any other function, and only that needs pydantic.
    """

    def __init__(self, spec: ModelSpec, function: Function) -> None:
        self._spec = spec
        self._function = function
        self._signature = declared_in(spec.yaml_config)._replace(platform="python")
        self._loads: values.Loads = codec.loads
        self.named: Sequence[str] = ()  # The names that a request may use.

    def describe(self, predict: Function) -> dict[str, Any]:
        """The fields of a `Description` that the signature tells."""
        return {"reader": "plain", "tensors": self._signature.document()}

    def check_prepared(self, size_bytes: int) -> None:
        """Raises BadRequest if what `prepare` has made of one request's items is too large."""

    def open(self, request: Request) -> Opened:
        """Raises HTTPError or BadRequest."""
        envelope = self._spec.envelope if request.envelope in (None, V1) else request.envelope
        if envelope in (V2, "kservev2"):
            message = read_message(request, self._spec, self._loads)
            ours = _PROTOCOLS_OWN.difference(self.named)
            named = {name: value for name, value in message.parameters.items() if name not in ours}
            return self._open_tensors(request, message, named, _beside(request))
        is_v1 = request.envelope == V1 and "instances" not in self.named
        if envelope in ("json", "kserve") or (is_v1 and has_key(request, "instances")):
            return self._open_instances(request, envelope, _beside(request))
        return self._open_fields(request)

    def _open_fields(self, request: Request) -> Opened:
        fields = request.fields
        if len(fields) > 1:  # An empty body stands for none.
            fields = [field for field in fields if field.data or field.name != "body"]
        decode = codec.decode if self._spec.decode_input else lambda field: bytearray(field.data)
        row = {field.name: decode(field) for field in fields}
        if len(row) > 1 and "body" in row:
            _refuse(row.keys() - {"body"})
        return Opened(request.id, [self._item(row)])

    def _open_instances(self, request: Request, envelope: str | None, beside: list[Field]) -> Opened:
        instances = Instances(request, decode_b64=envelope == "json")
        _refuse([*codec.flatten(instances.others, "parameters"), *(field.name for field in beside)])
        if not self._function.batches:  # Each instance is then a call of its own.
            values.check_count(len(instances.items))
        instances.items = list(map(self._item, instances.items))
        return instances

    def _open_tensors(
        self, request: Request, message: oip.Message, named: dict[str, Any], beside: list[Field]
    ) -> Opened:
        _refuse([*named, *(field.name for field in beside)])
        batch = TensorBatch(request.id, message, self._signature)
        function = self._function
        if function.batches and not (function.streams or function.request):
            return batch
        values.check_count(batch.size or 0)
        if function.batches:
            batch.items = range(batch.size or 0)  # It is given a request, or yields a piece, for each row.
            return batch
        return Tensors(request.id, list(map(function.item, batch.argument(batch.inputs))), message)

    def _item(self, row: Any) -> Any:
        """The body, or the only upload under its customary name. A form with other fields stays a dict."""
        if isinstance(row, dict) and len(row) == 1 and ("body" in row or "data" in row):
            (row,) = row.values()
        return self._function.item(bytes(row) if isinstance(row, bytearray) else row)


class Several(Opened):
    """A task's request with a list of texts, for a handler that takes one."""

    def wrap(self, results: Any) -> Any:
        return first_refusal(results) or results


class Tensors(V2Request):
    """A request of the Open Inference Protocol whose items were taken from its tensors."""

    keeps_rows = False  # Whether even one item's result gets a first size.
    as_documents = False  # A task's labels and spans differ from item to item, so they make no columns.

    def name_outputs(self, results: Any) -> dict[str, Any]:
        """An output for each field of a result that has fields. The results of several items are stacked."""
        rows = [
            {"output_0": to_json(each)} if self.as_documents and _is_document(each) else to_fields(each)
            for each in results
        ]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise ValueError("its results have different fields, so they make no tensors")
        columns = {name: [to_elements(row[name]) for row in rows] for name in rows[0]}
        return columns if len(rows) > 1 or self.keeps_rows else {name: columns[name][0] for name in columns}


class TensorBatch(JoinedTensors):
    """For an untyped `predict`. One input is the batch, and several make a batch of dicts."""

    def __init__(self, request_id: str, message: oip.Message, signature: Signature) -> None:
        super().__init__(request_id, message, signature)
        if self.size is None:
            raise BadRequest("This model takes a batch, so every input needs the same first size")
        if len(message.tensors) > 1:  # Each row becomes a dict of arrays, which are large objects.
            each_row = 2 + sum(1 + (len(tensor.shape) + 2) // 4 for tensor in message.tensors)
            arrays.check_objects(message.tensors, self.size * each_row)

    def argument(self, inputs: dict[str, Any]) -> Any:
        columns = [array.tolist() if array.dtype == object else array for array in inputs.values()]
        if len(columns) == 1:
            return columns[0]
        return [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]

    def leaves(self, result: Any) -> list[tuple[str, Any]]:
        if not isinstance(result, list):
            return super().leaves(result)
        keys = result[0].keys() if result and isinstance(result[0], dict) else ()
        if keys and all(_has_arrays(row, keys) for row in result):
            return [(str(key), [row[key] for row in result]) for key in keys]
        return [("", result)]


def _beside(request: Request) -> list[Field]:
    """What a form or the query gives beside a message. It goes to each of the message's items."""
    return [field for field in request.fields if field.name not in PAYLOAD_NAMES]


def _refuse(unknown: Any) -> None:
    if unknown:
        raise values.refusal([(name, None) for name in sorted(unknown)])


def _has_arrays(row: Any, keys: Any) -> bool:
    return isinstance(row, dict) and row.keys() == keys and all(map(arrays.is_array, row.values()))


def _is_document(result: Any) -> bool:
    return isinstance(result, dict) or (
        isinstance(result, list) and all(isinstance(each, dict) for each in result)
    )
