"""All of a recording is decoded, or it is refused. FFmpeg, given one file at a time, says what is right."""

import contextlib
import functools
import io
import random
import socket
import struct
import wave
import zlib
from importlib import import_module

import av
import numpy as np
import pytest

from tests.workers.hub.sounds import KINDS, RATE, WEATHER, recording, samples_of, speech
from workers.formats.audio import MAX_PARTS, BadRecording
from workers.formats.audio.decoding import decode

NOT_FOR_PIPES = {"m4a", "alac", "aiff", "w64", "rf64"}  # FFmpeg cannot write these to one, or read them back.
FILES = [(kind, False) for kind in KINDS] + [(kind, True) for kind in KINDS if kind not in NOT_FOR_PIPES]
ID3V1 = b"TAG" + b"a walk in the park".ljust(125, b"\0")
APE = b"".join(b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, flags) for flags in (0xA0000000, 0x80000000))


def second():
    return speech()[:RATE]


@functools.cache
def file_of(kind, piped=False):
    return recording(second(), kind, piped=piped)


def id3v2(content):
    return b"ID3\3\0\0" + bytes(len(content) >> shift & 127 for shift in (21, 14, 7, 0)) + content


def heard(body):
    return np.concatenate([np.empty(0), *decode(body, RATE)])


def length_of(*files):
    """Resampling rounds each file's length."""
    return pytest.approx(sum(len(samples_of(file)) for file in files), abs=len(files))


@pytest.mark.parametrize(("kind", "piped"), FILES)
def test_each_format_is_heard_alone_twice_and_beside_another(kind, piped):
    file = file_of(kind, piped)
    np.testing.assert_allclose(heard(file), samples_of(file), atol=1e-5)
    assert RATE <= len(heard(file)) < RATE * 1.2
    files = [file, file, file_of("mp3") + ID3V1, file, file_of("m4a"), file]
    assert len(heard(b"".join(files))) == length_of(*files)


def test_chained_vorbis_and_the_sound_of_a_video_are_heard():
    vorbis, video = WEATHER.read_bytes(), recording(second(), "m4a", video=True)
    assert len(heard(vorbis + video + vorbis * 2)) == length_of(video, *[vorbis] * 3)


@pytest.mark.parametrize("kind", ["s16le", "flac", "bare mp3", "aac", "opus"])
def test_the_rate_and_the_channels_may_change_midway(kind):
    files = [recording(second(), kind, rate=8000), recording(second(), kind, rate=48_000, layout="stereo")]
    assert len(heard(b"".join(files))) == length_of(*files)


@pytest.mark.parametrize("kind", ["bare mp3", "aac", "flac", "m4a", "s16le"])
def test_tags_and_padding_are_skipped_wherever_they_stand(kind):
    file = file_of(kind)
    cover = id3v2(b"APIC" + file_of("bare mp3"))  # What a tag holds is not sound, whatever it looks like.
    body = cover + bytes(100) + file + ID3V1 + cover + file + APE + ID3V1 + file + bytes(1000)
    assert len(heard(body)) == length_of(file, file, file)


def test_an_mp3_is_heard_beyond_the_length_that_its_first_frames_suggest():
    files = [recording(second(), "bare mp3"), recording(np.tile(second(), 5), "bare mp3", layout="stereo")]
    assert len(heard(b"".join(files))) == length_of(*files)


def wav(size, after=b""):
    """A second of 16-bit samples, under a header that says how many bytes they are."""
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((1, 2, RATE, 0, "NONE", ""))
        output.writeframes((second() * 32767).astype("<i2").tobytes())
    return file.getvalue()[:40] + struct.pack("<I", size) + file.getvalue()[44:] + after


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF, 2 * RATE + 44])
def test_a_wav_whose_writer_did_not_know_its_size_is_heard_to_its_end(size):
    np.testing.assert_allclose(heard(wav(size)), second(), atol=1e-4)


def test_an_rf64_file_that_was_written_to_a_pipe_is_heard_to_its_end():
    np.testing.assert_allclose(heard(file_of("rf64", piped=True) * 2), np.tile(second(), 2), atol=1e-4)


@pytest.mark.parametrize("offset", [-1, -7, -15, -28])
def test_samples_that_look_like_the_headers_of_frames_are_samples(offset):
    for wobble in np.zeros(RATE), np.random.default_rng(0).normal(0, 0.4, RATE):
        assert len(heard(wav(0)[:44] + (offset + wobble).round().astype("<i2").tobytes())) == RATE


def test_a_chunk_after_the_samples_is_not_sound():
    assert len(heard(wav(2 * RATE, b"note" + struct.pack("<I", 501) + b"x" * 501 + b"\0") * 2)) == 2 * RATE


