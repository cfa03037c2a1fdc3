"""Run a converted model on OpenVINO."""

import functools
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

GRAPH, WEIGHTS = "graph.xml", "graph.weights"
LARGEST_INPUT = 2**30  # OpenVINO's whole numbers have 32 bits.
MAX_REMEMBERED_SHAPES = 4096

Arrays = list[np.ndarray]


def compile_graph(graph: Any, threads: int) -> Any:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # It would take bfloat16 or float16 wherever the CPU has them.
        "ENABLE_CPU_PINNING": False,  # Every worker would pin its threads to the same cores.
        "ENABLE_HYPER_THREADING": True,  # A worker's share is counted in those.
    }
    return openvino.Core().compile_model(graph, "CPU", settings)


def read_graph(folder: Path) -> Any:
    import openvino

    return openvino.Core().read_model(folder / GRAPH, folder / WEIGHTS)


class Engine:
    """One caller at a time. It keeps to the number of threads that torch has in the caller's thread."""

    def __init__(self, folder: Path, threads: int) -> None:
        from openvino import Tensor

        self._tensor, self._graph = Tensor, read_graph(folder)
        self._threads = threads
        self._compiling = threading.Lock()
        self._compile()

    @functools.cached_property
    def addresses(self) -> list[int]:
        """Where its file is mapped. The engine has its own copy of most of the weights."""
        constants = (each for each in self._graph.get_ops() if each.get_type_name() == "Constant")
        return [max(constants, key=lambda each: each.get_byte_size()).data.ctypes.data]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """None if the model itself must answer, since it may raise or treat these values in another way."""
        if (threads := torch.get_num_threads()) != self._threads and self._compiling.acquire(blocking=False):
            self._threads = threads
            threading.Thread(target=self._compile_again, name="engine", daemon=True).start()
        if not all(each.min() > -LARGEST_INPUT and each.max() < LARGEST_INPUT for each in arrays):  # Or NaN.
            return None
        request = self._request  # Another thread may replace it.
        # Given the arrays, `infer` would take as long to look at them as a small model does to run.
        request.set_input_tensors({at: self._tensor(each, True) for at, each in enumerate(arrays)})
        *outputs, in_range = request.infer().values()
        return outputs if in_range and all(np.isfinite(each).all() for each in outputs) else None

    def warm_up(self, arrays: Sequence[np.ndarray]) -> None:
        """The first call rearranges the weights."""
        self._request.infer(list(arrays))

    def _compile(self) -> None:
        self.compiled = compile_graph(self._graph, self._threads)
        self._request = self.compiled.create_infer_request()

    def _compile_again(self) -> None:
        try:
            self._compile()
        finally:
            self._compiling.release()


def fits(guard: str, tensors: Sequence[torch.Tensor | np.ndarray]) -> bool:
    """Whether tensors of these shapes take the path through the model's Python that was exported."""
    return _holds(guard, tuple(each.shape for each in tensors))


@functools.lru_cache(MAX_REMEMBERED_SHAPES)
def _holds(guard: str, shapes: tuple[tuple[int, ...], ...]) -> bool:
    tensors: Any = {f"t{number}": torch.empty(shape, device="meta") for number, shape in enumerate(shapes)}
    try:
        return all(map(math.prod, shapes)) and bool(eval(guard, {"L": tensors, "torch": torch, "math": math}))
    except (ArithmeticError, NameError):
        return False


def as_arrays(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    return [each.detach().contiguous().numpy() for each in tensors]


def as_tensors(arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    return list(map(torch.from_numpy, arrays))
