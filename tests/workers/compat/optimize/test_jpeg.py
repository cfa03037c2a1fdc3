"""The GPU's JPEG path. torchvision has the same calls for a CPU, so all but the device is tested here."""

import io

import pytest
import torch
import torchvision
from PIL import ExifTags, Image

from ts._optimize import Optimizer
from ts.torch_handler._gpu_jpeg import PATH, JpegDecoder
from ts.torch_handler.image_classifier import ImageClassifier
from ts.utils.util import PredictionException

plain = ImageClassifier()._tensor
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def photo(size=(320, 280), mode="RGB", kind="JPEG", orientation=1):
    fractal = Image.effect_mandelbrot(size, (-2, -1, 0.5, 1), 30)
    image = Image.merge("RGB", (fractal, Image.linear_gradient("L").resize(size), fractal)).convert(mode)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), kind, exif=exif)
    return bytearray(file.getvalue())


def read(decoder, files):
    return decoder.decode([decoder.accept(file) or plain(file) for file in files])


@pytest.mark.parametrize("device", DEVICES)
def test_every_picture_comes_out_as_pillow_gives_it(device):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    decoder = JpegDecoder(optimizer := Optimizer("fast", device), plain, upright=True)
    usual = [photo(), photo((257, 601)), photo((90, 60)), photo()]
    others = [photo(kind="PNG"), photo(mode="L"), photo(mode="CMYK"), photo(orientation=6)]
    assert all(map(decoder.accept, usual)) and not any(map(decoder.accept, others))
    files = [file for pair in zip(usual, others, strict=True) for file in pair]
    for file, tensor in zip(files, read(decoder, files), strict=True):
        assert (tensor.cpu() - plain(file)).abs().mean() < 0.03
    assert PATH in optimizer.news()["optimizations"]["inUse"]


@pytest.mark.parametrize(("levels", "stays"), [(2, True), (6, False)])
def test_a_grey_picture_may_differ_as_much_as_a_usual_one(monkeypatch, levels, stays):
    decoder = JpegDecoder(optimizer := Optimizer("fast", "cpu"), plain, upright=True)
    real = torchvision.io.decode_jpeg
    monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda *args, **_: [x + levels for x in real(*args)])
    Image.new("RGB", (300, 300), (115,) * 3).save(file := io.BytesIO(), "JPEG")
    read(decoder, [file.getvalue()])
    assert (PATH in optimizer.news()["optimizations"]["inUse"]) == stays


def test_what_pillow_refuses_is_still_refused():
    decoder = JpegDecoder(Optimizer("fast", "cpu"), plain, upright=True)
    for file in photo()[:2000], photo((4000, 8)), b"\xff\xd8\xff\xd9":
        with pytest.raises(PredictionException):
            read(decoder, [file])


@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_decoder_that_fails_or_differs_gives_way_to_pillow(monkeypatch, fault):
    decoder = JpegDecoder(optimizer := Optimizer("fast", "cpu"), plain, upright=True)
    real = torchvision.io.decode_jpeg

    def broken(*args, **kwargs):
        assert fault != "raises"
        return [picture.flip(1) for picture in real(*args, **kwargs)]

    monkeypatch.setattr(torchvision.io, "decode_jpeg", broken)
    assert torch.equal(read(decoder, [photo()])[0], plain(photo()))
    assert PATH in optimizer.news()["optimizations"]["notInUse"]
    assert decoder.accept(photo()) is None
