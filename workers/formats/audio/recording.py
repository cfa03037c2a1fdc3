"""A recording as a speech model needs it: without its long pauses, and a window at a time."""

from typing import NamedTuple

import numpy as np

from workers.formats.audio import BadRecording
from workers.formats.audio.decoding import decode

MIN_SECONDS = 0.1  # A model's first layers need about this much.
_PAUSE_SECONDS = 3  # A shorter silence is left for the model, to which it is part of the speech.

_SPANS_PER_SECOND = 2  # Each span is judged to be sound or silence as a whole.
_FRAMES_PER_SECOND = 40
_MIN_FRAMES = 3  # A click fills two at most, and a syllable more.
_BINS_PER_BAND = 8
_SPEECH_BINS = slice(3, 99)  # From 120 Hz to 4 kHz.
_RISE = 1.7  # In steady noise, few frames have this many times the usual power.
_ROUNDING_POWER = 2**-35  # What rounding samples to 16 bits adds to each bin.


class Reader:
    """It holds only the latest window, so no window may begin before the one before it."""

    def __init__(self, body: bytes, rate: int) -> None:
        self._blocks = decode(body, rate)
        self._held = np.empty(0, np.float32)
        self._end = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        blocks = [self._held]
        while self._end < stop and (block := next(self._blocks, None)) is not None:
            if self._end <= start:
                blocks.clear()
            blocks.append(block)
            self._end += len(block)
        joined = np.concatenate(blocks)
        self._held = joined[start - (self._end - len(joined)) :]
        return self._held[: stop - start]


class Recording(NamedTuple):
    """It keeps the file and not its samples, which can be thousands of times larger."""

    body: bytes
    rate: int
    seconds: float
    stretches: list[range]  # The samples between its long pauses.

    def reader(self) -> Reader:
        return Reader(self.body, self.rate)


def scan(body: bytes, rate: int, max_seconds: float) -> Recording:
    """Check all of a recording, and find its pauses. Raises BadRecording."""
    reader, span = Reader(body, rate), rate // _SPANS_PER_SECOND
    length, sounds = 0, []
    while len(samples := reader.read(length, length + span)):
        if has_sound(samples, rate):
            # A word begins and fades too softly to be told from silence, so a span is added on each side.
            sounds.append(range(length - span, length + 2 * span))
        if (length := length + len(samples)) > max_seconds * rate:
            raise BadRecording(
                f"The recording is longer than {max_seconds:g} s (config.hub.max_audio_seconds)"
            )
    if length < MIN_SECONDS * rate:
        raise BadRecording(f"The recording is shorter than {MIN_SECONDS} s")
    return Recording(body, rate, length / rate, _joined(sounds, length, _PAUSE_SECONDS * rate))


def _joined(sounds: list[range], length: int, pause: int) -> list[range]:
    """Close each gap that is shorter than `pause`, at the recording's two ends too."""
    stretches: list[range] = []
    for sound in sounds:
        start = sound.start
        if start - (stretches[-1].stop if stretches else 0) < pause:
            start = stretches.pop().start if stretches else 0
        stretches.append(range(start, length if length - sound.stop < pause else sound.stop))
    return stretches


def has_sound(samples: np.ndarray, rate: int) -> bool:
    """Silence is steady, like a microphone's hiss or a fan. Speech may be fainter, but it rises and falls."""
    size = rate // _FRAMES_PER_SECOND
    if (count := len(samples) // size) < _MIN_FRAMES:
        return False
    frames = samples[: count * size].reshape(count, size)
    frames = frames - frames.mean(axis=1, keepdims=True)
    spectra = np.abs(np.fft.rfft(frames * np.hanning(size))[:, _SPEECH_BINS]) ** 2 / size
    bands = spectra.reshape(count, -1, _BINS_PER_BAND).mean(axis=2)
    rises = (bands / (np.median(bands, axis=0) + _ROUNDING_POWER)).mean(axis=1)
    return bool(np.sum(rises > _RISE) >= _MIN_FRAMES)
