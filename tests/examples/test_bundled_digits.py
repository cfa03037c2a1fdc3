"""The bundled model, on drawings such as a user would try."""

import io
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageFont

from app.example import handler as example
from ts.torch_handler.unit_tests.test_utils.mock_context import MockContext
from ts.utils.util import PredictionException

FOLDER = Path(example.__file__).parent
SAMPLE = Path(__file__).parents[2] / "examples" / "digit.png"
STROKES = {
    1: [(52, 10), (48, 90)],
    2: [(25, 30), (35, 14), (55, 10), (70, 22), (68, 42), (25, 88), (78, 88)],
    4: [(35, 10), (22, 55), (78, 55), (64, 55), (66, 12), (62, 92)],
    7: [(22, 14), (76, 12), (44, 90)],
}


@pytest.fixture(scope="module")
def read():
    handler, context = example.DigitHandler(), MockContext("weights.pt", FOLDER, gpu_id=None)
    handler.initialize(context)

    def read(image, kind="PNG", **options):
        image.save(file := io.BytesIO(), kind, **options)
        return handler.handle([{"body": file.getvalue()}], context)[0]["digit"]

    return read


def test_the_sample_is_a_seven(read):
    assert read(Image.open(SAMPLE)) == 7


def test_it_is_small():
    files = [file for file in FOLDER.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    assert sum(file.stat().st_size for file in files) < 300_000


@pytest.mark.parametrize(
    ("mode", "paper", "ink", "size", "scale", "pen"),
    [
        ("RGB", "white", "black", (1200, 800), 5, 3),
        ("RGB", "#d8d0b8", "#2030a0", (300, 300), 2, 12),
        ("L", "black", "white", (30, 30), 0.25, 2),
        ("RGBA", (0, 0, 0, 0), "black", (400, 600), 3, 8),
        ("RGBA", (255, 255, 255, 0), "white", (400, 400), 3, 30),
        ("P", "yellow", "red", (120, 120), 1, 6),
        ("I;16", 60000, 20000, (120, 120), 1, 6),
    ],
)
def test_drawings_in_any_ink_size_and_pen(read, mode, paper, ink, size, scale, pen):
    for digit, points in STROKES.items():
        image = Image.new(mode, size, paper)
        ImageDraw.Draw(image).line([(x * scale, y * scale) for x, y in points], ink, pen, "curve")
        assert read(image) == digit


def test_all_ten_digits_in_a_photo_taken_sideways(read):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn it clockwise to view.
    for digit in range(10):
        image = Image.new("RGB", (200, 200), "#ccc")
        ImageDraw.Draw(image).text((60, 20), str(digit), "#222", ImageFont.load_default(120))
        assert read(image.rotate(90), "JPEG", exif=exif) == digit


def test_a_blank_image_is_a_400(read):
    with pytest.raises(PredictionException, match=r"blank.* : 400"):
        read(Image.new("RGB", (1, 1), "white"))
