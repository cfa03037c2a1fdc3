"""The channels-last layout, in which convolutions are quicker."""

from collections.abc import Callable
from typing import Any

import torch

from ts._optimize.checks import Judge, noise
from ts._optimize.optimizer import Optimizer

CHANNELS_LAST = "channels-last"


def adopt_channels_last(optimizer: Optimizer, model: Any, run: Callable[[], Any]) -> None:
    """Store the convolutions' weights channels-last, unless `run` then fails or gives another result.

    The model stays the same object with the same values, so hooks and gradients work as before.
    """
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    originals = [(weight, weight.data) for weight in parameters if weight.dim() == 4]
    if not originals:
        return
    try:
        with torch.inference_mode():
            expected = run()
        with torch.inference_mode(False):  # Or explanations could not differentiate through the copies.
            for weight, original in originals:
                weight.data = original.to(memory_format=torch.channels_last)
        with torch.inference_mode():
            Judge().compare(run(), expected, noise(model))
    except Exception as error:  # The model's own code ran; `view`, for one, refuses this layout.
        with torch.inference_mode(False):
            for weight, original in originals:
                weight.data = original
        optimizer.drop(CHANNELS_LAST, error)
    else:
        optimizer.use(CHANNELS_LAST)
