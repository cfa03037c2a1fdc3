"""Recordings for the tests of speech."""

import io
from importlib import import_module
from pathlib import Path

import numpy as np

RATE = 16_000


def speech():
    """eSpeak NG saying "The weather is very good today, and we are going to the park"."""
    return import_module("soundfile").read(Path(__file__).with_name("weather.ogg"), dtype="float32")[0]


def recording(samples, kind, rate=RATE, channels=1):
    samples = import_module("soxr").resample(samples, RATE, rate) if rate != RATE else samples
    exact = {"subtype": "FLOAT"} if kind == "WAV" else {}
    import_module("soundfile").write(
        file := io.BytesIO(), np.stack([samples] * channels, 1), rate, format=kind, **exact
    )
    return file.getvalue()