@pytest.mark.parametrize(
    "body",
    [
        lambda: wav(RATE),
        lambda: wav(2 * RATE, wav(2 * RATE)[36:]),
        *(
            lambda kind=kind: file_of(kind) + wav(0)[44:]
            for kind in ("flac", "mp3", "m4a", "webm", "opus", "caf")
        ),
        lambda: file_of("flac") + file_of("bare mp3"),
        lambda: wav(0) + file_of("bare mp3"),
        lambda: wav(0) + file_of("aac") * 9,
    ],
)
def test_bytes_that_may_be_sound_are_never_left_unheard(body):
    with pytest.raises(BadRecording, match="damaged"):
        heard(body())


@pytest.mark.parametrize(
    "kind", ["s16le", "rf64", "flac", "m4a", "safari", "webm", "opus", "aiff", "caf", "w64"]
)
def test_a_file_that_is_shorter_than_it_says_is_refused(kind):
    with pytest.raises(BadRecording, match="cut short"):
        heard(file_of(kind)[: len(file_of(kind)) * 4 // 5])


@pytest.mark.parametrize("kind", ["webm", "bare mp3", "s16le"])
def test_the_start_of_a_stream_is_heard_as_far_as_it_goes(kind):
    start = file_of(kind, piped=True)[: len(file_of(kind, piped=True)) * 2 // 3]
    assert RATE / 2 < len(heard(start)) == length_of(start)


@pytest.mark.parametrize("kind", ["bare mp3", "aac"])
@pytest.mark.parametrize("tag", [b"", ID3V1, APE + ID3V1], ids=["no tag", "ID3v1", "APE"])
def test_a_capture_may_end_anywhere_in_a_frame_and_be_tagged_later(kind, tag):
    with av.open(io.BytesIO(file := file_of(kind))) as container:
        start, stop = [packet.pos for packet in container.demux()][10:12]
    for end in start + 10, (start + stop) // 2, stop - 10:
        assert len(samples_of(file[:start])) <= len(heard(file[:end] + tag)) <= len(samples_of(file[:stop]))


@pytest.mark.parametrize("version", "34")
def test_a_tag_whose_size_ffmpeg_could_not_write_to_a_pipe_is_skipped(version):
    kind = "mp3", "libmp3lame", {"id3v2_version": version}
    file = recording(second(), kind, piped=True, lyrics="la " * 20_000)
    assert file[6:10] == bytes(4)
    np.testing.assert_array_equal(heard(file), heard(file_of("mp3", piped=True)))
    assert len(heard(file * 2)) == length_of(*[file_of("mp3", piped=True)] * 2)


@pytest.mark.parametrize(("header", "size", "pause"), [(b"#!AMR\n", 13, 8), (b"#!AMR-WB\n", 18, 9)])
def test_a_pause_that_a_phone_only_marked_keeps_its_length(header, size, pause):
    """By RFC 4867 a frame lasts 20 ms, and its first byte has its type: here speech, a pause or no data."""
    said, marks = (b"\4" + b"U" * (size - 1)) * 10, bytes([pause << 3 | 4]) + bytes(5) + b"\x7c" * 29
    samples = heard(header + said + marks + said + said[:8])
    assert len(samples) == RATE
    assert samples[:3200].any() and not samples[3300:12_700].any() and samples[12_800:].any()


def test_a_wideband_telephone_call_is_heard():
    file = recording(second(), ("wav", "g722", {}))
    np.testing.assert_allclose(heard(file), samples_of(file), atol=1e-3)


def test_the_byte_with_which_sox_pads_gsm_is_not_a_frame():
    def gsm(blocks):
        form = struct.pack("<I2H2I4H", 20, 0x31, 1, 8000, 1625, 65, 0, 2, 320)
        return b"RIFF\0\0\0\0WAVEfmt " + form + b"data" + struct.pack("<I", len(blocks)) + blocks

    assert len(heard(gsm(bytes(25 * 65 + 1)))) == length_of(gsm(bytes(25 * 65)))


def test_a_capture_of_an_mp3_stream_may_begin_within_a_frame():
    assert len(heard(file_of("bare mp3")[50:])) == len(samples_of(file_of("bare mp3"))) - 576


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("kind", ["flac", "mp3", "aac", "safari", "webm", "opus", "ogg flac", "mka"])
def test_damage_never_shortens_a_recording_unnoticed(kind, piped):
    file, choose, refused = file_of(kind, piped), random.Random(0), 0
    for size in (1, 30, 300) * 4:
        at = choose.randrange(len(file) // 2, len(file) * 3 // 4)
        try:
            assert len(heard(file[:at] + choose.randbytes(size) + file[at + size :])) == length_of(file)
        except BadRecording:
            refused += 1
    assert refused


@pytest.mark.slow
def test_damage_to_any_header_is_at_worst_a_refusal():
    choose = random.Random(0)
    for kind in [*KINDS] * 8:
        file = bytearray(file_of(kind))
        for _ in range(3):
            file[choose.randrange(120)] = choose.choice([0, 1, 255, choose.randrange(256)])
        with contextlib.suppress(BadRecording):
            assert np.isfinite(heard(bytes(file))).all()


def test_channels_are_averaged_unless_they_cancel():
    left = second()
    one_sided, opposed = (recording([left, right], "wav", layout="stereo") for right in (0 * left, -left))
    np.testing.assert_allclose(heard(one_sided), left / 2, atol=1e-6)
    np.testing.assert_allclose(heard(opposed), left, atol=1e-6)
    assert len(heard(recording(left, "flac", layout="7.1"))) == RATE


def with_index(name, offset, *numbers):
    """An M4A file in which some numbers of a table have been changed."""
    file = bytearray(file_of("m4a"))
    struct.pack_into(f">{len(numbers)}I", file, file.rindex(name) + offset, *numbers)
    return bytes(file)


def box(name, content):
    return struct.pack(">I", 8 + len(content)) + name + content


def compressed_index():
    packed = box(b"dcom", b"zlib") + box(b"cmvd", struct.pack(">I", 10**6) + zlib.compress(bytes(10**6)))
    return file_of("m4a")[: file_of("m4a").rindex(b"moov") - 4] + box(b"moov", box(b"cmov", packed))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: b"", "not a WAV"),
        (lambda: recording(second(), "webm", tracks=2), "2 sound tracks"),
        (lambda: recording(second(), "opus", tracks=2), "2 sound tracks"),
        (lambda: recording(second(), "m4a", tracks=0, video=True), "0 sound tracks"),
        (lambda: recording(second(), ("matroska", "wavpack", {})), "codec is not supported: wavpack"),
        (lambda: recording(second(), ("wav", "g726", {}), rate=8000), "codec is not supported: g726"),
        (lambda: recording(np.full(RATE, np.nan), "wav"), "not numbers"),
        (lambda: recording(np.full(RATE, 1e30), "wav"), "out of range"),
        (lambda: wav(0)[:22] + b"\x41" + wav(0)[23:], "has 65 channels"),
        (lambda: recording(second(), "wav", rate=100), "rate is 100 Hz"),
        (lambda: recording(second()[:40], "u8") * (MAX_PARTS + 1), "more than 1000 files"),
        (lambda: with_index(b"stsz", 8, 1, 40_000_000), "lists more sound"),
        (lambda: with_index(b"elst", 8, 100_000), "lists more sound"),
        (compressed_index, "index is compressed"),
    ],
)
def test_a_refusal_says_why(body, message):
    with pytest.raises(BadRecording, match=message):
        heard(body())


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{}'\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{}</BaseURL></MPD>',
        "{}",
    ],
)
def test_no_playlist_path_or_url_is_opened(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(file_of("mp3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in "a.mp3", tmp_path / "a.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3":
            for start in b"", id3v2(b""), b"RIFF\0\0\0\0WAVE", file_of("mp3"):
                with pytest.raises(BadRecording):
                    heard(start + playlist.format(target).encode() + b"\n" * 100)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_movie_that_refers_to_another_file_is_refused(tmp_path):
    (tmp_path / "a.m4a").write_bytes(file := file_of("m4a"))
    path = bytes(tmp_path / "a.m4a")
    # This is a Macintosh alias, whose last field is an absolute path.
    alias = bytes(4 + 130) + struct.pack(">2h16xhH", 1, 1, 2, len(path)) + path + b"\0\xff\xff\0\0"
    grown = len(reference := box(b"alis", alias)) - 12
    movie = bytearray(file.replace(box(b"url ", b"\0\0\0\1"), reference))
    for name in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        at = movie.rindex(name, 0, movie.index(b"alis")) - 4
        struct.pack_into(">I", movie, at, struct.unpack_from(">I", movie, at)[0] + grown)
    with pytest.raises(BadRecording, match="nothing in it can be read"):
        heard(bytes(movie))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "WAVEX PCM_24",
        "WAV GSM610",
        "RF64 FLOAT",
        "AIFF FLOAT",
        "CAF ALAC_16",
        "NIST ULAW",
        "MP3 MPEG_LAYER_III",
    ],
)
def test_what_libsndfile_writes_is_heard_as_it_reads_it(kind):
    soundfile, (container, codec) = import_module("soundfile"), kind.split()
    soundfile.write(file := io.BytesIO(), second(), RATE, codec, format=container)
    np.testing.assert_allclose(
        heard(file.getvalue()), soundfile.read(io.BytesIO(file.getvalue()))[0], atol=1e-3
    )
