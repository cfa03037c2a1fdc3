"""A worker's model, which runs on torch until its engine is there, and again if the engine fails."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from ts._optimize import Optimizer
from ts._optimize.engines.cache import Entry
from ts._optimize.engines.compiled import OPENVINO, why_not_copied
from ts._optimize.engines.conversion import Conversion
from ts._optimize.engines.spare import SpareWeights
from ts._optimize.schedule import Schedule
from workers.hub.seq2seq.compiled import CompiledModel
from workers.hub.seq2seq.conversion import convert
from workers.hub.seq2seq.runtime import Runtime, read_graph

T = TypeVar("T")

INT8 = "int8 weights"
# Their layers attend in the plain way, and compute the same at every length.
_FAMILIES = {"bart", "marian", "mbart", "mt5", "pegasus", "t5", "whisper"}


class _Engine:
    """It is made in the background."""

    def __init__(self, optimizer: Optimizer, model: Any, threads: int, entry: Entry) -> None:
        self.facts = entry.facts
        self._graphs = [read_graph(entry.folder, name) for name in entry.facts["graphs"]]
        self.size = sum(weights.nbytes for _, weights in self._graphs)
        self._runtime: Runtime | None = Runtime(self._graphs, threads)
        self._spare = SpareWeights(optimizer, model)
        self._schedule = Schedule()

    def runtime(self) -> Runtime:
        threads = torch.get_num_threads()  # The worker's share of the cores, which changes with the others.
        if self._runtime is None or self._runtime.threads != threads:
            self._runtime, self._schedule = None, Schedule()  # Its memory is free before more is taken.
            self._runtime = Runtime(self._graphs, threads)
        return self._runtime

    def settle(self) -> None:
        """The engine copies the weights when it first meets a shape, so their files can leave memory."""
        if self._schedule.due():
            self._spare.release([weights.ctypes.data for _, weights in self._graphs])


class FastSeq2Seq:
    def __init__(self, optimizer: Optimizer, model: Any) -> None:
        """Make it once the model's settings are final. Nothing may change the model afterwards."""
        self._optimizer, self._model = optimizer, model
        self._conversion: Conversion[_Engine] | None = None
        self._engine: _Engine | None = None
        if not optimizer.can_convert(OPENVINO, "openvino"):
            return
        if model.config.model_type not in _FAMILIES or not type(model).__module__.startswith("transformers."):
            optimizer.leave_out(OPENVINO, f"it is not known to suit a {type(model).__name__}")
        elif model.dtype != torch.float32 or getattr(model, "is_quantized", False):
            optimizer.leave_out(OPENVINO, "the model's weights are not float32")
        elif reason := why_not_copied(optimizer, model):
            optimizer.leave_out(OPENVINO, reason)
        else:
            self._int8 = optimizer.level == "fast" and optimizer.can_convert(INT8, "nncf")
            sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
            self._conversion = Conversion(
                optimizer,
                OPENVINO,
                (model, self._int8, sources),
                libraries=["openvino", "transformers", *["nncf"] * self._int8],
                convert=functools.partial(convert, model, self._int8),
                load=functools.partial(_Engine, optimizer, model, torch.get_num_threads()),
            )

    def run(self, work: Callable[[Any], T]) -> T:
        """`work` gets the model, or a CompiledModel. It is called again if the engine fails."""
        if self._conversion and (engine := self._conversion.take()):
            self._adopt(engine)
        if self._engine is None:
            return work(self._model)
        try:
            result = work(CompiledModel(self._model, self._engine.runtime()))
        except Exception as error:
            cause = error.with_traceback(None)
        else:
            self._engine.settle()
            return result
        result = work(self._model)  # If this raises too, the input is to blame.
        self._optimizer.engine_bytes -= self._engine.size
        self._engine = None
        for path in [OPENVINO, *[INT8] * self._int8]:
            self._optimizer.drop(path, cause)
        return result

    def _adopt(self, engine: _Engine) -> None:
        self._engine = engine
        self._optimizer.engine_bytes += engine.size
        self._optimizer.gains[OPENVINO] = engine.facts["gain"]
        self._optimizer.use(OPENVINO)
        if reason := engine.facts["without_int8"]:
            self._optimizer.drop(INT8, reason)
        elif self._int8:
            self._optimizer.use(INT8)
