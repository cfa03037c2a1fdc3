"""What tensors a loaded model takes, as far as its file tells."""

import inspect
from typing import Any, NamedTuple

import torch

_ONNX_TYPES = {"float": "float32", "double": "float64"}
_USUAL_SIDES = (28, 32, 64, 224)  # MNIST, CIFAR, Tiny ImageNet, ImageNet.


class Input(NamedTuple):
    name: str
    dtype: torch.dtype | None  # None keeps whole numbers whole.
    shapes: list[list[int]]  # Worth trying for an example, the likeliest first.


def inputs_of(model: Any) -> list[Input]:
    """Empty for a model that says nothing of itself, such as a compiled one."""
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
