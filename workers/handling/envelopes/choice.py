"""Choose a request's envelope, from its route, its model's settings and its handler, and open it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ts._rows import payload
from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.formats.oip import Message, body_of, header_length_of
from workers.handling.envelopes import METADATA, V1, V2, signature, v2
from workers.handling.envelopes.instances import Instances
from workers.handling.envelopes.opened import Answered, OpenedRequest
from workers.handling.envelopes.tensor_model import TensorCall, TensorModel
from workers.messages import Field, Request
from workers.spec import ModelSpec


class Chooser:
    """`target` is the handler's instance or function, and `decode` makes a request's ordinary row."""

    def __init__(self, spec: ModelSpec, target: Any, decode: Callable[[Request], dict[str, Any]]) -> None:
        self._spec = spec
        self._target = target
        self._decode = decode
        self._declared = signature.declared(spec.yaml_config)

    @cached_property
    def _model(self) -> TensorModel | None:
        return TensorModel.of(self._target, self._declared)

    def open(self, request: Request) -> OpenedRequest:
        """Raises BadRequest."""
        if request.envelope == METADATA:
            return Answered(self._signature().document())
        if request.operation == "describe":
            return OpenedRequest([self._decode(request)])  # It has no body, and its answer is for the server.
        envelope = self._spec.envelope if request.envelope in (None, V1, V2) else request.envelope
        if envelope == "kservev2":
            return self._open_tensors(request, self._message(request))
        if request.envelope == V2:
            return self._open_v2_route(request)
        if request.envelope == V1 and envelope is None and self._wants_instances(request):
            envelope = "kserve"
        return self._open_rows(request, envelope)

    def _signature(self) -> signature.Signature:
        """It lists no tensors that the handler would refuse."""
        if (model := self._model) is None:
            return self._declared
        return signature.Signature(model.signature.platform) if model.skipped_steps else model.signature

    def _open_rows(self, request: Request, envelope: str | None) -> OpenedRequest:
        row = self._decode(request)
        if envelope == "json":
            return Instances(payload(row), decode_b64=True)
        if envelope == "kserve":
            key = "explanations" if _explains(request) else "predictions"
            return Instances(payload(row), decode_b64=False, answer_key=key)
        return OpenedRequest([payload(row) if envelope == "body" else row])

    def _wants_instances(self, request: Request) -> bool:
        """TorchServe passes the body through, which is of no use to a model with no code to read it."""
        return self._model is not None and not self._model.takes_rows and _mentions(request, "instances")

    def _open_v2_route(self, request: Request) -> OpenedRequest:
        """TorchServe passes any body through here, and whatever worked that way still does."""
        envelope, binary = self._spec.envelope, header_length_of(request) is not None
        if self._model is None:
            if binary:
                body = Field("body", v2.as_json(self._message(request)), "application/json")
                request = replace(request, fields=[body])
            return self._open_rows(request, envelope)
        worked = self._model.takes_rows or envelope
        if worked and not binary and not _mentions(request, "datatype"):
            return self._open_rows(request, envelope)
        return self._open_tensors(request, self._message(request))

    def _open_tensors(self, request: Request, message: Message) -> OpenedRequest:
        model, envelope = self._model, self._spec.envelope
        if model is None or (model.takes_rows and envelope == "kservev2"):
            return v2.TensorRows(message)
        if model.takes_rows and [tensor.datatype for tensor in message.tensors] == ["BYTES"]:
            return v2.Uploads(message, bare=envelope in ("body", "json"))
        if model.is_plain and _explains(request):
            raise BadRequest("This model gives no explanations: it is a plain function", status=501)
        return TensorCall(message, model, explain=_explains(request))

    def _message(self, request: Request) -> Message:
        message = oip.parse(*oip.split(body_of(request), header_length_of(request)), "inputs")
        spec = self._spec
        return replace(message, id=message.id or request.id, model_name=spec.name, model_version=spec.version)


def _mentions(request: Request, key: str) -> bool:
    return f'"{key}"' in codec.text(body_of(request), "replace")


def _explains(request: Request) -> bool:
    return request.operation == "explain"
