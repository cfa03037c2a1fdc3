"""Requests of the Open Inference Protocol whose tensors become a handler's rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ts.context import RequestProcessor
from workers.errors import BadRequest
from workers.formats import oip
from workers.formats.oip import Message, Tensor
from workers.handling.envelopes import arrays
from workers.handling.envelopes.opened import OpenedRequest
from workers.handling.envelopes.signature import number_in
from workers.handling.native.refusals import first_refusal
from workers.outcome import Fault


class V2Request(OpenedRequest):
    """`message` has the id, name and version that the reply will carry."""

    keep_json = False

    def __init__(self, message: Message, rows: list[Any]) -> None:
        super().__init__(rows)
        self.message = message
        self.parameters = dict(message.parameters)

    def takes_any_count(self) -> bool:
        return True

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        raise NotImplementedError

    def wrap(self, results: Any, response: RequestProcessor) -> bytes | Fault:
        values = self.name_outputs(results)
        for value in values.values():
            if refusal := first_refusal(value if isinstance(value, list) else [value]):
                return refusal
        asked = self.message.outputs or {name: {} for name in values}
        found = {name: _find(name, values) for name in asked}
        if len(set(found.values())) < len(found):  # Each spelling of a number would cost another copy.
            raise BadRequest('Two of "outputs" name the same output')
        outputs = [self._output(name, values[found[name]], options) for name, options in asked.items()]
        reply = replace(self.message, tensors=outputs, parameters={}, outputs={})
        body, header_length = oip.encode(reply, "outputs")
        if header_length is None:
            response.add_response_property("content-type", "application/json")
        else:
            response.add_response_property("content-type", "application/octet-stream")
            response.add_response_property(oip.HEADER_LENGTH, str(header_length))
        return body

    def _output(self, name: str, value: Any, options: dict[str, Any]) -> Tensor:
        if unsupported := options.keys() & {"classification", "shared_memory_region"}:
            raise BadRequest(f"The output parameter {unsupported.pop()} is not supported")
        raw = bool(options.get("binary_data", self.message.parameters.get("binary_data_output")))
        # Python floats come from the arithmetic of a model, which is as wide as its inputs.
        given = {tensor.datatype for tensor in self.message.tensors}
        floats = "FP32" if given & {"FP16", "BF16", "FP32"} and "FP64" not in given else "FP64"
        return arrays.to_tensor(name, value, raw=raw, floats=floats, keep_json=self.keep_json)


class TensorRows(V2Request):
    """TorchServe's `kservev2`: a row for each input, and an output, named after it, for each result."""

    keep_json = True

    def __init__(self, message: Message) -> None:
        arrays.check_objects(message.tensors, sum(map(arrays.count_lists, message.tensors)))
        super().__init__(message, [_row(tensor) for tensor in message.tensors])
        if len(self.rows) > 1:  # They may be one example's parts, which no handler could tell from another's.
            self.key = object()

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        names = [tensor.name for tensor in self.message.tensors]
        for index in range(len(names), len(results)):
            names.append(f"output_{index}")
            while names[-1] in names[:-1]:
                names[-1] += "_"
        return dict(zip(names, results, strict=False))


class Uploads(V2Request):
    """Each element of one BYTES input is the body of a request, such as an image file."""

    def __init__(self, message: Message, *, bare: bool) -> None:
        items = [bytearray(item) for item in arrays.to_numpy(message.tensors[0]).flat]
        if not items:
            raise BadRequest("The input has no elements")
        super().__init__(message, items if bare else [{"body": item} for item in items])

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        return {"output_0": results}


def as_json(message: Message) -> bytes:
    """The request with no raw data in it, for a handler that reads the protocol itself."""
    inputs = [
        replace(tensor, data=arrays.to_nested(replace(tensor, shape=[-1]))) for tensor in message.tensors
    ]
    if any(isinstance(item, bytes) for each in inputs if each.datatype == "BYTES" for item in each.data):
        raise BadRequest("This model's handler reads JSON, so its BYTES inputs must be UTF-8 text")
    return oip.encode(replace(message, tensors=inputs, model_name="", model_version=""), "inputs")[0]


def _row(tensor: Tensor) -> dict[str, Any]:
    if tensor.datatype == "BYTES" and set(tensor.shape) <= {1}:
        data = arrays.to_nested(replace(tensor, shape=[]))  # TorchServe's handlers expect the element alone.
    else:
        data = arrays.to_nested(tensor)
    row = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "data": data}
    return row | ({"parameters": tensor.parameters} if tensor.parameters else {})


def _find(name: str, values: Mapping[str, Any]) -> str:
    """The model's own name for an output."""
    if name in values:
        return name
    if (number := number_in(name)) is not None and number < len(values):
        return list(values)[number]
    raise BadRequest(f"The model has no output {name!r:.80}; it has {', '.join(values)}")
