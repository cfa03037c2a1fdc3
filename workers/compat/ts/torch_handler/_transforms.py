"""The built-in vision handlers' preprocessing."""

from typing import Any

from PIL import Image

from ts._libraries import require
from ts.torch_handler._inputs import check_shape, to_rgb

transforms = require("torchvision.transforms", "the built-in vision handlers")

_SHORT_SIDE, _CROP = 256, 224
IMAGENET_BYTES = 3 * _CROP * _CROP * 4  # Of what `imagenet` makes of a picture.
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def _usable(image: Image.Image) -> Image.Image:
    check_shape(image)
    return to_rgb(image)


def imagenet() -> Any:
    return transforms.Compose(
        [
            _usable,
            transforms.Resize(_SHORT_SIDE),
            transforms.CenterCrop(_CROP),
            transforms.ToTensor(),
            transforms.Normalize(mean=_MEAN, std=_STD),
        ]
    )


def imagenet_of_pixels(pictures: Any) -> Any:
    """The same for a batch of decoded pictures of one size, on whichever device they are."""
    resized = transforms.functional.resize(pictures.float(), _SHORT_SIDE, antialias=True)
    return transforms.functional.normalize(
        transforms.functional.center_crop(resized, _CROP) / 255, _MEAN, _STD
    )


def whole_image() -> Any:
    return transforms.Compose([_usable, transforms.ToTensor()])
