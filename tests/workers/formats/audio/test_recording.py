"""A recording's pauses, its limits, and the memory that it takes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.workers.hub.sounds import RATE, quiet, recording, speech
from workers.formats.audio import BadRecording
from workers.formats.audio.recording import scan


def stretches(samples, kind="s16le"):
    found = scan(recording(samples, kind), RATE, 60).stretches
    return [(each.start / RATE, each.stop / RATE) for each in found]


@pytest.mark.parametrize("kind", ["s16le", "mulaw", "mp3", "webm"])
def test_a_muted_microphone_or_an_empty_room_has_no_sound(kind):
    hum = 0.01 * np.sin(2 * np.pi * 50 * np.arange(3 * RATE) / RATE)
    click = np.eye(1, 3 * RATE, RATE)[0] * (kind == "s16le")  # A lossy codec would smear it.
    for samples in quiet(3), quiet(3, 3e-5), quiet(3, 0.03), quiet(3, 1e-3) + hum + 0.01, click:
        assert stretches(samples, kind) == []


@pytest.mark.parametrize(("gain", "hiss"), [(1, 0), (1, 0.05), (0.01, 3e-4), (0.001, 0)])
def test_long_pauses_are_left_out_and_speech_is_kept_however_faint(gain, hiss):
    said = speech()[: 4 * RATE] * gain
    samples = np.concatenate([quiet(6), said, quiet(10), said, quiet(1), said, quiet(5)])
    (start, pause), (resumption, end) = stretches(samples + quiet(34, hiss))
    assert 5 <= start <= 6 and 10 <= pause <= 11 and 19 <= resumption <= 20 and 29 <= end <= 30


def test_a_recording_without_a_long_pause_is_kept_whole():
    assert stretches(np.concatenate([quiet(2), speech()[:RATE], quiet(3), speech()[:RATE], quiet(2)])) == [
        (0, 9)
    ]


def test_windows_may_overlap_and_skip():
    reader = scan(recording(speech(), "wav"), RATE, 60).reader()
    for start, stop in (0, 10), (5, 20_000), (5, 100), (50_000, 60_000), (59_000, 10**6):
        assert np.array_equal(reader.read(start, stop), speech()[start:stop])


@pytest.mark.parametrize(
    ("seconds", "files", "message"),
    [(3, 1, "longer than 2 s"), (1, 3, "longer than 2 s"), (0.01, 1, "shorter")],
)
def test_the_limits_count_the_whole_request(seconds, files, message):
    with pytest.raises(BadRecording, match=message):
        scan(recording(quiet(seconds), "flac") * files, RATE, max_seconds=2)


MEASURE = """
import resource, sys, psutil
from workers.formats.audio import BadRecording
from workers.formats.audio.recording import scan
body = sys.stdin.buffer.read()
limit = psutil.Process().memory_info().data + 32 * 2**20 + 100 * len(body)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    recording = scan(body, 16_000, 1800)
    print(recording.seconds, len(recording.reader().read(1799 * 16_000, 1800 * 16_000)))
except BadRecording as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap")
@pytest.mark.parametrize(("files", "answer"), [(6, "1800.0 16000"), (60, "longer than 1800 s")])
def test_hours_of_silence_take_memory_in_proportion_to_their_bytes(files, answer):
    body = recording(quiet(300), "flac") * files
    assert 32 * 2**20 + 100 * len(body) < files * 300 * RATE * 4  # The samples would not fit under the cap.
    root = Path(__file__).parents[4]
    assert answer in subprocess.check_output([sys.executable, "-c", MEASURE], input=body, cwd=root).decode()
