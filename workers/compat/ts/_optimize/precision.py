"""Copies of a model that compute with fewer bits. The original is kept, to check against and go back to."""

import contextlib
import copy
import math
import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ts._optimize.checks import Judge, copied, int8_tolerance, map_tensors
from ts._optimize.optimizer import Unsafe
from ts._optimize.state import ModelState
from ts._optimize.writes import WeightWrites

Run = Callable[[Any], Any]  # Runs the given model on a sample.
Shared = dict[int, Any]  # By id, what a copy holds in place of a copy of that object.

MIN_INT8_WEIGHTS = 2**14  # A smaller layer, such as a classifier's head, gains nothing.
MAX_LAYER_GROUPS = 40  # Each costs a forward pass or two at load, if some must stay in float32.
OUTLIER = 8  # An input channel this many times the usual one would leave the others too few levels.


class Precision(NamedTuple):
    name: str
    tolerance: float
    dtype: torch.dtype  # Of the copy's floating inputs.
    make: Callable[[torch.nn.Module, Run, Shared], torch.nn.Module]


class Changed(Exception):
    """Names what the copy has changed in itself. Only the original may do that, so it must run instead."""


class Copy:
    """A model in a lower precision. `state` is the original's, and `run(model, inputs)` calls either one."""

    def __init__(
        self,
        precision: Precision,
        model: torch.nn.Module,
        state: ModelState,
        run: Callable[[Any, Any], Any],
        sample: Any,
        *,
        watch_weights: bool,
    ) -> None:
        self.name, self.tolerance, self._dtype = precision.name, precision.tolerance, precision.dtype
        # A copy of a counter or a generator would go its own way unseen.
        shared = {id(each): each for each in state.opaque}
        self._model = precision.make(model, lambda model: run(model, copied(sample)), shared)
        self._run = run
        self._state = ModelState(self._model)
        held = set(map(id, self._state.tensors))
        self.writes = WeightWrites(each for each in state.tensors if watch_weights and id(each) not in held)

    def __call__(self, inputs: Any) -> Any:
        """Runs on a copy of the inputs in this precision, and gives the output in float32."""
        output = self._run(self._model, map_tensors(lambda each: _cast(each, self._dtype), inputs))
        if name := self._state.change():
            raise Changed(name)
        return map_tensors(lambda each: each.float() if each.dtype == self._dtype else each, output)


def candidates(device: str, *, vectors: bool) -> Iterator[Precision]:
    if device != "cpu":
        yield Precision("float16", 0.02, torch.float16, partial(_converted, torch.float16))
    # bfloat16 is coarser, but does not overflow. A CPU without instructions for it is several times slower.
    if device != "cpu" or _cpu_has_bfloat16():
        yield Precision("bfloat16", 0.05, torch.bfloat16, partial(_converted, torch.bfloat16))
    if device == "cpu":
        tolerance = int8_tolerance(vectors=vectors)
        # Half of it, since clients' inputs will be harder than the sample.
        yield Precision("int8", tolerance, torch.float32, partial(_quantized, tolerance / 2))


def _cpu_has_bfloat16() -> bool:
    if platform.machine() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # type: ignore[no-untyped-call]
    return torch.cpu._is_avx512_bf16_supported()


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype if tensor.dtype == torch.float32 else tensor.dtype, copy=True)


def _copy_with(model: torch.nn.Module, shared: Shared) -> torch.nn.Module:
    # Outside inference mode, the copy's tensors count the writes to them.
    with torch.inference_mode(False), torch.no_grad():
        return copy.deepcopy(model, shared)


def _converted(dtype: torch.dtype, model: torch.nn.Module, run: Run, shared: Shared) -> torch.nn.Module:
    weights = [each for each in model.parameters() if each.dtype == torch.float32]
    if not weights:
        raise Unsafe("the model has no float32 weights")
    with torch.inference_mode(False), torch.no_grad():
        smaller = {id(each): torch.nn.Parameter(each.to(dtype), requires_grad=False) for each in weights}
        return _copy_with(model, shared | smaller).to(dtype)


