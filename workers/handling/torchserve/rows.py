"""From a request to TorchServe's rows. Its route, its settings and its handler choose the envelope."""

import inspect
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from types import CodeType
from typing import Any

from ts._decoding import to_text
from ts._rows import payload
from ts.context import Context
from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.formats.oip import Message, Tensor
from workers.handling.envelopes import V1, V2, arrays
from workers.handling.envelopes.instances import Instances, has_key
from workers.handling.envelopes.opened import Opened
from workers.handling.envelopes.signature import CONFIG_KEY, Signature, declared_in, discover
from workers.handling.envelopes.v2 import JoinedTensors, V2Request, read_message
from workers.messages import Field, Request
from workers.spec import ModelSpec

_STEPS = ("preprocess", "postprocess", "handle")
_WITHOUT_STEPS = ("ts.torch_handler.base_handler", "ts.torch_handler.array_handler")


class TensorModel:
    """The `inference` step of a BaseHandler, which takes a request's tensors with no rows in between."""

    def __init__(self, target: Any, declared: Signature) -> None:
        self._target = target
        self._own = discover(target.model)
        # Raw tensors pass these by, which only the handler's author can know to be right.
        self.skipped_steps = [] if declared.inputs or declared.outputs else self._own_steps(*_STEPS)
        self.signature = Signature(
            self._own.platform, declared.inputs or self._own.inputs, declared.outputs or self._own.outputs
        )

    @classmethod
    def of(cls, target: Any, declared: Signature) -> "TensorModel | None":
        """None for a handler with no model, and for one that reads the protocol's JSON itself."""
        base = getattr(sys.modules.get("ts.torch_handler.base_handler"), "BaseHandler", None)
        if base is None or not isinstance(target, base) or getattr(target, "model", None) is None:
            return None
        says_so = declared.inputs or declared.outputs
        return cls(target, declared) if says_so or not _reads_inputs(type(target)) else None

    @property
    def takes_rows(self) -> bool:
        """Whether the handler has code of its own for a request's row."""
        return bool(self._own_steps("preprocess", "handle"))

    def _own_steps(self, *names: str) -> list[str]:
        steps = {name: getattr(self._target, name) for name in names}
        return [name for name, step in steps.items() if _home_of(step) not in _WITHOUT_STEPS]

    def check_takes_tensors(self) -> None:
        """Raises BadRequest if raw tensors would skip code that the handler's author counts on."""
        if self.skipped_steps:
            as_bytes = ", or send each request's body as an element of one BYTES input" * self.takes_rows
            raise BadRequest(
                f"Raw tensors would skip this handler's own {' and '.join(self.skipped_steps)}. To give them "
                f"straight to its model, declare {CONFIG_KEY} in its model-config.yaml. Otherwise use "
                f"/predictions{as_bytes}"
            )

    def infer(self, inputs: dict[str, Any], datatypes: list[str], context: Context, explain: bool) -> Any:
        handler = self._target
        handler.context = context
        values = {
            name: arrays.to_torch(array, datatype, handler.device)
            for (name, array), datatype in zip(inputs.items(), datatypes, strict=True)
        }
        first, *others = values.values()
        if explain:
            if others:
                raise BadRequest(f"An explanation takes one input, and the request has {len(values)}")
            target = context.get_request_header(0, "parameters").get("target")
            return handler.explain_handle(first, [{"target": target}])
        own = [port.name for port in self._own.inputs]
        if values.keys() <= set(own) and list(values) != own[: len(values)] and own[0] in values:
            return handler.inference(values.pop(own[0]), **values)  # Out of order, or skipping an optional.
        return handler.inference(first, *others)


class Rows:
    """`target` is the handler's instance or function."""

    def __init__(self, spec: ModelSpec, target: Any) -> None:
        self._spec = spec
        self._target = target
        self._declared = declared_in(spec.yaml_config)
        self._has_own_process = threading.current_thread() is threading.main_thread()

    @cached_property
    def model(self) -> TensorModel | None:
        """Found at the first request that needs it, since a handler may load its model late."""
        return TensorModel.of(self._target, self._declared)

    def signature(self) -> Signature:
        """It lists no tensors that the handler would refuse."""
        if (model := TensorModel.of(self._target, self._declared)) is None:
            return self._declared
        return Signature(model.signature.platform) if model.skipped_steps else model.signature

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
        # They may be one example's parts, which no handler could tell from another's.
        if len(self.items) > 1:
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


def _home_of(step: Any) -> str:
    """The module that a step's code is in. A decorator copies `__module__`, so its own code is asked."""
    while (home := getattr(step, "__globals__", {}).get("__name__", "")) == "ts.handler_utils.timer":
        step = step.__wrapped__
    return str(home)


def _reads_inputs(cls: type) -> bool:
    """TorchServe passes the body through, so a handler written for it there has the string "inputs"."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("ts.")]
    # Unwrapping also opens static and class methods.
    members = [inspect.unwrap(member) for base in own for member in vars(base).values()]
    functions = [member for member in members if inspect.isfunction(member)]
    functions += [
        helper
        for function in functions
        for helper in function.__globals__.values()
        if inspect.isfunction(helper) and helper.__globals__ is function.__globals__
    ]
    return any(_has_constant(function.__code__, "inputs") for function in functions)


def _has_constant(code: CodeType, text: str) -> bool:
    return any(
        _has_constant(constant, text) if isinstance(constant, CodeType) else constant == text
        for constant in code.co_consts
    )
