"""What the built-in handlers make of a request. Whatever they cannot use is a 400 that says why."""

import contextlib
from collections.abc import Iterator
from typing import Any

from PIL import Image

from ts import _pictures, _rows
from ts._decoding import from_base64, to_text
from ts.utils.util import PredictionException

# Resizing sets the short side, so a thin strip of a few bytes would otherwise grow to gigabytes.
MAX_ASPECT_RATIO = 200


def payload(row: Any) -> Any:
    """The request's input, which must not be empty."""
    if not (value := _rows.payload(row)):
        raise PredictionException('The request has no input: send it as the body, or in a field "data"', 400)
    return value


def target_class(target: Any) -> Any:
    """A form field arrives as bytes."""
    if not isinstance(target, str | bytes | bytearray):
        return target
    try:
        return int(target)
    except ValueError:
        raise PredictionException("The target of an explanation must be a class number", 400) from None


def read_text(value: Any) -> str:
    if isinstance(value, str):
        return value.removeprefix("\ufeff")
    if not isinstance(value, bytes | bytearray):
        raise PredictionException(f"The input must be text, not a JSON {type(value).__name__}", 400)
    try:
        return to_text(value)
    except UnicodeDecodeError as error:
        raise PredictionException(f"The input is not {error.encoding} text: {error.reason}", 400) from None


def image_file(value: Any) -> bytes | bytearray:
    """From a file's bytes, or from the same in base64, with or without a `data:` prefix."""
    if isinstance(value, str):
        try:
            value = from_base64(read_text(value))
        except ValueError as error:
            raise PredictionException(
                f"The input is text, but not an image in base64: {error}", 400
            ) from None
    if not isinstance(value, bytes | bytearray):
        raise PredictionException(f"The input must be an image, not a JSON {type(value).__name__}", 400)
    return value


@contextlib.contextmanager
def refusing_pictures() -> Iterator[None]:
    try:
        yield
    except _pictures.UnreadablePicture as error:
        raise PredictionException(str(error), 400) from None


def check_shape(image: Image.Image) -> None:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise PredictionException(
            f"The image is {image.width} x {image.height}; "
            f"one side may be at most {MAX_ASPECT_RATIO} times the other",
            400,
        )


def to_rgb(image: Image.Image, *, keep_grey: bool = False) -> Image.Image:
    with refusing_pictures():
        return _pictures.to_grey_or_rgb(image) if keep_grey else _pictures.to_rgb(image)
