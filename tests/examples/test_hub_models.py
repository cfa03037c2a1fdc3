"""The example archives, served side by side, against calling the same models directly."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support.server import Server, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
# A public-domain portrait by the US Navy, which matplotlib ships.
PHOTO = "matplotlib/mpl-data/sample_data/grace_hopper.jpg"
PROMPT = "The lighthouse keeper opened the door and"
REVIEWS = [
    "A delight.",
    "Two hours that I will never get back.",
    "The café scenes are warm, funny and beautifully shot, and the cast is wonderful throughout.",
    "Dull",
    "I wanted to like it.",
    "Better than the book, which I loved.",
    "Neither good nor bad. " * 100,
    "Go and see it!",
]


def example(name):
    return import_module(f"examples.{name}.build")  # Late: these need the `hub` extra.


@pytest.fixture(scope="module")
def server():
    server = Server({"default_workers_per_model": 1, "load_workflows": ["all"]})
    names = [example(name).build(server.store).stem for name in ("digits", "resnet18", "sentiment", "story")]
    example("mood").build(server.store)
    with server:
        for name in [*names, "mood__story", "mood__sentiment"]:
            server.wait_ready(name)
        yield server


def test_the_eager_digit_model(server):
    import torch
    from PIL import Image

    from app.example.model import DigitNet
    from examples.digits.handler import DigitClassifier

    model = DigitNet().eval()
    model.load_state_dict(torch.load(ROOT / "app/example/weights.pt"))
    served, direct = [], []
    for angle in range(0, 360, 45):  # Turned, the seven reads as several other digits.
        image = Image.open(ROOT / "examples/digit.png").rotate(angle)
        image.save(file := io.BytesIO(), "PNG")
        served.append(server.predict("mnist", content=file.getvalue()).json())
        direct.append(int(model(DigitClassifier.image_processing(image)[None]).argmax()))
    assert served == direct
    assert served[0] == 7 and len(set(served)) > 2


def test_resnet18_on_a_jpeg(server):
    import timm
    from PIL import Image

    photo = Path(distribution("matplotlib").locate_file(PHOTO))
    model = timm.create_model(f"hf-hub:{example('resnet18').REPOSITORY}", pretrained=True).eval()
    transform = timm.data.create_transform(224, crop_pct=224 / 256, interpolation="bilinear")
    scores, classes = model(transform(Image.open(photo))[None]).softmax(dim=1)[0].topk(5)
    labels = example("resnet18").labels()

    served = server.predict("resnet18", content=photo.read_bytes()).json()
    assert list(served) == [labels[str(index)] for index in classes.tolist()]
    assert list(served.values()) == pytest.approx(scores.tolist(), abs=1e-5)


def test_distilbert_in_batches_of_eight(server):
    from transformers import pipeline

    classify = pipeline("text-classification", example("sentiment").REPOSITORY, device="cpu")
    direct = [classify(review)[0] for review in REVIEWS]
    with ThreadPoolExecutor(len(REVIEWS)) as pool:
        served = list(pool.map(lambda review: server.predict("sentiment", content=review).json(), REVIEWS))
    assert server.describe("sentiment")["batchSize"] == 8
    assert served == [pytest.approx(answer, abs=1e-4) for answer in direct]


def test_a_review_that_distilbert_cannot_read_whole_is_refused_alone(server):
    reviews = ["Good", "Neither good nor bad. " * 150, "Bad"]
    with ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(lambda review: server.predict("sentiment", content=review), reviews))
    assert [response.status_code for response in responses] == [200, 400, 200]
    assert "752 tokens, and this model takes 512" in responses[1].text


def story(server, count):
    return server.client.stream(
        "POST", "/predictions/story", json={"prompt": PROMPT, "max_new_tokens": count}
    )


def generated_tokens(server):
    found = re.search(
        r'^GeneratedTokens\{.*"story".*\} (\S+)$', server.client.get("/metrics").text, re.MULTILINE
    )
    return float(found[1]) if found else 0


def test_distilgpt2_streams_what_generate_gives(server):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(example("story").REPOSITORY)
    model = AutoModelForCausalLM.from_pretrained(example("story").REPOSITORY)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    direct = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs.input_ids.shape[1] :]
    before = generated_tokens(server)
    with story(server, 20) as response:
        pieces = list(response.iter_text())
    assert "".join(pieces) == tokenizer.decode(direct)
    assert len(pieces) > 1
    wait_for(lambda: generated_tokens(server) == before + 20, "the tokens to be counted")


def test_the_workflow_gives_what_its_two_models_give_in_turn(server):
    request = {"prompt": PROMPT, "max_new_tokens": 12}
    text = server.predict("story", json=request).text
    mood = server.predict("sentiment", content=text).json()
    answer = server.client.post("/wfpredict/mood", json=request).json()
    assert answer == {"text": text, "mood": pytest.approx(mood, abs=1e-4)}

    refused = server.client.post("/wfpredict/mood", json={})
    assert refused.status_code == 400
    assert refused.json()["message"].startswith("Error executing story: Send JSON such as")


def test_generation_stops_when_the_client_leaves(server):
    before = generated_tokens(server)
    with story(server, 256) as response:
        assert next(response.iter_text())
    assert wait_for(lambda: generated_tokens(server) - before, "the handler to stop") < 128
