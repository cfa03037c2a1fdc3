"""Decoding with FFmpeg's libraries, a block at a time, since a small file can hold hours of sound."""

import io
import itertools
from collections.abc import Iterator

import av
import numpy as np

from workers.formats.audio import MAX_FRAME_BYTES, MAX_PARTS, BadRecording
from workers.formats.audio.files import files_in

MIN_RATE, MAX_RATE = 4000, 768_000
MAX_CHANNELS = 64  # FFmpeg resamples no more.
_BLOCK = 8192  # Samples in each channel.
_MAX_FRAME_SAMPLES = 2**20  # In all channels. FLAC has the largest frames, of half as many.
_AMR_PAUSE_BYTES = 6  # A frame of speech has at least 13.
_STREAMS = ("aac", "amr", "mp3", "wav")  # These may stop within their last packet, or be padded after it.

# G.726 is left out, since FFmpeg decodes libsndfile's files of it as noise.
_CODECS = {
    *("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp2float", "mp3", "mp3float", "opus", "vorbis"),
    *("adpcm_ima_qt", "adpcm_ima_wav", "adpcm_ms", "amrnb", "amrwb", "g722", "gsm", "gsm_ms", "speex"),
    *(name for name in av.codecs_available if name.startswith("pcm_")),
}
_OPTIONS = {
    "protocol_whitelist": "none",  # No file can make FFmpeg open a path or a URL.
    "codec_whitelist": ",".join(_CODECS),  # Opening a video would otherwise decode some of its pictures.
}


def decode(body: bytes, rate: int) -> Iterator[np.ndarray]:
    """All of a recording, as blocks of float32 in one channel at `rate`. Raises BadRecording."""
    frames = itertools.chain.from_iterable(itertools.starmap(_frames, files_in(body)))
    runs = itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name))
    try:
        for count, ((own_rate, _, _), run) in enumerate(runs):
            if not MIN_RATE <= own_rate <= MAX_RATE:
                raise BadRecording(f"The recording's rate is {own_rate} Hz, not {MIN_RATE} to {MAX_RATE} Hz")
            if count == MAX_PARTS:
                raise BadRecording(f"The recording changes its rate or channels {MAX_PARTS} times or more")
            resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK)
            for frame in run:
                frame.pts = None  # Each file has a clock of its own.
                yield from map(_mixed, resampler.resample(frame))
            yield from map(_mixed, resampler.resample(None))
    except av.FFmpegError as error:
        raise BadRecording(f"The recording is damaged or cut short: {error.strerror}") from None


def _frames(format: str, file: bytes) -> Iterator[av.AudioFrame]:
    # A WAV file's size of 0 means that it is unknown, but FFmpeg would believe that of RF64.
    options = _OPTIONS | {"ignore_length": str(int(file.startswith(b"ds64\x1c" + bytes(19), 12)))}
    # The format is named, so FFmpeg never guesses that the bytes are a playlist.
    with av.open(io.BytesIO(file), "r", format, options, metadata_errors="replace") as container:
        decoder = _decoder(container)
        # An empty packet would end the decoding.
        packets = (each for each in container.demux(audio=0) if each.size)
        if (first := next(packets, None)) is None:
            raise BadRecording("The recording has a sound track, but nothing in it can be read")
        for packet, following in itertools.pairwise(itertools.chain([first], packets, [None])):
            assert packet is not None
            try:
                yield from _decoded(decoder, packet)
            except av.FFmpegError:
                if following is not None or format not in _STREAMS or packet.size > MAX_FRAME_BYTES:
                    raise
        yield from decoder.decode(None)


def _decoded(decoder: av.AudioCodecContext, packet: "av.Packet[av.AudioStream]") -> list[av.AudioFrame]:
    if not (decoder.name.startswith("amr") and packet.size <= _AMR_PAUSE_BYTES):
        return decoder.decode(packet)
    # A phone only marks each 20 ms of a pause, and FFmpeg cannot decode the marks.
    pause = av.AudioFrame.from_ndarray(np.zeros((1, decoder.sample_rate // 50), np.float32), "fltp", "mono")
    pause.sample_rate = decoder.sample_rate
    return [pause]


def _decoder(container: av.container.InputContainer) -> av.AudioCodecContext:
    if len(tracks := container.streams.audio) != 1:
        raise BadRecording(f"The recording has {len(tracks)} sound tracks, and must have one")
    decoder = tracks[0].codec_context
    if (name := decoder.name if decoder else "unknown") not in _CODECS:
        raise BadRecording(f"The recording's codec is not supported: {name}")
    if decoder.channels > MAX_CHANNELS:
        raise BadRecording(f"The recording has {decoder.channels} channels, and the most is {MAX_CHANNELS}")
    decoder.options = {"err_detect": "crccheck+explode", "max_samples": str(_MAX_FRAME_SAMPLES)}
    if container.format.name == "caf":  # FFmpeg would trim padding from ALAC's last packet, which has none.
        decoder.options["flags2"] = "skip_manual"
    return decoder


def _mixed(frame: av.AudioFrame) -> np.ndarray:
    channels = frame.to_ndarray().reshape(frame.samples, -1).T.copy()
    if not np.abs(channels).max() < 1e6:
        raise BadRecording("The recording has samples that are not numbers, or are far out of range")
    # A microphone that is wired the wrong way round gives two channels that cancel each other.
    loudest, total = channels[channels.var(axis=1).argmax()], channels.sum(axis=0)
    mixed: np.ndarray = loudest if total.var() < loudest.var() / 10 else total / len(channels)
    return mixed
