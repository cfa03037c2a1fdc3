"""A loaded entry, with all that its calls share."""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ts
from relight.models import current_caller
from ts.context import Context
from ts.metrics.recorder import MetricsRecorder
from workers.description import Description
from workers.handling.current_gpu import CurrentGpu
from workers.handling.loading import load_entry
from workers.handling.loop import event_loop
from workers.handling.native.calls import Caller, ServerConnection
from workers.handling.stages.fork_server import sockets_and_pipes
from workers.handling.stages.plan import with_helpers
from workers.messages import Sample
from workers.optimize import Optimizer
from workers.optimize.own_model import speed_up_own_model
from workers.outcome import Fault
from workers.spec import ModelSpec


class Loaded:
    def __init__(
        self,
        spec: ModelSpec,
        device: str,
        threads: int,
        connection: ServerConnection,
        diagnose: Callable[[BaseException], Fault],
    ) -> None:
        """Load the handler, and raise whatever it does."""
        self.spec, self.diagnose = spec, diagnose
        self._metrics = MetricsRecorder(spec.name, spec.metrics_config and os.fspath(spec.metrics_config))
        self.context = _make_context(spec, device, self._metrics)
        self.optimizer = Optimizer.of(self.context)
        self.caller = Caller(connection)
        current_caller.set(self.caller)
        # Helpers may share these, but none that the handler opens.
        self.own_descriptors = sockets_and_pipes() if spec.preprocess_workers else None
        self.gpu = CurrentGpu(device)
        self.gpu.install()
        if "torch" in sys.modules:  # Before the handler's own code, which may choose otherwise.
            self.optimizer.prepare_device()
        if spec.async_handler:
            event_loop()  # vLLM's handler keeps the loop that it finds, and expects requests to run on it.
        self.entry = load_entry(spec, self.context, diagnose)
        # The handler's instance, or its function.
        self.target: Any = getattr(self.entry.target, "__self__", self.entry.target)
        speed_up_own_model(self.optimizer, self.target)
        self.description = with_helpers(spec, self.entry.describe(), self.target, device, threads)

    def samples(self) -> Sequence[Sample]:
        """What the handler has recorded since this was last called."""
        return list(map(Sample._make, recorded)) if (recorded := self._metrics.drain()) else ()

    def redescribe(self) -> Description | None:
        """The whole description, if a fast path has come or gone since this was last called."""
        if not (news := self.optimizer.news()):
            return None
        self.description = replace(self.description, **news)
        return self.description


def _make_context(spec: ModelSpec, device: str, metrics: MetricsRecorder) -> Context:
    # Copies, since a handler may change what it is given, and its successor must not see that.
    manifest, yaml_config = copy.deepcopy((spec.manifest, spec.yaml_config))
    context = Context(
        spec.name,
        os.fspath(spec.model_dir),
        manifest,
        spec.batch_size,
        int(device.partition(":")[2]) if device.startswith("cuda") else None,
        ts.__version__,
        spec.limit_max_image_pixels,
        metrics,
        yaml_config,
    )
    context.system_properties.update(
        device=device,
        trust_pickle=spec.trust_pickle,
        optimize=spec.optimize,
        exif_orientation=spec.exif_orientation,
        max_response_size=spec.max_response_size,
    )
    if spec.share_weights and device == "cpu":
        context.system_properties["weights_dir"] = os.fspath(spec.weights_dir or "")
    names = spec.sequence_headers
    context.header_key_sequence_id, context.header_key_sequence_start, context.header_key_sequence_end = names
    return context
