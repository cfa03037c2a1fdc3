"""Reads one handwritten digit from an image of any size, in any colours."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

from ts.torch_handler.vision_handler import VisionHandler
from ts.utils.util import PredictionException

STROKE = 0.1  # The thinnest pen that the model knows well, as a share of the digit's height.


def like_mnist(image: Image.Image) -> torch.Tensor:
    """Redraw it as the training images are: bright on black, 20 pixels tall, balanced in 28 x 28."""
    digit = ImageOps.contain(_thickened(_ink(image)), (20, 20), Image.Resampling.BOX)
    weights = np.asarray(digit, dtype=np.float32) + 1e-6
    y, x = (np.average(axis, weights=weights) for axis in np.indices(weights.shape))
    canvas = Image.new("L", (28, 28))
    canvas.paste(digit, (round(13.5 - x), round(13.5 - y)))
    pixels = torch.tensor(np.array(canvas), dtype=torch.float32)
    return (pixels / pixels.max().clamp(min=1)).unsqueeze(0)


def _ink(image: Image.Image) -> Image.Image:
    """Whatever differs from the border, cropped. Transparency counts as a colour."""
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257)
    image = ImageOps.exif_transpose(image).convert("RGBA").convert("RGBa")
    image.thumbnail((256, 256), Image.Resampling.BOX)
    pixels = np.asarray(image, dtype=np.float32)
    paper = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    contrast = np.abs(pixels - paper).max(axis=2)
    if contrast.max() < 8:
        raise PredictionException("The image is blank: draw one digit on a plain background", 400)
    ink = Image.fromarray(_bytes((contrast / contrast.max() - 0.25) / 0.5))  # Shadows and grain drop out.
    return ink.crop(ink.getbbox())


def _thickened(ink: Image.Image) -> Image.Image:
    scale = 80 / max(ink.size)
    ink = ink.resize((max(4, round(ink.width * scale)), max(4, round(ink.height * scale))))
    pixels = np.pad(np.asarray(ink, dtype=np.float32), 1)
    outline = np.hypot(*np.gradient(pixels)).sum()
    width = 2 * pixels.sum() / max(outline, 1)  # A stroke's area is its width times half its outline.
    grow = round((STROKE * 80 - width) / 2)
    if grow > 0:
        ink = ImageOps.autocontrast(ImageOps.expand(ink, grow).filter(ImageFilter.MaxFilter(2 * grow + 1)))
    return ink


def _bytes(shares: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(shares.clip(0, 1) * 255, dtype=np.uint8)


class DigitHandler(VisionHandler):
    image_processing = staticmethod(like_mnist)
    keep_image_mode = True  # White ink on a transparent ground would vanish on white.

    def postprocess(self, data: torch.Tensor) -> list[dict[str, float]]:
        confidences, digits = data.softmax(dim=1).max(dim=1)
        return [
            {"digit": digit, "confidence": round(confidence, 4)}
            for digit, confidence in zip(digits.tolist(), confidences.tolist(), strict=True)
        ]
