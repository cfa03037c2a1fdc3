"""The handler of a model that comes without one: JSON arrays in, JSON arrays out."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ts._optimize.optimizer import is_ours
from ts._rows import payload
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException

Tensors = list[torch.Tensor]

MAX_EXAMPLE_VALUES = 1_000_000
MAX_ROWS_AT_ONCE = 4096  # Each instance becomes a tensor, which takes far more memory than its text.

_ONNX_TYPES = {"float": "float32", "double": "float64"}
_USUAL_SIDES = (28, 32, 64, 224)  # MNIST, CIFAR, Tiny ImageNet, ImageNet.


class Input(NamedTuple):
    name: str
    dtype: torch.dtype | None  # None keeps whole numbers whole.
    shapes: list[list[int]]  # Worth trying for an example, the likeliest first.


class ArrayHandler(BaseHandler):
    """A request is the tensor that the model takes, batch dimension included, or an object of them by name.

    Under an envelope a row is one instance, without that dimension.
    """

    inputs: list[Input]

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        self.inputs = inputs_of(self.model)

    def handle(self, data: Any, context: Any) -> Any:
        self.context = context
        if self._is_describe() or self._is_explain():
            return super().handle(data, context)
        starts = range(0, len(data), MAX_ROWS_AT_ONCE)
        return [
            result for start in starts for result in self._predict(data[start : start + MAX_ROWS_AT_ONCE])
        ]

    def _predict(self, data: list[Any]) -> list[Any]:
        requests = [self._read(row) for row in data]
        # If a joint call fails its requests run again, which a subclass's code may not allow.
        joins = len(requests) > 1 and is_ours(type(self))
        if joins and (together := self._run_together(requests)) is not None:
            outputs = together
        else:
            outputs = [self._run(tensors) for tensors in requests]
        return [
            _map(lambda tensor, row=row: (tensor if _is_request(row) else tensor[0]).tolist(), output)
            for row, output in zip(data, outputs, strict=True)
        ]

    def describe_handle(self) -> Any:
        """The shapes of a request that the model is seen to accept."""
        for shapes in zip(*(each.shapes for each in self.inputs), strict=False):
            if sum(torch.Size(shape).numel() for shape in shapes) > MAX_EXAMPLE_VALUES:
                continue
            named = dict(zip((each.name for each in self.inputs), shapes, strict=True))
            try:
                self._run(self._tensors({name: torch.zeros(shape).long() for name, shape in named.items()}))
            except PredictionException:
                continue
            return {"inputShapes": named}
        return {}

    def _read(self, row: Any) -> Tensors:
        if not _is_request(row):
            return [tensor.unsqueeze(0) for tensor in self._tensors(row)]
        value = payload(row)
        try:
            value = value.encode() if isinstance(value, str) else value  # As bytes it may have a BOM.
            return self._tensors(json.loads(value) if isinstance(value, bytes | bytearray) else value)
        except (ValueError, RecursionError) as error:
            raise PredictionException(
                f"The input must be a JSON array, such as [[1, 2]]: {error}", 400
            ) from None

    def _tensors(self, value: Any) -> Tensors:
        names = [each.name for each in self.inputs]
        if not isinstance(value, dict) and len(names) <= 1:
            return [_tensor(value, self.inputs[0].dtype if names else None)]
        if not isinstance(value, dict) or (names and value.keys() != set(names)):
            raise PredictionException(f"The input must be a JSON object of arrays named {names}", 400)
        dtypes = {each.name: each.dtype for each in self.inputs} or dict.fromkeys(value)
        return [_tensor(value[name], dtype) for name, dtype in dtypes.items()]

    def _run(self, tensors: Tensors) -> Any:
        try:
            return self.inference(*map(self._to_device, tensors))
        except Exception as error:  # Each runtime has errors of its own for a wrong shape.
            if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("memory", "CUDA")):
                raise
            shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
            # TorchScript puts its source first.
            cause = " ".join(str(error).rpartition("Error: ")[2].split())
            raise PredictionException(f"The model refused the shape {shapes}: {cause}", 400) from error

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._fast_paths.to_device(tensor) if self._fast_paths.on_cuda else tensor.to(self.device)

    def _run_together(self, requests: list[Tensors]) -> list[Any] | None:
        """None where the requests, or the model's outputs, have no first dimension in common."""
        kinds = {tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors) for tensors in requests}
        leading = [{len(tensor) if tensor.dim() > 1 else 0 for tensor in tensors} for tensors in requests]
        sizes = [min(each) if len(each) == 1 else 0 for each in leading]
        if len(kinds) > 1 or not all(sizes):
            return None
        try:
            output = self._run([torch.cat(column) for column in zip(*requests, strict=True)])
            output = _map(torch.Tensor.cpu, output)  # One copy from the GPU, and not one for each request.
            return [_map(lambda tensor, i=i: tensor.split(sizes)[i], output) for i in range(len(sizes))]
        except (PredictionException, RuntimeError):
            return None


