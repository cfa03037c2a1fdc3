from collections.abc import Mapping
from typing import Any

import torch

from ts.handler_utils.timer import timed
from ts.torch_handler import _transforms
from ts.torch_handler.vision_handler import VisionHandler


class ImageSegmenter(VisionHandler):
    """Answers rows of pixels, each pixel as `[class, probability]`."""

    image_processing = _transforms.imagenet()
    _takes_imagenet = True

    @timed
    def postprocess(self, data: Any) -> Any:
        scores = data["out"] if isinstance(data, Mapping) else data
        probabilities, classes = scores.softmax(dim=1).max(dim=1)
        return torch.stack([classes.float(), probabilities.float()], dim=-1).tolist()
