"""The built-in vision handlers' preprocessing."""

from typing import Any

from PIL import Image

from ts._libraries import require
from ts.torch_handler._inputs import to_rgb
from ts.utils.util import PredictionException

transforms = require("torchvision.transforms", "the built-in vision handlers")

# Resizing sets the short side, so a thin strip of a few bytes would otherwise grow to gigabytes.
MAX_ASPECT_RATIO = 200


def _usable(image: Image.Image) -> Image.Image:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise PredictionException(
            f"The image is {image.width} x {image.height}; "
            f"one side may be at most {MAX_ASPECT_RATIO} times the other",
            400,
        )
    return to_rgb(image)


def imagenet() -> Any:
    return transforms.Compose(
        [
            _usable,
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
        ]
    )


def whole_image() -> Any:
    return transforms.Compose([_usable, transforms.ToTensor()])