def _quantized(aim: float, model: torch.nn.Module, run: Run, shared: Shared) -> torch.nn.Module:
    peaks = _input_peaks(model, run)
    if not peaks:
        raise Unsafe("the model has no large torch.nn.Linear layers to replace")
    shared = shared | {id(each): each for each in model.parameters()}
    whole = {layer: Int8Linear(layer, peak) for layer, peak in peaks.items()}
    return _copy_with(model, shared | {id(layer): whole[layer] for layer in _robust(aim, model, run, whole)})


def _robust(
    aim: float, model: torch.nn.Module, run: Run, whole: dict[torch.nn.Linear, "Int8Linear"]
) -> list[torch.nn.Linear]:
    """The layers to replace. A few cause most of the error, so up to a third are left in float32."""
    judge, expected, layers = Judge(), run(model), list(whole)

    def error(replaced: Iterable[torch.nn.Linear]) -> float:
        with contextlib.ExitStack() as hooks:
            for layer in replaced:
                hooks.enter_context(layer.register_forward_hook(lambda each, args, _: whole[each](*args)))
            return judge.distance(run(model), expected)

    if error(layers) <= aim:
        return layers
    size = math.ceil(len(layers) / MAX_LAYER_GROUPS)
    groups = sorted((layers[at : at + size] for at in range(0, len(layers), size)), key=error, reverse=True)
    for group in groups[: len(groups) // 3]:
        layers = [layer for layer in layers if layer not in group]
        if error(layers) <= aim:
            break
    return layers


def _input_peaks(model: torch.nn.Module, run: Run) -> dict[torch.nn.Linear, torch.Tensor]:
    """For each large linear layer that runs, the greatest value of each of its input channels."""
    peaks = {}

    def note(layer: torch.nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        peaks[layer] = inputs[0].abs().reshape(-1, layer.in_features).amax(dim=0)

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if _is_replaceable(layer):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        run(model)
    return peaks


def _is_replaceable(layer: torch.nn.Module) -> bool:
    """Whether it is a large linear layer, and nothing more."""
    is_altered = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is torch.nn.Linear and not is_altered and layer.weight.numel() >= MIN_INT8_WEIGHTS


def pack_int8(weight: torch.Tensor) -> Any:
    """A linear layer's weight for torch's int8 kernel, with a scale for each row."""
    if torch.backends.quantized.engine == "none":  # As on Arm, where torch has an engine but chooses none.
        torch.backends.quantized.engine = "qnnpack"
    # Without VNNI, sums of 8-bit products overflow unless one side gives up a bit.
    scales = weight.abs().amax(dim=1).clamp(min=1e-8).double() / 63
    zeros = torch.zeros(len(scales), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # It is deprecated. Once it goes, int8 is dropped.
        whole = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    return torch.ops.quantized.linear_prepack(whole, None)


class Int8Linear(torch.nn.Module):
    """Dynamic quantization, with three changes.

    Without VNNI, 8-bit products overflow unless one side gives up a bit. torch takes it from the inputs, and
    we take it from the weights. And outlying input channels are scaled down and their weights up, as in
    SmoothQuant. Each of those removes most of the error in a transformer. Lastly, torch has one scale for a
    whole batch, so one client's large numbers would round another's to zero. We scale each row by itself.
    """

    def __init__(self, layer: torch.nn.Linear, peaks: torch.Tensor) -> None:
        super().__init__()
        # Some models read these. The weight is another object, so it counts among those that were copied.
        self.weight, self.bias = layer.weight.detach(), layer.bias
        self.in_features, self.out_features = layer.in_features, layer.out_features
        weight, usual = layer.weight.detach(), peaks.median()
        self._shrink = None
        if usual > 0 and peaks.max() > OUTLIER * usual:
            self._shrink = (peaks / usual).clamp(min=1).rsqrt()
            weight = weight / self._shrink
        self._packed = pack_int8(weight)

    def forward(self, input: torch.Tensor) -> Any:
        scaled = input if self._shrink is None else input * self._shrink
        peaks = scaled.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-30)
        output = torch.ops.quantized.linear_dynamic(scaled / peaks, self._packed, False).mul_(peaks)
        return output if self.bias is None else output.add_(self.bias)
