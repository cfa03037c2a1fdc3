import base64
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from tests.workers.compat.vision_cases import MODELS, encoded, picture
from ts.torch_handler.image_classifier import ImageClassifier
from ts.torch_handler.image_segmenter import ImageSegmenter
from ts.torch_handler.object_detector import ObjectDetector
from ts.utils.util import PredictionException, map_class_to_label

BUILT_INS = {"Classifier": ImageClassifier, "Segmenter": ImageSegmenter, "Detector": ObjectDetector}
PNG = encoded(picture())


@pytest.fixture
def vision(load):
    def vision(model, handler_class=None, **config):
        handler_class = handler_class or BUILT_INS[model]
        return load(handler_class, MODELS.read_text(), config={"modelClass": model, **config})

    return vision


def rows(*images):
    return [{"body": bytearray(encoded(image, "TIFF"))} for image in images]


@pytest.mark.parametrize("model", BUILT_INS)
@pytest.mark.parametrize("mode", ["RGBA", "L", "LA", "P", "1", "CMYK"])
def test_any_image_mode_reads_like_its_colours(vision, model, mode):
    handler, context = vision(model)
    image = picture().convert(mode)
    assert handler.handle(rows(image), context) == handler.handle(rows(image.convert("RGB")), context)


def test_transparent_pixels_are_white_and_16_bits_are_scaled(vision):
    handler, _ = vision("Detector")
    clear, deep = (
        Image.new("RGBA", (4, 4), (9, 9, 9, 0)),
        Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)),
    )
    assert handler.preprocess(rows(clear, deep)).mean(dim=(1, 2, 3)).tolist() == pytest.approx([1, 0.2])


def test_a_subclass_gets_greys_unless_its_transform_needs_colour(vision):
    class Grey(ImageClassifier):
        image_processing = transforms.ToTensor()

    class Colour(ImageClassifier):
        image_processing = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0] * 3, [1] * 3)])

    assert Grey().preprocess(rows(picture().convert("L"))).shape[1] == 1
    assert Colour().preprocess(rows(picture().convert("L"), picture().convert("RGBA"))).shape[1] == 3


def palette(*colours):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, *colours])
    return image


@pytest.mark.parametrize(
    ("image", "channels"),
    [
        (Image.new("1", (4, 4), 1), [1]),
        (Image.new("LA", (4, 4), (0, 51)), [0.8]),
        (Image.new("I;16", (4, 4), 51 * 257), [0.2]),
        (Image.new("F", (4, 4), 0.2), [0.2]),
        (palette(51, 51, 51), [0.2]),
        (palette(255, 51, 0), [1, 0.2, 0]),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), [1, 1, 1]),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), [0, 1, 1]),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_a_subclass_gets_what_a_viewer_shows_unless_it_opts_out(image, channels):
    class Shown(ImageClassifier):
        image_processing = transforms.ToTensor()

    class Stored(ImageClassifier):
        keep_image_mode = True
        image_processing = staticmethod(lambda image: image.mode)

    assert Shown().preprocess(rows(image))[0].mean(dim=(1, 2)).tolist() == pytest.approx(channels)
    assert Stored().prepare_rows(rows(image)) == [image.mode]


def test_classes_that_share_a_label_give_it_their_best_score():
    handler = ImageClassifier()
    handler.mapping = {"0": "crane", "1": "heron", "2": "crane"}
    (scores,) = handler.postprocess(torch.tensor([[0.1, 0.3, 0.6]]).log())
    assert scores == pytest.approx({"crane": 0.6, "heron": 0.3}) and list(scores) == ["crane", "heron"]
    assert map_class_to_label([[1, 2, 3], [3, 2, 1]], handler.mapping) == [{"crane": 3, "heron": 2}] * 2


def test_a_class_named_score_keeps_its_box():
    handler = ObjectDetector()
    handler.mapping = {"3": "score"}
    found = {"boxes": torch.ones(1, 4), "labels": torch.tensor([3]), "scores": torch.ones(1)}
    assert handler.postprocess([found]) == [[{"score_": [1, 1, 1, 1], "score": 1}]]


def test_an_explanation_drops_no_instances_target():
    instances = [{"data": [0], "target": 1}, {"data": [0], "target": 0}]
    with pytest.raises(PredictionException, match="same target : 400"):
        ImageClassifier().explain_handle(torch.zeros(2, 1), instances)


