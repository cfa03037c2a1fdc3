"""Recordings for the tests of speech, written and read by FFmpeg's libraries with no code of ours."""

import functools
import io
from pathlib import Path

import av
import numpy as np

RATE = 16_000
# Each is a container, a codec and the container's options.
KINDS = {
    "wav": ("wav", "pcm_f32le", {}),
    **{codec: ("wav", f"pcm_{codec}", {}) for codec in ("u8", "s16le", "s24le", "s32le", "mulaw", "alaw")},
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "bare mp3": ("mp3", "libmp3lame", {"id3v2_version": "0", "write_xing": "0"}),
    "mp2": ("mp2", "mp2", {}),
    "aac": ("adts", "aac", {}),
    "m4a": ("ipod", "aac", {}),
    "alac": ("ipod", "alac", {}),
    "safari": ("mp4", "aac", {"movflags": "empty_moov+default_base_moof", "frag_duration": "300000"}),
    "webm": ("webm", "libopus", {"cluster_time_limit": "300"}),
    "opus": ("ogg", "libopus", {"page_duration": "200000"}),
    "ogg flac": ("ogg", "flac", {}),
    "mka": ("matroska", "flac", {}),
    "aiff": ("aiff", "pcm_s16be", {}),
    "caf": ("caf", "pcm_s16le", {}),
    "au": ("au", "pcm_s16be", {}),
    "w64": ("w64", "pcm_s16le", {}),
}
WEATHER = Path(__file__).with_name("weather.ogg")


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


@functools.cache
def speech():
    """eSpeak NG saying "The weather is very good today, and we are going to the park"."""
    return samples_of(WEATHER.read_bytes())


def quiet(seconds, level=0.0):
    """Digital silence, or a microphone's hiss."""
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE)).astype(np.float32)


def recording(samples, kind, *, rate=RATE, layout="mono", piped=False, tracks=1, video=False, lyrics=""):
    """`samples` are at RATE, in one channel or in a row for each of two."""
    container, codec, options = KINDS[kind] if isinstance(kind, str) else kind
    rows = np.atleast_2d(samples).astype(np.float32)
    with av.open(file := _Pipe() if piped else io.BytesIO(), "w", container, options) as output:
        streams = [output.add_stream(codec, rate, layout=layout) for _ in range(tracks)]
        if lyrics:
            output.metadata["lyrics"] = lyrics
        if video:
            pictures = output.add_stream("mpeg4", 5, width=16, height=16)
            output.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode()])
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(rows, "fltp", "mono" if len(rows) == 1 else "stereo")
            frame.sample_rate, frame.pts = RATE, 0
            output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def samples_of(file):
    """One whole file, in one channel at RATE."""
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(file)) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([each.to_ndarray()[0] for frame in frames for each in resampler.resample(frame)])
