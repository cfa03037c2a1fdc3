"""Keep a model's own weights out of memory while an engine answers. They return when the model runs."""

import tempfile
from pathlib import Path

import torch

from ts._optimize.optimizer import Optimizer
from ts._optimize.sharing import MappedCopy, anonymous_weights


class SpareWeights:
    """Only for a model that no handler can reach, since nothing may write to its weights.

    Make it in the background. It copies the weights that are not in a file yet into one that has no name.
    """

    def __init__(self, optimizer: Optimizer, model: torch.nn.Module) -> None:
        self._optimizer, self._model = optimizer, model
        self._copy = None
        if optimizer.engine_cache and (groups := anonymous_weights(model, optimizer)):
            # If the worker is killed meanwhile, the cache removes this folder as it would an old entry.
            with tempfile.TemporaryDirectory(dir=optimizer.engine_cache.folder) as folder:
                self._copy = MappedCopy(groups, Path(folder))

    def release(self) -> None:
        """Call it in the worker's thread, when the engine takes over and after the model has run."""
        if self._copy is not None:
            self._copy.adopt()
            self._copy = None
        self._optimizer.release_memory([each.data_ptr() for each in self._model.parameters()])
