"""The archives to serve and the requests to send. Everything is seeded."""

import functools
import io
import json
import math
import random
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image, ImageFilter

from benchmarks.load import Traffic
from benchmarks.servers import CACHE, HERE
from examples import archiver
from workers import host

_WORDS = "the film was a slow and moving story with fine acting but its dull ending let us down".split()  # noqa: SIM905

X = [round(math.sin(number), 4) for number in range(32)]
QUERY = "how do I get to the nearest station from here"
ECHO = Traffic([b'{"id": 7, "text": "a small body"}'])
VECTOR = Traffic([json.dumps({"x": X}).encode()])
BUSY = Traffic([b'{"n": 500000}'])


def rows(count: int) -> Traffic:
    return Traffic([json.dumps({"x": X, "rows": count}).encode()])


def fault(kind: str) -> Traffic:
    return Traffic([json.dumps({kind: True}).encode()])


def zeros(size: int) -> Traffic:
    return Traffic([bytes(size)], "application/octet-stream")


def texts() -> Traffic:
    """Log-normal lengths: a median of 20 words, and one in twenty above 100."""
    generator = random.Random(0)
    lengths = [min(400, 1 + int(generator.lognormvariate(3, 1))) for _ in range(400)]
    return Traffic(
        [" ".join(generator.choices(_WORDS, k=length)).encode() for length in lengths], "text/plain"
    )


@functools.cache
def on_a_gpu() -> bool:
    return host.count_gpus() > 0


def passages(count: int | None = None) -> Traffic:
    """Texts of log-normal length: a median of 28 tokens, and none that MiniLM would cut short."""
    generator = random.Random(0)
    lengths = [min(250, 1 + int(generator.lognormvariate(math.log(26), 0.8))) for _ in range(256)]
    del lengths[count or (256 if on_a_gpu() else 64) :]
    return Traffic(
        [" ".join(generator.choices(_WORDS, k=length)).encode() for length in lengths], "text/plain"
    )


def passage_lists(count: int, in_all: int | None = None) -> Traffic:
    every = [body.decode() for body in passages(in_all).bodies]
    starts = range(0, len(every), count)
    return Traffic([json.dumps({"inputs": every[start : start + count]}).encode() for start in starts])


def photo(width: int = 640, height: int = 480) -> Traffic:
    """Blurred noise, which takes about as many bytes as a photograph."""
    noise = Image.frombytes("RGB", (width, height), random.Random(0).randbytes(width * height * 3))
    noise.filter(ImageFilter.GaussianBlur(1)).save(file := io.BytesIO(), "JPEG", quality=90)
    return Traffic([file.getvalue()], "image/jpeg")


def flower() -> Traffic:
    """A real photograph from scikit-learn. The class of noise is a near tie, which int8 leaves to float32."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/images/flower.jpg")
    return Traffic([Path(file).read_bytes()], "image/jpeg")


@functools.cache
def archive(handler: str, **config: int) -> Path:
    """One of `handlers/`, packed by the real archiver."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write("".join(f"{key}: {value}\n" for key, value in ({"batchSize": 1} | config).items()))
        file.flush()
        source = HERE / f"handlers/{handler}.py"
        extra = {"extra_files": HERE / "handlers/networks.py"} if "networks" in source.read_text() else {}
        return archiver.archive(CACHE, handler, handler=source, config_file=file.name, **extra)


@functools.cache
def example(name: str) -> Path:
    return __import__(f"examples.{name}.build", fromlist=["build"]).build(CACHE)


@functools.cache
def resnet50(batch_size: int) -> Path:
    """For the built-in image_classifier."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "resnet50.pth")
        torch.save(load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")), weights)
        files = {"model_file": HERE / "handlers/resnet50.py", "serialized_file": weights}
        config = _batching(folder, batch_size)
        return archiver.archive(CACHE, "resnet50", handler="image_classifier", config_file=config, **files)


@functools.cache
def bert_classifier(repository: str, batch_size: int) -> Path:
    """An encoder with an untrained head, behind the handler of examples/sentiment."""
    import transformers

    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForSequenceClassification.from_pretrained(repository).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(repository).save_pretrained(folder)
        return archiver.archive(
            CACHE,
            "bert",
            serialized_file=Path(folder, "model.safetensors"),
            extra_files=list(Path(folder).glob("*.json")),
            handler=HERE.parent / "examples/sentiment/handler.py",
            config_file=_batching(folder, batch_size),
        )


def _batching(folder: str, batch_size: int) -> Path:
    (file := Path(folder, "model-config.yaml")).write_text(f"batchSize: {batch_size}\nmaxBatchDelay: 5\n")
    return file


def batched_mlp() -> Path:
    return archive("mlp", batchSize=32, maxBatchDelay=5)
