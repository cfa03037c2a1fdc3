"""The archives to serve and the requests to send. Everything is seeded."""

import functools
import io
import json
import math
import random
import tempfile
from pathlib import Path

from PIL import Image, ImageFilter

from benchmarks.load import Traffic
from benchmarks.servers import CACHE, HERE
from examples import archiver

_WORDS = "the film was a slow and moving story with fine acting but its dull ending let us down".split()  # noqa: SIM905

X = [round(math.sin(number), 4) for number in range(32)]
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


def photo() -> Traffic:
    """Blurred noise at 640x480, which takes about as many bytes as a photograph."""
    noise = Image.frombytes("RGB", (640, 480), random.Random(0).randbytes(640 * 480 * 3))
    noise.filter(ImageFilter.GaussianBlur(1)).save(file := io.BytesIO(), "JPEG", quality=90)
    return Traffic([file.getvalue()], "image/jpeg")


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
