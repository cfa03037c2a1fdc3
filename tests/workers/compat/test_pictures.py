"""One scene, stored in many ways, must read the same."""

import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, features

from ts._pictures import TooManyPixels, UnreadablePicture, check_pixels, read_picture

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


def with_tags(image, tags):
    image = image.copy()
    image.encoderinfo = {"tiffinfo": tags}
    return image


def tiff(*frames, **options):
    """Each frame is a picture with its tags."""
    (first, tags), *others = frames
    pictures = [with_tags(*each) for each in others]
    return saved(first, "TIFF", tiffinfo=tags, save_all=True, append_images=pictures, **options)


MIRRORED, SMALL = SCENE.transpose(TURN.FLIP_LEFT_RIGHT), SCENE.resize((12, 8))
# In TIFF 6.0, tag 254 is 1 for a reduced copy, 2 for a page and 4 for a mask. The older 255 is 2 for a copy.
PAGE, THUMBNAIL = (SCENE, {}), (SMALL, {254: 1})
SEVERAL = {
    **{
        kind: saved(SCENE, kind, save_all=True, append_images=[MIRRORED])
        for kind in ("GIF", "PNG", "WEBP", "TIFF")
    },
    "TIFF of numbered pages": tiff((SCENE, {254: 2}), (MIRRORED, {254: 2})),
    "TIFF with a smaller page": tiff(PAGE, (SMALL, {})),
    "TIFF with a page after a thumbnail": tiff(PAGE, THUMBNAIL, (MIRRORED, {})),
    "TIFF with a page after many": tiff(PAGE, *[THUMBNAIL] * 70, (MIRRORED, {})),
    "TIFF with long offsets": tiff(PAGE, PAGE, big_tiff=True),
}
ONE = {
    "a phone's JPEG": saved(SCENE, "MPO", save_all=True, append_images=[SMALL]),
    "an icon": saved(SCENE, "ICO", sizes=[SCENE.size, SMALL.size]),
    "a thumbnail": tiff(PAGE, THUMBNAIL),
    "a thumbnail first": tiff(THUMBNAIL, PAGE),
    "an old thumbnail": tiff(PAGE, (SMALL, {255: 2})),
    "a mask": tiff(PAGE, (SCENE.convert("1"), {254: 4})),
    **{f"a {kind} of one frame": saved(SCENE, kind, save_all=True) for kind in ("GIF", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_pages_or_frames_are_never_read_as_the_first(name):
    with pytest.raises(UnreadablePicture, match=f"The {name.split()[0]} image has several pages or frames"):
        read_picture(SEVERAL[name])


@pytest.mark.parametrize("name", ONE)
def test_previews_and_masks_are_parts_of_one_picture(name):
    assert_shows(ONE[name])


def test_partly_transparent_pixels_are_blended_as_pillow_composites_them():
    ramp = Image.linear_gradient("L")
    image = Image.merge("RGBA", [ramp, ramp, ramp, ramp.transpose(TURN.TRANSPOSE)])
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert read_picture(saved(image, "PNG")).tobytes() == expected.tobytes()


@pytest.mark.parametrize("action", ["ignore", "error"])
@pytest.mark.parametrize("limit", [GREYS.size - 1, GREYS.size // 3])
def test_a_picture_is_refused_at_the_stated_limit_and_not_at_twice_that(monkeypatch, limit, action):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    for data in saved(SCENE, "PNG"), ONE["a thumbnail first"], ONE["an icon"]:
        with warnings.catch_warnings(action=action), pytest.raises(TooManyPixels, match=f"than {limit} pi"):
            read_picture(data)


def test_the_limit_counts_all_of_a_requests_pictures_by_their_headers(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3 * GREYS.size)
    header = saved(SCENE, "PNG")[:45]
    check_pixels([header, b"not a picture", header, header])
    with pytest.raises(TooManyPixels):
        check_pixels([header] * 4)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    check_pixels([header] * 4)


def test_a_picture_with_millions_of_rows_is_refused():
    with pytest.raises(UnreadablePicture, match="a side of 1000001 pixels"):
        read_picture(b"P5 1 1000001 255\n")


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