def _is_request(row: Any) -> bool:
    return isinstance(row, dict) and ("body" in row or "data" in row)


def _tensor(value: Any, dtype: torch.dtype | None) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value, dtype=dtype if dtype and dtype.is_floating_point else None)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise PredictionException(f"The input is not an array of numbers: {error}", 400) from None
    if dtype and tensor.dtype != dtype and not torch.equal(tensor.to(dtype), tensor):
        raise PredictionException(f"The input has values that the model's {dtype} cannot hold", 400)
    return tensor.to(dtype or tensor.dtype)


def _map(function: Any, output: Any) -> Any:
    """Apply it to each tensor of a model's output, which may be tuples and dicts of them."""
    if isinstance(output, torch.Tensor):
        return function(output)
    if isinstance(output, Mapping):
        return {key: _map(function, value) for key, value in output.items()}
    return [_map(function, value) for value in output] if isinstance(output, list | tuple) else output


def inputs_of(model: Any) -> list[Input]:
    """What tensors a model takes, as far as its file tells. A compiled one tells nothing."""
    if hasattr(model, "get_inputs"):
        return [_onnx_input(declared) for declared in model.get_inputs()]
    if isinstance(model, torch.fx.GraphModule):
        nodes = [node for node in model.graph.nodes if node.op == "placeholder"]
        if all(isinstance(node.meta.get("val"), torch.Tensor) for node in nodes):
            return [_exported_input(node.name, node.meta["val"]) for node in nodes]
    if isinstance(model, torch.nn.Module):
        return _module_inputs(model)
    return []


def _onnx_input(declared: Any) -> Input:
    element = declared.type.removeprefix("tensor(").removesuffix(")")
    dtype = getattr(torch, _ONNX_TYPES.get(element, element), None)
    shapes = [
        [size if isinstance(size, int) else side if axis else 1 for axis, size in enumerate(declared.shape)]
        for side in (4, *_USUAL_SIDES)
    ]
    return Input(declared.name, dtype if isinstance(dtype, torch.dtype) else None, shapes)


def _exported_input(name: str, traced: torch.Tensor) -> Input:
    shape = [size.node.hint if isinstance(size, torch.SymInt) else size for size in traced.shape]
    return Input(name, traced.dtype, [[1, *shape[1:]], shape])


def _module_inputs(model: torch.nn.Module) -> list[Input]:
    """A module records no shapes, so go by its first layer with weights."""
    dtype, shapes = torch.float32, [[1, 4]]
    for layer in model.modules():
        weight = next((each for each in layer.parameters(recurse=False) if each.dim() > 1), None)
        if weight is not None:
            if "Embedding" in getattr(layer, "original_name", type(layer).__name__):
                return [Input(name, None, shapes) for name in _argument_names(model)]
            dtype, shapes = weight.dtype, _shapes_for(list(weight.shape))
            break
    names = _argument_names(model)
    return [Input(name, dtype if len(names) == 1 else None, shapes) for name in names]


def _shapes_for(weight: list[int]) -> list[list[int]]:
    if len(weight) == 2:
        return [[1, weight[1]], [1, 4, weight[1]]]
    sides = _USUAL_SIDES if len(weight) <= 4 else _USUAL_SIDES[:2]
    return [[1, weight[1], *[side] * (len(weight) - 2)] for side in sides]


def _argument_names(model: torch.nn.Module) -> list[str]:
    """Of the arguments that have no default."""
    if schema := getattr(model.forward, "schema", None):
        return [each.name for each in schema.arguments[1:] if not each.has_default_value()]
    parameters = inspect.signature(model.forward).parameters.values()
    return [
        each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]
