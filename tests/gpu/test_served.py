"""Each kind of model in a real server, with its fast paths and with `optimize: off`."""

import random
import string
from importlib import import_module

import pytest
import torch

from tests.gpu.support import ALLOWED, DEVICE, answer, assert_close, assert_in_use, together
from tests.support.server import Server
from tests.workers.compat.vision_cases import encoded, picture
from tests.workers.hub import tiny
from ts._optimize.model import GRAPHS

pytestmark = pytest.mark.slow

RESNET = """
    import torch
    from torchvision.models.resnet import BasicBlock, ResNet

    class Net(ResNet):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(BasicBlock, [1, 1, 1, 1], num_classes=5)
"""
OWN = """
    import torch

    class Net(torch.nn.Sequential):
        temperature = 1.0

        def forward(self, x):
            return super().forward(x) / self.temperature

    def load():
        global model
        torch.manual_seed(0)
        model = Net(*(torch.nn.Linear(1024, 1024) for _ in range(4))).to("DEVICE").eval()

    def predict(seed: int, temperature: float = 1, negate: bool = False) -> list[float]:
        model.temperature = temperature
        if negate:
            model[-1].weight.data.neg_()
        x = torch.randn(8, 1024, generator=torch.Generator().manual_seed(seed))
        with torch.inference_mode():
            return model(x.to("DEVICE"))[0].tolist()
""".replace("DEVICE", DEVICE)
PICTURES = [
    encoded(picture().rotate(n), "JPEG" if n % 4 else "PNG") for n in range(32 if DEVICE == "cpu" else 200)
]
ON_EACH = {
    "cuda": {"exact": {GRAPHS, "pinned copies"}, "fast": {GRAPHS, "float16"}},
    "mps": {"fast": {"float16"}},
}


def expected_paths(level, **on_cuda):
    return {*ON_EACH.get(DEVICE, {}).get(level, ()), *(on_cuda.get(level, ()) if DEVICE == "cuda" else ())}


def report(server, model):
    return server.describe(model)["handler"]["optimizations"]


@pytest.fixture(scope="module")
def classify(server):
    def classify(level):
        config = {"optimize": level, "batchSize": 8, "maxBatchDelay": 5}
        server.deploy(
            level, {"model.py": RESNET}, handler="image_classifier", modelFile="model.py", config=config
        )
        replies = together(lambda body: answer(server, level, content=body).json(), PICTURES)
        found = report(server, level)
        server.admin.delete(f"/models/{level}")
        return [[scores[label] for label in sorted(scores)] for scores in replies], found

    return classify


@pytest.fixture(scope="module")
def plain_scores(classify):
    return classify("off")[0]


@pytest.mark.parametrize("level", ["exact", "fast"])
def test_image_classifier(row, classify, plain_scores, level):
    scores, found = classify(level)
    assert_close(row, scores, plain_scores, ALLOWED[level])
    more = {"exact": ["preprocess helpers", "channels-last"], "fast": ["JPEG decoding on the GPU"]}
    assert_in_use(row, found, expected_paths(level, **more))


def test_own_handler_that_changes_its_model(row, server):
    requests = [{"seed": seed} for seed in range(70)]
    requests += [
        {"seed": 0, "negate": True},
        *requests[:5],
        *({"seed": n, "temperature": 10} for n in range(5)),
    ]
    replies = {}
    for level in "off", "fast":
        server.deploy("own", OWN, config={"optimize": level})
        replies[level] = [answer(server, "own", json=request).json() for request in requests]
        found = report(server, "own")
        server.admin.delete("/models/own")
    assert_close(row, replies["fast"], replies["off"], ALLOWED["fast"])
    assert_in_use(row, found, expected_paths("fast"))


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A server with a text model, one that cannot be padded, and a picture model."""
    folder, transformers = tmp_path_factory.mktemp("hub"), import_module("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    tiny.save(folder / "bert", "BertModel", **sizes)
    tiny.save(folder / "convbert", "ConvBertModel", embedding_size=128, **sizes)
    config = transformers.ViTConfig(**tiny.SIZES | sizes, image_size=64, num_labels=5)
    transformers.ViTForImageClassification(config).save_pretrained(folder / "vit")
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder / "vit")
    levels = {"bert": ["exact", "fast"], "convbert": ["exact"], "vit": ["exact"]}
    models = [
        {"name": f"{name}-{level}", "url": str(folder / name), "optimize": level}
        for name in levels
        for level in levels[name]
    ]
    with Server({"device": DEVICE, "models": models}) as server:
        yield server, folder


@pytest.mark.parametrize("model", ["bert-exact", "bert-fast", "convbert-exact"])
def test_hub_embeddings(row, hub, model):
    (server, folder), (name, level) = hub, model.split("-")
    chance, transformers = random.Random(0), import_module("transformers")
    texts = [" ".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, 50))) for _ in range(200)]
    server.wait_ready(model)
    found = together(
        lambda text: answer(server, model, json={"inputs": text, "normalize": True}).json(), texts
    )
    plain = transformers.AutoModel.from_pretrained(folder / name).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name)
    with torch.inference_mode():
        states = [plain(**tokenizer(text, return_tensors="pt").to(DEVICE))[0] for text in texts]
    expected = [torch.nn.functional.normalize(each.mean(dim=1)) for each in states]
    assert_close(row, found, expected, ALLOWED[level])
    assert_in_use(row, report(server, model), expected_paths(level) if name == "bert" else [])


def test_hub_image_classification(row, hub):
    (server, folder), transformers = hub, import_module("transformers")
    pictures = [picture().rotate(n) for n in range(48)]
    server.wait_ready("vit-exact")
    replies = together(
        lambda each: answer(server, "vit-exact", content=encoded(each, "PNG")).json(), pictures
    )
    plain = transformers.AutoModelForImageClassification.from_pretrained(folder / "vit").to(DEVICE)
    processor = transformers.AutoImageProcessor.from_pretrained(folder / "vit")
    with torch.inference_mode():
        expected = plain(**processor(images=pictures, return_tensors="pt").to(DEVICE)).logits.softmax(dim=1)
    assert_close(
        row, [[each[label] for label in sorted(each)] for each in replies], expected, ALLOWED["exact"]
    )
    assert_in_use(row, report(server, "vit-exact"), expected_paths("exact"))
