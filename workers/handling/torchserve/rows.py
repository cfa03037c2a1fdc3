"""From a request to TorchServe's rows. Its route, its settings and its handler choose the envelope."""

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ts._decoding import to_text
from ts._rows import payload
from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.formats.oip import Message, Tensor
from workers.handling.envelopes import V1, V2, arrays, signature
from workers.handling.envelopes.instances import Instances, has_key
from workers.handling.envelopes.joined import JoinedTensors
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.v2 import V2Request, read_message
from workers.handling.torchserve.tensor_model import TensorModel
from workers.messages import Field, Request
from workers.spec import ModelSpec


class Rows:
    """`target` is the handler's instance or function."""

    def __init__(self, spec: ModelSpec, target: Any) -> None:
        self._spec = spec
        self._target = target
        self._declared = signature.declared(spec.yaml_config)
        self._has_own_process = threading.current_thread() is threading.main_thread()

    @cached_property
    def model(self) -> TensorModel | None:
        """Found at the first request that needs it, since a handler may load its model late."""
        return TensorModel.of(self._target, self._declared)

    def signature(self) -> signature.Signature:
        """It lists no tensors that the handler would refuse."""
        if (model := TensorModel.of(self._target, self._declared)) is None:
            return self._declared
        return signature.Signature(model.signature.platform) if model.skipped_steps else model.signature

    def row(self, request: Request) -> dict[str, Any]:
        """The row of a request with no envelope."""
        # TorchServe's worker reads this variable for each request, so its handlers can set it for themselves.
        switch = os.environ.get("TS_DECODE_INPUT_REQUEST") if self._has_own_process else None
        if self._spec.decode_input if switch is None else switch == "true":
            return {field.name: codec.decode(field) for field in request.fields}
        return {field.name: bytearray(field.data) for field in request.fields}

    def without_raw_tensors(self, request: Request) -> Request:
        """The request as JSON alone, for a handler that reads the protocol itself. Raises BadRequest."""
        if request.envelope != V2 or not request.fields or oip.header_length_of(request) is None:
            return request  # With continuousBatching, a request has no fields after its first step.
        return replace(
            request, fields=[Field("body", as_json(read_message(request, self._spec)), codec.JSON)]
        )

    def open(self, request: Request) -> Opened:
        """Raises BadRequest."""
        if request.operation == "describe":  # It has no body, and its answer is for the server.
            return self._open_rows(request, None)
        envelope = self._spec.envelope if request.envelope in (None, V1, V2) else request.envelope
        if envelope == "kservev2":
            return self._open_tensors(request)
        if request.envelope == V2:
            return self._open_v2_route(request)
        if request.envelope == V1 and envelope is None and self._wants_instances(request):
            envelope = "kserve"
        return self._open_rows(request, envelope)

    def _open_rows(self, request: Request, envelope: str | None) -> Opened:
        if envelope not in ("json", "kserve"):
            row = self.row(request)
            return Opened(request.id, [payload(row) if envelope == "body" else row])
        key = "explanations" if envelope == "kserve" and request.operation == "explain" else "predictions"
        instances = Instances(request, decode_b64=envelope == "json", answer_key=key)
        instances.any_count = True  # TorchServe never counts, and it explains only the first instance.
        return instances

    def _wants_instances(self, request: Request) -> bool:
        """TorchServe passes the body through, which is of no use to a model with no code to read it."""
        return self.model is not None and not self.model.takes_rows and has_key(request, "instances")

    def _open_v2_route(self, request: Request) -> Opened:
        """TorchServe passes any body through here, and whatever worked that way still does."""
        envelope, binary = self._spec.envelope, oip.header_length_of(request) is not None
        if self.model is None:
            return self._open_rows(self.without_raw_tensors(request), envelope)
        worked = self.model.takes_rows or envelope
        if worked and not binary and '"datatype"' not in to_text(oip.body_of(request), "replace"):
            return self._open_rows(request, envelope)
        return self._open_tensors(request)

    def _open_tensors(self, request: Request) -> Opened:
        model, envelope, message = self.model, self._spec.envelope, read_message(request, self._spec)
        if model is None or (model.takes_rows and envelope == "kservev2"):
            return TensorRows(request.id, message)
        if model.takes_rows and [tensor.datatype for tensor in message.tensors] == ["BYTES"]:
            return Uploads(request.id, message, bare=envelope in ("body", "json"))
        model.check_takes_tensors()
        tensors = JoinedTensors(request.id, message, model.signature)
        if "BYTES" in tensors.datatypes:
            raise BadRequest("This model takes tensors of numbers, not BYTES")
        return tensors


class TensorRows(V2Request):
    """TorchServe's `kservev2`: a row for each input, and an output, named after it, for each result."""

    any_count = keep_json = True

    def __init__(self, request_id: str, message: Message) -> None:
        arrays.check_objects(message.tensors, sum(map(arrays.count_lists, message.tensors)))
        super().__init__(request_id, [_row(tensor) for tensor in message.tensors], message)
        if (
            len(self.items) > 1
        ):  # They may be one example's parts, which no handler could tell from another's.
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

    any_count = True

    def __init__(self, request_id: str, message: Message, *, bare: bool) -> None:
        items = [bytearray(item) for item in arrays.to_numpy(message.tensors[0]).flat]
        if not items:
            raise BadRequest("The input has no elements")
        super().__init__(request_id, items if bare else [{"body": item} for item in items], message)

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        return {"output_0": results}


def as_json(message: Message) -> bytes:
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
