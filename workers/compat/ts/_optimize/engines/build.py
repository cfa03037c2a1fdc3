"""Write a model's OpenVINO graph, in float32 or int8, and time it. Runs in the converter."""

import ctypes
import gc
import heapq
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import psutil
import torch

from ts._optimize.checks import FLOAT_NOISE, Inputs, Judge, copied, speed_up, tensors_in
from ts._optimize.engines.runtime import (
    GRAPH,
    WEIGHTS,
    Arrays,
    Engine,
    as_arrays,
    as_tensors,
    compile_graph,
    fits,
    read_graph,
)
from ts._optimize.optimizer import Unsafe

TIMING_ROUNDS = 4
SMOOTHING = 0.7  # SmoothQuant's alpha. NNCF's own 0.95 leaves short texts twice the error.
AIM = 0.75  # Of the tolerance, on the calibration's samples. Later inputs will be harder than those.
HARDEST_CASES, MAX_RESTORED_LAYERS = 2, 6  # The search runs those cases once for each layer.

Case = tuple[Arrays, Arrays]  # Inputs, and their outputs in float32.


def build(model: Any, step: Callable[..., Any], samples: list[Inputs], folder: Path) -> dict[str, Any]:
    """The graph is exported for the first sample, and compared and timed on them all."""
    import openvino

    from ts._optimize.engines.export import Flat, export, to_openvino  # It imports torch's compiler.

    torch._C._set_graph_executor_optimize(False)  # TorchScript would specialise itself for the first shapes.
    # With channels-last weights, torch would ask whether a batch has one row.
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    flat = Flat(model, step, samples[0])
    examples = [[each.contiguous() for each in tensors_in(sample)] for sample in samples]
    with torch.no_grad():
        program, guard = export(flat, examples[0])
    openvino.serialize(to_openvino(program), folder / GRAPH, folder / WEIGHTS)
    before = _own_memory()
    engine, gains = Engine(folder, threads=1), []
    with torch.inference_mode():
        for tensors in filter(partial(fits, guard), examples):
            if (found := engine(arrays := as_arrays(tensors))) is None:
                raise Unsafe("it takes or gives negative indices, or numbers that are not finite")
            Judge().compare(as_tensors(found), list(flat(*copied(tensors))[:-1]), FLOAT_NOISE)
            gains.append(_speed_up(partial(engine, arrays), partial(flat, *tensors)))
    size = _own_memory() - before
    return {"guard": guard, "gain": statistics.geometric_mean(gains), "firstGain": gains[0], "bytes": size}


def quantize(
    source: Path, samples: list[Arrays], tolerance: float, least_gain: float, folder: Path
) -> dict[str, Any]:
    """Calibrate the float32 graph in `source` on the samples. The gain is over that graph."""
    import openvino

    exact = Engine(source, threads=1)
    cases = [(each, outputs) for each in samples if (outputs := exact(each))]
    for graph in _ever_more_careful(source, cases, aim := AIM * tolerance):
        openvino.serialize(graph, folder / GRAPH, folder / WEIGHTS)
        before = _own_memory()
        engine = Engine(folder, threads=1)
        error, size = max(_errors(engine.compiled, cases)), _own_memory() - before
        if (gain := _speed_up(partial(engine, samples[-1]), partial(exact, samples[-1]))) < least_gain:
            raise Unsafe(f"it ran at only {gain:.2f} times the speed of float32")
        del engine  # It maps the files that the next graph is written to.
        if error <= aim:
            break
    if error > tolerance:
        raise Unsafe(f"the output is off by {error:.2g} of its size, and {tolerance:g} is allowed")
    return {"gain": gain, "bytes": size}


def _ever_more_careful(source: Path, cases: list[Case], aim: float) -> Iterator[Any]:
    """The graph in int8, in up to three ways. The caller takes the first that is accurate enough."""
    import nncf

    kinds = {each.get_type_name() for each in read_graph(source).get_ops()}
    kind = nncf.ModelType.TRANSFORMER if kinds & {"ScaledDotProductAttention", "Softmax"} else None
    data, tried = nncf.Dataset([given for given, _ in cases]), []
    # Without VNNI, sums of 8-bit products can overflow. The second way gives up a bit of each weight.
    for fix in nncf.OverflowFix.FIRST_LAYER, nncf.OverflowFix.ENABLE:
        alphas = nncf.AdvancedSmoothQuantParameters(matmul=SMOOTHING)
        settings = nncf.AdvancedQuantizationParameters(overflow_fix=fix, smooth_quant_alphas=alphas)
        yield (
            graph := nncf.quantize(read_graph(source), data, model_type=kind, advanced_parameters=settings)
        )
        tried.append((_errors(compile_graph(graph, threads=1), cases), settings))

    # A few layers may cause most of the error. Those are found on the worst cases, and stay in float32.
    errors, settings = min(tried, key=lambda each: max(each[0]))
    worst = heapq.nlargest(HARDEST_CASES, zip(errors, cases, strict=True), key=itemgetter(0))
    yield nncf.quantize_with_accuracy_control(
        read_graph(source),
        data,
        nncf.Dataset([case for _, case in worst], itemgetter(0)),
        lambda graph, some: (1 - max(found := _errors(graph, some)), [1 - each for each in found]),
        max_drop=aim,
        model_type=kind,
        advanced_quantization_parameters=settings,
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            max_num_iterations=MAX_RESTORED_LAYERS, num_ranking_workers=1
        ),
    )


def _errors(compiled: Any, cases: Iterable[Case]) -> list[float]:
    request = compiled.create_infer_request()
    outputs = ((list(request.infer(given).values())[:-1], expected) for given, expected in cases)
    return [min(Judge().distance(as_tensors(found), as_tensors(expected)), 1) for found, expected in outputs]


def _own_memory() -> int:
    """In bytes, without mapped files where the system tells them apart."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # It would reuse freed memory unseen.
        trim(0)
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _speed_up(quick: Callable[[], Any], slow: Callable[[], Any]) -> float:
    """It counts CPU time, since the server may be busy."""
    return speed_up(quick, slow, time.process_time, TIMING_ROUNDS)
