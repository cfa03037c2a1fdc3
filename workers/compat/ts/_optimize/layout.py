"""The channels-last layout, in which convolutions are quicker."""

from collections.abc import Callable
from typing import Any

import torch

from ts._optimize.checks import Judge, noise
from ts._optimize.optimizer import COPIES_BASE, Optimizer

CHANNELS_LAST = "channels-last"


class ChannelsLast:
    """The model stays the same object with the same values, so hooks and gradients work as before."""

    def __init__(self, optimizer: Optimizer, model: Any) -> None:
        self._optimizer = optimizer
        self._model = model
        self._strides: list[tuple[torch.Tensor, tuple[int, ...]]] = []  # The original ones, to go back to.

    def adopt(self, run: Callable[[], Any]) -> None:
        """Store the convolutions' weights channels-last, unless `run` then fails or gives another result."""
        parameters = self._model.parameters() if isinstance(self._model, torch.nn.Module) else ()
        if not (weights := [each for each in parameters if each.dim() == 4]):
            return
        if self._optimizer.level == "exact" and self._optimizer.shares_base:
            self._optimizer.leave_out(CHANNELS_LAST, COPIES_BASE)
            return
        try:
            with torch.inference_mode():
                expected = run()
            self._strides = [(weight, weight.stride()) for weight in weights]
            with torch.inference_mode(False):  # Explanations must differentiate through the copies.
                for weight in weights:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
            with torch.inference_mode():
                Judge().compare(run(), expected, noise(self._model))
        except Exception as error:  # The model's own code ran.
            self._give_up(error)
        else:
            self._optimizer.use(CHANNELS_LAST)

    def run(self, function: Callable[[], Any]) -> Any:
        """Call the model. `view` accepts this layout for some shapes only, such as a batch of one."""
        try:
            return function()
        except RuntimeError as error:
            if not self._strides or "view size is not compatible" not in str(error):
                raise
            self._give_up(error)
        return function()

    def _give_up(self, cause: Exception) -> None:
        with torch.inference_mode(False):
            for weight, strides in self._strides:
                weight.data = weight.data.new_empty_strided(weight.shape, strides).copy_(weight.data)
        self._strides = []
        self._optimizer.drop(CHANNELS_LAST, cause)
