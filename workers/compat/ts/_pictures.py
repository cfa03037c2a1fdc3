"""Read a picture as a viewer shows it. Every built-in handler that takes pictures uses this."""

import contextlib
import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_SIDE = 1_000_000  # Pillow needs a pointer for each row, which is most of what a thin picture takes.
MAX_TIFF_DIRECTORIES = 64  # One page, with its thumbnails and masks.

# Pillow's many decoders report a damaged file with any of these.
_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, LookupError, EOFError, RuntimeError, struct.error)
_PIXEL_BYTES = 4
_WHITE_IS_ZERO = 0  # A value of TIFF's PhotometricInterpretation.
_THUMBNAIL_OR_MASK = 0b101  # Bits of TIFF's NewSubfileType.
_THUMBNAIL = 2  # A value of its older SubfileType.
_ONE_PICTURE = ("MPO", "PSD")  # Their further frames are previews, depth maps or layers of the first.


class UnreadablePicture(ValueError):
    """The message is for the client that sent the picture."""


class TooManyPixels(UnreadablePicture):
    def __init__(self) -> None:
        super().__init__(
            f"The request's images have more than {Image.MAX_IMAGE_PIXELS} pixels in all, "
            "which exceeds limit_max_image_pixels"
        )


def lift_pixel_limit() -> None:
    Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is for the whole process, and so is the setting.


def check_pixels(files: Iterable[bytes | bytearray]) -> None:
    """Raises TooManyPixels for the pictures of one request, going by their headers.

    Whatever else is wrong with a file is reported when it is read.
    """
    pixels = 0
    for data in files:
        try:
            image = _open(data)
        except TooManyPixels:
            raise
        except UnreadablePicture:
            continue
        _check_limit(pixels := pixels + image.width * image.height)


def check_prepared(size_bytes: int) -> None:
    """For what a request's several pictures have become so far, since tiny ones grow when they are resized.

    Raises UnreadablePicture if that is more than the limit's pixels take when they are decoded.
    """
    if Image.MAX_IMAGE_PIXELS and size_bytes > (most := _PIXEL_BYTES * Image.MAX_IMAGE_PIXELS):
        raise UnreadablePicture(
            f"The request's images take more than {most} bytes as the model's inputs, "
            "which exceeds limit_max_image_pixels; send fewer at once"
        )


def read_picture(data: bytes | bytearray, *, upright: bool = True) -> Image.Image:
    """A file's one picture as 8-bit RGB. Raises UnreadablePicture."""
    return to_rgb(open_picture(data, upright=upright))


def open_picture(data: bytes | bytearray, *, upright: bool = True) -> Image.Image:
    """A file's one picture in its own mode, turned as its metadata asks. Raises UnreadablePicture."""
    image = _open(data)
    with _explaining_damage():
        image.load()  # Pillow decodes late, and a truncated file should fail here.
    if upright:
        with contextlib.suppress(*_DAMAGE):  # A viewer shows a picture whose metadata is damaged.
            ImageOps.exif_transpose(image, in_place=True)
    return image


def _open(data: bytes | bytearray) -> Image.Image:
    """The picture before it is decoded, if it may be."""
    with _explaining_damage():
        image = Image.open(io.BytesIO(data))
        if image.format == "EPS":  # Pillow would run the client's PostScript in Ghostscript.
            raise ValueError("PostScript is a program; send a picture made from it")
        if image.format not in _ONE_PICTURE and getattr(image, "is_animated", False):
            pages = _tiff_pages(data) if image.format == "TIFF" else []
            if len(pages) != 1:
                raise UnreadablePicture(
                    f"The {image.format} image has several pages or frames; send each as a file of its own"
                )
            image.seek(pages[0])
    _check_limit(image.width * image.height)
    if Image.MAX_IMAGE_PIXELS and max(image.size) > MAX_SIDE:
        raise UnreadablePicture(f"The image has a side of {max(image.size)} pixels, and may have {MAX_SIDE}")
    return image


def _check_limit(pixels: int) -> None:
    """Pillow itself only warns at its limit, and refuses at twice that."""
    if Image.MAX_IMAGE_PIXELS and pixels > Image.MAX_IMAGE_PIXELS:
        raise TooManyPixels


@contextlib.contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except UnreadablePicture:
        raise
    except UnidentifiedImageError:
        raise UnreadablePicture("The input is not an image in a format that Pillow reads") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooManyPixels from None
    except _DAMAGE as error:
        raise UnreadablePicture(f"The image cannot be decoded: {error}") from None


def _tiff_pages(data: bytes | bytearray) -> list[int]:
    """The frames that are no thumbnail or mask. Only their tags are read, since Pillow opens few masks."""
    image: Any = Image.open(file := io.BytesIO(data))
    tags, pages = image.tag_v2, []
    for frame in range(MAX_TIFF_DIRECTORIES):
        kind, old_kind = tags.get(ExifTags.Base.NewSubfileType, 0), tags.get(ExifTags.Base.SubfileType)
        if ExifTags.Base.ImageWidth in tags and not kind & _THUMBNAIL_OR_MASK and old_kind != _THUMBNAIL:
            pages.append(frame)
        if not tags.next:
            return pages
        file.seek(tags.next)
        tags.load(file)
    return []


def to_grey_or_rgb(image: Image.Image) -> Image.Image:
    """As `to_rgb`, but a picture that is stored in greys keeps its one channel."""
    if image.mode == "L" and not image.has_transparency_data:
        return image
    return to_rgb(image).convert("L") if _is_grey(image) else to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """Three 8-bit channels, with transparent parts on white. Raises UnreadablePicture."""
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        shown = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(shown, mask=shown)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colours = image.getpalette() or []
        return colours[0::3] == colours[1::3] == colours[2::3]
    return Image.getmodebase(image.mode) == "L"


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys, where Pillow's `convert` would clip them."""
    import numpy as np

    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        white = 1
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1  # A TIFF may have 12.
    else:
        kind = "floats outside 0 to 1" if image.mode == "F" else "signed or 32-bit integers"
        raise UnreadablePicture(f"The image holds {kind}, so no value means white; save it with 8 or 16 bits")
    grey = np.rint(np.multiply(values, 255 / white, dtype=np.float32)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _through_profile(image: Image.Image) -> Image.Image:
    """Inks have no colour of their own, and the plain formula is far from what a profile gives."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError):
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    return image
