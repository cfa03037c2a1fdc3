"""A converted encoder and decoder, compiled for this CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ts._optimize.engines.runtime import Arrays, compile_graph

PARTS = ENCODER, DECODER = "encoder", "decoder"


class Runtime:
    """OpenVINO fixes the number of threads when it compiles, so another number needs another Runtime."""

    def __init__(self, graphs: Sequence[tuple[bytes, np.ndarray]], threads: int) -> None:
        import openvino

        self.threads = threads
        self._graphs = graphs  # OpenVINO goes on reading the weights, but does not keep them alive.
        encoder, decoder = (
            compile_graph(openvino.Core().read_model(graph, openvino.Tensor(weights, True)), threads)
            for graph, weights in graphs
        )
        self._encoder = encoder.create_infer_request()
        # These take turns, so that a step can read the last one's outputs without copying them.
        self._decoders = [decoder.create_infer_request() for _ in range(2)]

    def encode(self, inputs: Arrays) -> Arrays:
        """The outputs are valid until the next call."""
        return _infer(self._encoder, inputs)

    def decode(self, inputs: Arrays) -> Arrays:
        """The outputs are valid until the call after the next."""
        self._decoders.reverse()
        return _infer(self._decoders[0], inputs)


def _infer(request: Any, inputs: Arrays) -> Arrays:
    return list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


def files_of(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{name}.xml", folder / f"{name}.weights"


def read_graph(folder: Path, name: str) -> tuple[bytes, np.ndarray]:
    """The weights are mapped, so they stay readable if the cache removes their file."""
    graph, weights = files_of(folder, name)
    return graph.read_bytes(), np.memmap(weights, np.uint8, mode="c")
