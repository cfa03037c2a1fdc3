"""Read a picture as a viewer shows it. Every built-in handler that takes pictures uses this."""

import contextlib
import io
import struct

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

# Pillow's many decoders report a damaged file with any of these.
_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, LookupError, EOFError, RuntimeError, struct.error)
_WHITE_IS_ZERO = 0  # A value of TIFF's PhotometricInterpretation.


class UnreadablePicture(ValueError):
    """The message is for the client that sent the picture."""


def read_picture(data: bytes | bytearray, *, upright: bool = True) -> Image.Image:
    """A file's first frame as 8-bit RGB. Raises UnreadablePicture."""
    return to_rgb(open_picture(data, upright=upright))


def open_picture(data: bytes | bytearray, *, upright: bool = True) -> Image.Image:
    """A file's first frame in its own mode, turned as its metadata asks. Raises UnreadablePicture."""
    try:
        image = Image.open(io.BytesIO(data))
        if image.format == "EPS":  # Pillow would run the client's PostScript in Ghostscript.
            raise ValueError("PostScript is a program; send a picture made from it")
        image.load()  # Pillow decodes late, and a truncated file should fail here.
    except UnidentifiedImageError:
        raise UnreadablePicture("The input is not an image in a format that Pillow reads") from None
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise UnreadablePicture(f"The image cannot be decoded: {error}") from None
    if upright:
        with contextlib.suppress(*_DAMAGE):  # A viewer shows a picture whose metadata is damaged.
            ImageOps.exif_transpose(image, in_place=True)
    return image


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
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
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