def test_a_data_url_is_an_image(vision):
    handler, context = vision("Classifier")
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    assert handler.handle([{"data": url}], context) == handler.handle([{"body": PNG}], context)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "no input"),
        (b"hello", "not an image"),
        (PNG[:200], "truncated"),
        ("hello", "base64"),
        ("héllo", "base64"),
        ({"url": "a.png"}, "not a JSON dict"),
        ([[1, 2], [3]], "not a tensor"),
        ([["a"]], "not a tensor"),
        (encoded(Image.new("L", (1, 5000))), "1 x 5000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_input_is_a_400_with_its_cause(body, cause):
    with pytest.raises(PredictionException, match=cause) as caught:
        ImageClassifier().preprocess([{"body": body}])
    assert caught.value.error_code == 400


def test_an_image_past_pillows_limit_is_refused_unless_the_limit_is_lifted(load, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(PredictionException, match="exceeds limit"):
        ObjectDetector().preprocess([{"body": PNG}])
    handler, _ = load(ObjectDetector, "class Net(nn.Module): pass", limit_max_image_pixels=False)
    assert handler.preprocess([{"body": PNG}]).shape == (1, 3, 240, 320)


def with_rows_of(handler, *requests):
    """As under an envelope, where each of a request's rows has that request's processor."""
    handler.context = SimpleNamespace(request_processor=list(requests))
    return handler


def test_the_limit_counts_the_rows_of_one_request_and_not_its_neighbours(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_000_000)
    data, one, other = rows(Image.new("1", (800, 800))) * 2, object(), object()
    assert len(with_rows_of(ImageClassifier(), one, other).preprocess(data)) == 2
    with pytest.raises(PredictionException, match=r"more than 1000000 pixels in all.* : 400"):
        with_rows_of(ImageClassifier(), one, one).preprocess(data)


def test_tiny_pictures_count_for_what_they_are_resized_to(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2 * 3 * 224 * 224)  # As many bytes as two tensors have.
    data, one = rows(Image.new("1", (1, 1))), object()
    assert len(with_rows_of(ImageClassifier(), one, one).preprocess(data * 2)) == 2
    with pytest.raises(PredictionException, match=r"bytes as the model's inputs.* : 400"):
        with_rows_of(ImageClassifier(), one, one, one).preprocess(data * 3)


def test_a_strip_is_refused_only_if_a_subclasss_own_resizing_would_blow_it_up():
    def subclass(resize):
        steps = transforms.Compose([resize, transforms.ToTensor()])
        return type("Own", (ImageClassifier,), {"image_processing": steps})()

    strip = rows(Image.new("L", (1, 50_000)))
    assert subclass(transforms.Resize((8, 8))).preprocess(strip).shape == (1, 1, 8, 8)
    with pytest.raises(PredictionException, match="1 x 50000"):
        subclass(transforms.Resize(8)).preprocess(strip)


def test_a_model_with_fewer_than_five_classes_lists_them_all():
    assert list(ImageClassifier().postprocess(torch.tensor([[0.0, 1.0]]))[0]) == ["1", "0"]


def test_the_detector_takes_a_batch_of_different_sizes(vision):
    handler, context = vision("Detector")
    batch = rows(picture(), picture(50, 70))
    assert handler.handle(batch, context) == [handler.handle([row], context)[0] for row in batch]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_detector_calls_a_scripted_model_as_torchvision_defines_it(load, tmp_path):
    source = """
        class Net(nn.Module):
            def forward(self, images: list[torch.Tensor]):
                found = {"boxes": torch.ones(1, 4), "labels": torch.tensor([3]), "scores": torch.ones(1)}
                return {"loss": torch.zeros(1)}, [found for _ in images]
    """
    torch.jit.script(load(ObjectDetector, source)[0].model).save(tmp_path / "script.pt")
    handler, context = load(ObjectDetector, None, "script.pt")
    assert handler.handle([{"body": PNG}], context) == [[{"3": [1, 1, 1, 1], "score": 1}]]


def test_an_explanation_accounts_for_the_score_of_its_target(vision):
    handler, context = vision("Classifier")
    image = torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    context.explain = True
    shares = torch.tensor(handler.handle([{"data": image[0].tolist(), "target": bytearray(b"4")}], context))
    gain = handler.inference(image)[0, 4] - handler.inference(image * 0)[0, 4]
    assert shares.shape == image.shape
    assert float(shares.sum()) == pytest.approx(float(gain), abs=1e-3)
    for target in b"cat", 99:
        with pytest.raises(PredictionException, match=r"target.* : 400"):
            handler.handle([{"data": image[0].tolist(), "target": target}], context)


def is_channels_last(handler):
    return not next(handler.model.parameters()).is_contiguous()


def test_the_built_in_classifier_runs_channels_last_unless_told_not_to(vision):
    (fast, context), (plain, _) = vision("Classifier"), vision("Classifier", channelsLast=False)
    assert is_channels_last(fast) and not is_channels_last(plain)
    (answer,), (expected,) = (handler.handle([{"body": PNG}], context) for handler in (fast, plain))
    assert answer == pytest.approx(expected, abs=1e-6)


def test_a_subclass_runs_channels_last_only_when_it_opts_in(vision):
    class Subclass(ImageClassifier):
        pass

    for config in {}, {"channelsLast": True}:
        handler, context = vision("Classifier", Subclass, **config)
        handler.handle([{"body": PNG}], context)
        assert is_channels_last(handler) == bool(config)
        context.explain = True
        assert torch.tensor(handler.handle([{"body": torch.ones(3, 32, 32).tolist()}], context)).any()


@pytest.mark.parametrize(
    "output", ["x.view(len(x), -1)", "x.view(-1, 4).view(len(x), -1)", "x.as_strided((len(x), 8), (8, 1))"]
)
def test_a_model_that_depends_on_its_layout_keeps_it(load, output):
    source = f"""
        class Net(nn.Conv2d):
            def __init__(self):
                super().__init__(3, 2, 2, stride=112)

            def forward(self, x):
                x = super().forward(x)
                return {output}
    """
    handler, context = load(ImageClassifier, source)
    assert not is_channels_last(handler)
    assert len(handler.handle([{"body": PNG}] * 2, context)) == 2
