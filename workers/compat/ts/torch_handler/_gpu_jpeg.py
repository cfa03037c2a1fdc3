"""With `fast`, ordinary JPEGs are decoded and resized on the GPU. Every other picture goes through Pillow."""

import io
import math
import mmap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from PIL import ExifTags, Image

from ts._libraries import require
from ts._optimize import Optimizer
from ts._optimize.checks import Judge
from ts._optimize.schedule import Schedule
from ts.torch_handler import _transforms
from ts.torch_handler._inputs import MAX_ASPECT_RATIO

PATH = "JPEG decoding on the GPU"
MAX_PIXELS = 2**24  # Decoded at once, which takes about 250 MB. A larger picture goes through Pillow.
TOLERANCE = 0.08  # The two decoders usually differ by a third of a level, which is under 0.01.
USUAL_SIZE = 1.0  # Of a normalised picture. A grey one is near zero, and no harder to decode for that.
_END_OF_IMAGE = b"\xff\xd9"


class Jpeg(NamedTuple):
    """A file that is yet to be decoded."""

    data: bytes | bytearray
    pixels: int
    nbytes: int = _transforms.IMAGENET_BYTES  # Of the tensor that it will become.


class JpegDecoder:
    """Gives what `plain` gives for a file, which must be `_transforms.imagenet` of Pillow's picture."""

    def __init__(self, optimizer: Optimizer, plain: Callable[[Any], torch.Tensor], *, upright: bool) -> None:
        self._optimizer = optimizer
        self._plain = plain
        self._upright = upright
        self._judge, self._schedule = Judge(least_size=USUAL_SIZE), Schedule()
        self._off = mmap.mmap(-1, 1)  # Shared, so that helpers forked earlier go back to decoding too.
        optimizer.use(PATH)
        self._check(_sample())

    def accept(self, value: Any) -> Jpeg | None:
        """Reads only the header. Whatever Pillow would convert, turn or refuse is left to it."""
        if self._off[0] or not isinstance(value, bytes | bytearray) or not value.endswith(_END_OF_IMAGE):
            return None
        try:
            with Image.open(io.BytesIO(value), formats=["JPEG"]) as image:
                turned = self._upright and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        except Exception:  # Pillow has no one error for a damaged file, and will report it when it decodes.
            return None
        usual = (image.format, image.mode) == ("JPEG", "RGB") and "adobe" not in image.info
        pixels = image.width * image.height
        fits = pixels <= MAX_PIXELS and max(image.size) <= MAX_ASPECT_RATIO * min(image.size)
        return Jpeg(value, pixels) if usual and fits and not turned else None

    def decode(self, rows: list[Any]) -> list[torch.Tensor]:
        """The rows, with a tensor in place of each Jpeg."""
        files = [row for row in rows if isinstance(row, Jpeg)]
        tensors = None
        if files and not self._off[0]:
            try:
                tensors = [tensor for group in _groups(files) for tensor in self._on_device(group)]
            except Exception:  # One client's odd file must not slow everyone down for good.
                self._check(_sample())
            else:
                if self._schedule.due():
                    self._check(files[0])
        if tensors is None or self._off[0]:
            tensors = [self._plain(file.data) for file in files]
        decoded = iter(tensors)
        return [next(decoded) if isinstance(row, Jpeg) else row for row in rows]

    def _check(self, file: Jpeg) -> None:
        expected = self._plain(file.data)
        try:
            self._judge.compare(self._on_device([file])[0][None], expected[None], TOLERANCE)
        except Exception as error:
            self._off[0] = 1
            self._optimizer.drop(PATH, error)

    def _on_device(self, files: list[Jpeg]) -> list[torch.Tensor]:
        data = [torch.frombuffer(bytearray(file.data), dtype=torch.uint8) for file in files]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pictures = require("torchvision.io", PATH).decode_jpeg(data, device=self._optimizer.device)
        by_size = defaultdict(list)
        for index, picture in enumerate(pictures):
            by_size[picture.shape].append(index)
        tensors: dict[int, torch.Tensor] = {}
        for indices in by_size.values():
            batch = _transforms.imagenet_of_pixels(torch.stack([pictures[index] for index in indices]))
            tensors |= dict(zip(indices, batch, strict=True))
        return [tensors[index] for index in range(len(files))]


def _groups(files: list[Jpeg]) -> Iterator[list[Jpeg]]:
    group: list[Jpeg] = []
    for file in files:
        if sum(each.pixels for each in group) + file.pixels > MAX_PIXELS:
            yield group
            group = []
        group.append(file)
    yield group


def _sample() -> Jpeg:
    size = (400, 300)
    fractal = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50)
    ramps = (Image.linear_gradient("L").resize(size), Image.radial_gradient("L").resize(size))
    Image.merge("RGB", (fractal, *ramps)).save(file := io.BytesIO(), "JPEG", quality=90)
    return Jpeg(file.getvalue(), math.prod(size))
