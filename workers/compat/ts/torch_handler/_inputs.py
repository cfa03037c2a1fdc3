"""What the built-in handlers make of a request. Whatever they cannot use is a 400 that says why."""

import base64
import io
from typing import Any

from PIL import Image, UnidentifiedImageError

from ts.utils.util import PredictionException


def payload(row: Any) -> Any:
    """The input named `data`, else the body. Under an envelope a row may be the bare value."""
    value = (row.get("data") or row.get("body")) if isinstance(row, dict) else row
    if not value:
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
        return value.decode("utf-16" if value.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PredictionException(f"The input is not {error.encoding} text: {error.reason}", 400) from None


def read_image(value: Any) -> Image.Image:
    """From a file's bytes, or from the same in base64, with or without a `data:` prefix."""
    if isinstance(value, str):
        try:
            value = base64.b64decode(value.rpartition(";base64,")[2])
        except ValueError as error:
            raise PredictionException(
                f"The input is text, but not an image in base64: {error}", 400
            ) from None
    if not isinstance(value, bytes | bytearray):
        raise PredictionException(f"The input must be an image, not a JSON {type(value).__name__}", 400)
    try:
        image = Image.open(io.BytesIO(value))
        image.load()  # Pillow decodes late; a truncated file should fail here.
    except UnidentifiedImageError:
        raise PredictionException("The input is not an image in a format that Pillow reads", 400) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PredictionException(f"The image cannot be decoded: {error}", 400) from None
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """Three 8-bit channels, with transparent parts on white, as a browser shows them."""
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257)  # `convert` alone would clip.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
