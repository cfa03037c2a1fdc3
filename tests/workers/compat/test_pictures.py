"""One scene, stored in many ways, must read the same."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, features

from ts._pictures import UnreadablePicture, read_picture

# Six flat blocks, so that every turn and mirror differs, and lossy formats keep their middles.
GREYS = np.kron(np.uint8([[0, 50, 100], [150, 200, 255]]), np.ones((16, 16), np.uint8))
SCENE = Image.fromarray(GREYS)
TURN = Image.Transpose
# What a camera does to the scene before it writes each orientation.
STORED = {
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_90,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_270,
}
DEEP = GREYS.astype(np.uint16) * 257


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation, kind, image=SCENE):
    exif = Image.Exif()
    exif[274] = orientation
    return saved(image.transpose(STORED[orientation]), kind, exif=exif)


def assert_shows(data, expected=GREYS, **options):
    image = read_picture(data, **options)
    assert (image.mode, image.size) == ("RGB", expected.shape[::-1])
    assert np.abs(np.asarray(image, int) - expected[..., None])[8::16, 8::16].max() <= 4


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_is_undone(orientation, kind):
    if kind == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    assert_shows(turned(orientation, kind))


def test_the_stored_orientation_can_be_kept():
    assert_shows(turned(6, "JPEG"), np.rot90(GREYS), upright=False)


def test_damaged_metadata_does_not_hide_a_picture():
    assert_shows(saved(SCENE, "PNG", exif=b"Exif\0\0not a directory"))


@pytest.mark.parametrize(
    "data",
    [
        *(saved(SCENE.convert(mode), "TIFF") for mode in ("LA", "P", "RGBA", "CMYK", "YCbCr")),
        *(saved(SCENE, kind) for kind in ("GIF", "BMP", "PPM", "TGA", "PCX")),
        *(saved(Image.fromarray(DEEP), kind) for kind in ("PNG", "TIFF", "JPEG2000")),
        b"P5 48 32 65535\n" + DEEP.astype(">u2").tobytes(),
        b"P5 48 32 1023\n" + (DEEP >> 6).astype(">u2").tobytes(),
        saved(Image.frombytes("I;16B", SCENE.size, DEEP.astype(">u2").tobytes()), "TIFF"),
        saved(Image.fromarray(np.float32(GREYS / 255)), "TIFF"),
        saved(Image.fromarray(65535 - DEEP), "TIFF", tiffinfo={262: 0}),
        saved(SCENE.convert("RGB").convert("LAB"), "TIFF"),
        saved(SCENE.convert("CMYK"), "JPEG", icc_profile=b"not a profile"),
        turned(6, "PNG", Image.fromarray(DEEP)),
        turned(6, "TIFF", Image.fromarray(DEEP)),
    ],
    ids=lambda data: "{0.format} {0.mode}".format(Image.open(io.BytesIO(data))),
)
def test_every_mode_and_depth_shows_the_same_scene(data):
    assert_shows(data)


@pytest.mark.parametrize(
    "data",
    [
        saved(Image.merge("LA", [SCENE, SCENE.point(lambda grey: 255 if grey else 0)]), "PNG"),
        saved(SCENE, "GIF", transparency=0),
        saved(SCENE.convert("RGB"), "PNG", transparency=(0, 0, 0)),
        saved(Image.fromarray(DEEP), "PNG", transparency=0),
    ],
    ids=["alpha", "palette", "colour key", "deep key"],
)
def test_what_is_transparent_is_white(data):
    assert_shows(data, np.where(GREYS, GREYS, 255))


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (b"hello", "not an image"),
        (saved(SCENE, "JPEG")[:-10], "cannot be decoded"),
        (saved(SCENE, "EPS"), "PostScript"),
        (saved(SCENE.convert("F"), "TIFF"), "floats outside 0 to 1"),
        (saved(SCENE.convert("I"), "TIFF"), "32-bit"),
    ],
    ids=["text", "cut short", "EPS", "floats", "integers"],
)
def test_what_has_no_one_reading_is_refused(data, told):
    with pytest.raises(UnreadablePicture, match=told):
        read_picture(data)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]), st.integers(0, 160), st.integers(0, 255))
def test_a_damaged_file_is_read_or_refused(kind, position, byte):
    data = bytearray(turned(6, kind))
    data[position % len(data)] = byte
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 10**5)
        try:
            assert read_picture(data).mode == "RGB"
        except UnreadablePicture as error:
            assert "image" in str(error)
