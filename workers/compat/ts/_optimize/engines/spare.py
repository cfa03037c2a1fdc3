"""Keep a model's own weights out of memory while an engine answers. They return when the model runs."""

import tempfile
from collections.abc import Sequence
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
        self._copy: MappedCopy | None = None
        if optimizer.engine_cache and (groups := anonymous_weights(model, optimizer)):
            # If the worker is killed meanwhile, the cache removes this folder as it would an old entry.
            with tempfile.TemporaryDirectory(dir=optimizer.engine_cache.folder) as folder:
                self._copy = MappedCopy(groups, Path(folder))

    def release(self, others: Sequence[int] = ()) -> bool:
        """Call it in the worker's thread, when the engine takes over and after the model has run.

        The files that are mapped at the `others` addresses are released too. Returns whether any weights
        have moved to a new address.
        """
        copy, self._copy = self._copy, None
        if copy is not None:
            copy.adopt()
            self._optimizer.engine_bytes -= copy.nbytes
        self._optimizer.release_memory([*others, *(each.data_ptr() for each in self._model.parameters())])
        return copy is not None
