"""Decode a recording into the samples that a model takes."""

import io
from typing import Any

import numpy as np
import soundfile
import soxr

from workers.hub.task import refusal

MIN_SECONDS = 0.1  # A model's first layers need about this much.
MAX_RATE = 768_000

_BLOCK_SAMPLES = 2**20


def read_audio(file: bytes, rate: int, max_seconds: float) -> np.ndarray:
    """One channel of float32 at `rate`."""
    try:
        with soundfile.SoundFile(io.BytesIO(file)) as recording:
            samples = _resampled(recording, rate, max_seconds)
    except soundfile.LibsndfileError as error:
        raise refusal(f"The input is not a WAV, FLAC, MP3 or Ogg recording: {error.error_string}") from None
    if len(samples) < MIN_SECONDS * rate:
        raise refusal(f"The recording is shorter than {MIN_SECONDS} s")
    if not np.abs(samples).max() < 1e6:
        raise refusal("The recording has samples that are not numbers, or are far out of range")
    return samples


def _resampled(recording: Any, rate: int, max_seconds: float) -> np.ndarray:
    """A block at a time, since a small file can hold hours of many channels and its header may lie."""
    if recording.samplerate > MAX_RATE:
        raise refusal(
            f"The recording has {recording.samplerate} samples a second, and the most is {MAX_RATE}"
        )
    resampler = soxr.ResampleStream(recording.samplerate, rate, 1)
    pieces, frames = [], 0
    while len(block := recording.read(_BLOCK_SAMPLES // recording.channels, "float32", always_2d=True)):
        frames += len(block)
        if frames > max_seconds * recording.samplerate:
            raise refusal(f"The recording is longer than {max_seconds:g} s (config.hub.max_audio_seconds)")
        pieces.append(resampler.resample_chunk(block.mean(axis=1)))
    return np.concatenate([*pieces, resampler.resample_chunk(np.empty(0, np.float32), last=True)])
