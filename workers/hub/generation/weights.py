"""Linear layers with smaller weights, on torch's own CPU kernels. A token's time goes on reading weights."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ts._optimize.optimizer import Unsafe
from ts._optimize.precision import pack_int8

MIN_WEIGHTS = 2**14  # A smaller layer gains nothing.
MIN_INT8_WEIGHTS = 2**20
_MIXED_CHANNELS = 64

Packing = Callable[[torch.Tensor, torch.Tensor | None], torch.nn.Module]  # It takes a weight and a bias.


class Joined(torch.nn.Module):
    """Linear layers that read the same input, with their outputs side by side. They are packed as one."""

    def __init__(self, *layers: torch.nn.Linear) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)  # This makes their weights count as its parameters.
        self.parts = [(layer.weight, layer.bias) for layer in layers]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        outputs = [torch.nn.functional.linear(input, *part) for part in self.parts]
        return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


class OneDnnLinear(torch.nn.Module):
    """It reads the layers' own weights. On some CPUs, torch's usual kernel is slow for a few rows."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self._parts = layer.parts if isinstance(layer, Joined) else [(layer.weight, layer.bias)]

    def forward(self, input: torch.Tensor) -> Any:
        multiply = torch.ops.mkldnn._linear_pointwise.default
        outputs = [multiply(input, weight, bias, "none", [], "") for weight, bias in self._parts]
        return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


class HalfLinear(torch.nn.Module):
    """Weights that are stored in 16 bits and multiplied in 32. It refuses any that would lose by that."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        if "fbgemm" not in torch.backends.quantized.supported_engines:
            raise Unsafe("torch has kernels for them only on x86")
        # Of weights that were saved as bfloat16, only those next to zero change, by float32's own rounding.
        lost = weight.half().float().sub_(weight).abs_().max()
        if not lost <= 4 * torch.finfo(torch.float32).eps * weight.abs().max():
            raise Unsafe("the model's weights need more than 16 bits")
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, input: torch.Tensor) -> Any:
        return _multiply(torch.ops.quantized.linear_dynamic_fp16, input, self._packed)


class Int8Linear(torch.nn.Module):
    """Weights and inputs in 8 bits, with a scale for each row of either.

    torch has one scale for a whole batch, so one client's large numbers would round another's to zero.
    A few channels of a language model are also far larger than the rest, and would leave those too few
    levels. So inputs and weights are both rotated, which spreads such channels and keeps the product.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._bias = bias
        self._rotation = _hadamard(math.gcd(weight.shape[1], _MIXED_CHANNELS))
        self._packed = pack_int8(self._rotated(weight))

    def forward(self, input: torch.Tensor) -> Any:
        rotated = self._rotated(input)
        peaks = rotated.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-30)
        scaled = rotated.div_(peaks).nan_to_num_()  # A row with a NaN gets it back from its peak.
        output = _multiply(torch.ops.quantized.linear_dynamic, scaled, self._packed).mul_(peaks)
        return output if self._bias is None else output.add_(self._bias)

    def _rotated(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.reshape(-1, self._rotation.shape[0]).mm(self._rotation).view(rows.shape)


def mostly_int8(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
    """A small layer is quicker in 16 bits, if it can have them, since its inputs then need no scaling."""
    if weight.numel() < MIN_INT8_WEIGHTS:
        with contextlib.suppress(Unsafe):
            return HalfLinear(weight, bias)
    return Int8Linear(weight, bias)


def _multiply(kernel: Any, input: torch.Tensor, weights: object) -> Any:
    # torch would ask the packed weights whether they override the call, which takes as long as a small layer.
    with torch._C.DisableTorchFunction():
        return kernel.op(input, weights)


def _hadamard(size: int) -> torch.Tensor:
    """The rotation that spreads each of `size` channels evenly over them all. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


@torch.no_grad()
def packed(model: torch.nn.Module, packing: Packing) -> torch.nn.Module:
    """A copy of the model with its large linear layers replaced. It shares every other tensor."""
    replaced = {
        id(layer): packing(weight, bias)
        for layer, weight, bias in _linear_layers(model)
        if weight.numel() >= MIN_WEIGHTS
    }
    return _replacing(model, replaced)


def on_onednn(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of the model whose large linear layers run on oneDNN. It shares every tensor."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        raise Unsafe("this build of torch has no oneDNN")
    layers = (each for each in model.modules() if type(each) in (Joined, torch.nn.Linear))
    large = (each for each in layers if sum(map(torch.numel, each.parameters())) >= MIN_WEIGHTS)
    return _replacing(model, {id(layer): OneDnnLinear(layer) for layer in large})


def _replacing(model: torch.nn.Module, replaced: dict[int, Any]) -> torch.nn.Module:
    if not replaced:
        raise Unsafe("the model has no large linear layers")
    shared = {id(each): each for each in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared | replaced)


def _linear_layers(module: Any) -> Iterator[tuple[torch.nn.Module, torch.Tensor, torch.Tensor | None]]:
    """A subclass may do more than multiply, so only these very classes count."""
    if type(module) is Joined:
        weights, biases = zip(*module.parts, strict=True)
        yield module, torch.cat(weights), None if biases[0] is None else torch.cat(biases)
    elif type(module) is torch.nn.Linear:
        yield module, module.weight, module.bias
    elif type(module) is Conv1D:  # GPT-2's linear layer.
        yield module, module.weight.T.contiguous(), module.bias
    else:
        for child in module.children():
            yield from _linear_layers(child)
