"""KServe v2, the Open Inference Protocol: a request's tensors in, and a result's out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.formats.oip import Message, Tensor
from workers.handling.envelopes import arrays
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.signature import number_in
from workers.handling.refusals import first_refusal
from workers.messages import Request
from workers.outcome import Fault
from workers.spec import ModelSpec


def read_message(request: Request, spec: ModelSpec) -> Message:
    """The request's message, with the id, name and version that its reply will carry. Raises BadRequest."""
    message = oip.parse(*oip.split(oip.body_of(request), oip.header_length_of(request)), "inputs")
    return replace(message, id=message.id or request.id, model_name=spec.name, model_version=spec.version)


class V2Request(Opened):
    keep_json = False

    def __init__(self, request_id: str, items: Any, message: Message) -> None:
        super().__init__(request_id, items)
        self.parameters = dict(message.parameters)
        self.message = replace(message, tensors=[replace(each, data=b"") for each in message.tensors])

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        raise NotImplementedError

    def wrap(self, results: Any) -> bytes | Fault:
        if isinstance(results, list) and (refusal := first_refusal(results)):
            return refusal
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
        self.reply_headers["content-type"] = "application/octet-stream" if header_length else codec.JSON
        if header_length:
            self.reply_headers[oip.HEADER_LENGTH] = str(header_length)
        return body

    def _output(self, name: str, value: Any, options: dict[str, Any]) -> Tensor:
        if unsupported := options.keys() & {"classification", "shared_memory_region"}:
            raise BadRequest(f"The output parameter {unsupported.pop()} is not supported")
        raw = bool(options.get("binary_data", self.message.parameters.get("binary_data_output")))
        # Python floats come from the arithmetic of a model, which is as wide as its inputs.
        given = {tensor.datatype for tensor in self.message.tensors}
        floats = "FP32" if given & {"FP16", "BF16", "FP32"} and "FP64" not in given else "FP64"
        return arrays.to_tensor(name, value, raw=raw, floats=floats, keep_json=self.keep_json)


def _find(name: str, values: Mapping[str, Any]) -> str:
    """The model's own name for an output."""
    if name in values:
        return name
    if (number := number_in(name)) is not None and number < len(values):
        return list(values)[number]
    raise BadRequest(f"The model has no output {name!r:.80}; it has {', '.join(values)}")
