"""Where each file in a recording begins and ends.

FFmpeg reads one file, stops where that seems to end, and steps over damage without a word. So each byte is
accounted for here first: it belongs to a file, a tag or padding, or else the recording is refused.
"""

import functools
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from workers.formats.audio import MAX_FRAME_BYTES, MAX_PARTS, BadRecording

_SLACK = 64  # A writer may miscount or add this many bytes, which are too few to hold a word.
_UNKNOWN_SIZE = 2**30  # A writer to a pipe makes up a size, which is either 0 or more than this.
_STEP = 2**16  # A search holds the GIL, so it reads this much at a time.


def _pattern(source: bytes) -> re.Pattern[bytes]:
    return re.compile(source, re.DOTALL)


def _number(body: bytes, at: int, size: int, order: Literal["big", "little"] = "big") -> int:
    return int.from_bytes(body[at : at + size], order)


def files_in(body: bytes) -> Iterator[tuple[str, bytes]]:
    """FFmpeg's name for each file's format, and its bytes. Raises BadRecording."""
    at = _after_tags(body, 0)
    if not _kind_at(body, at):  # A capture of a stream may begin within a frame.
        if (first := _find_frames(body, at, at + MAX_FRAME_BYTES)) is None:
            raise BadRecording("The input is not a WAV, FLAC, MP3, AAC, M4A, MP4, Ogg or WebM recording")
        at = first
    for _ in range(MAX_PARTS):
        if not (kind := _kind_at(body, at)):
            raise _damaged(at)
        end = kind.find_end(body, at)
        if end > len(body) + _SLACK:
            raise BadRecording(f"The recording is cut short: it has {len(body)} of at least {end} bytes")
        yield kind.format, body[at:end]
        if (at := _after_tags(body, end)) >= len(body) - _SLACK:
            return
    raise BadRecording(f"The recording is joined from more than {MAX_PARTS} files")


def _damaged(at: int) -> BadRecording:
    return BadRecording(f"The recording is damaged at byte {at}, or goes on there in an unknown format")


def _kind_at(body: bytes, at: int) -> "_Kind | None":
    return next((kind for kind in _KINDS if kind.signature.match(body, at)), None)


# Tags

_ID3V2 = _pattern(rb"ID3([\x02-\x04])\0([\0\x10\x20\x40\x80\xc0])([\0-\x7f]{4})")
_ID3V2_FIELD = _pattern(rb"[A-Z][A-Z0-9]{3}(.{4})\0\0")
_APE = _pattern(rb"APETAGEX.{4}(.{4}).{16}")
_PADDING = rb"\0{1,4096}(?!\0{0,2}.ftyp)"  # An MP4 file begins with zeros of its own.
_OTHER_TAG = _pattern(_PADDING + rb"|TAG\+.{223}|TAG.{125}|LYRICSBEGIN.{0,65536}?LYRICS(?:END|200)")


def _after_tags(body: bytes, at: int) -> int:
    while True:
        if tag := _ID3V2.match(body, at):
            at = _id3v2_end(body, tag)
        elif tag := _APE.match(body, at):
            at = tag.end() + int.from_bytes(tag[1], "little")
        elif tag := _OTHER_TAG.match(body, at):
            at = tag.end()
        else:
            return at


def _id3v2_end(body: bytes, tag: re.Match[bytes]) -> int:
    at, version, has_footer = tag.end(), tag[1][0], tag[2] == b"\x10"
    if (size := _syncsafe(tag[3])) or not _ID3V2_FIELD.match(body, at):
        return at + size + 10 * has_footer
    # When FFmpeg writes a cover to a pipe, it leaves the size at 0, and may put it after the fields instead.
    while field := _ID3V2_FIELD.match(body, at):
        at = field.end() + (_syncsafe(field[1]) if version == 4 else int.from_bytes(field[1]))
    return _find_frames(body, at, at + _SLACK) or at


def _syncsafe(digits: bytes) -> int:
    """ID3 writes a size with seven bits in each byte."""
    return functools.reduce(lambda size, byte: size << 7 | byte, digits)


# Files that do not say how long they are


def _next_boundary(body: bytes, at: int, stop: int) -> int:
    """Where the next signature or tag after `at` begins, or `stop` if none does before it."""
    steps = range(at + 1, stop, _STEP)
    found = filter(None, (_BOUNDARY.search(body, step, min(step + _STEP, stop) + _SLACK) for step in steps))
    end = next((each.start() for each in found), len(body))
    if end - 128 > at and body.startswith(b"TAG", end - 128):  # This tag is too short to be known elsewhere.
        end -= 128
    return min(end, stop)


def _next_file(body: bytes, at: int) -> int:
    """Such a file lasts until the next signature or tag after `at`."""
    end = _next_boundary(body, at, len(body))
    # Bare frames have no signature, and would be heard as a burst of noise.
    if (frames := _find_frames(body, max(at, end - (_RUN + 1) * MAX_FRAME_BYTES), end)) is not None:
        raise _damaged(frames)
    return end


# WAV, AIFF and CAF

_NAME = _pattern(rb"[ -~]{4}")


@dataclass(frozen=True)
class _Chunks:
    first: int  # Where the first chunk begins.
    header: struct.Struct  # A chunk's name and size.
    sound: bytes  # The name of the chunk that holds the samples.

    def __call__(self, body: bytes, start: int) -> int:
        """The size of the whole file is not read, since writers often get it wrong."""
        at, has_sound = start + self.first, False
        while at + self.header.size <= len(body) and not _BOUNDARY.match(body, at):
            name, size = self.header.unpack_from(body, at)
            inside = at + self.header.size
            if name == self.sound and not has_sound:
                if body.startswith(b"ds64", start + 12):  # RF64 has the size in its first chunk.
                    size = _number(body, start + 28, 8, "little")
                if not 0 < size < _UNKNOWN_SIZE:
                    return _next_file(body, at)
                has_sound = True
            elif name == self.sound or not _NAME.match(name) or inside + size > len(body):
                break
            at = inside + size
            at += size % 2 and body.startswith(b"\0", at)  # Not every writer pads to an even size.
        return at


def _wave64_end(body: bytes, start: int) -> int:
    size = _number(body, start + 16, 8, "little")
    return start + size if 0 < size < _UNKNOWN_SIZE else _next_file(body, start)


# MP4

_BOX = _pattern(rb"(?!TAG|LYRICS)(.{4})([ -~]{4})")
_PATH_TO_TABLES = (b"moov", b"moof", b"trak", b"traf", b"edts", b"mdia", b"minf", b"stbl")
_COUNT_AT = {b"stsz": 16, b"stz2": 16, b"trun": 12, b"elst": 12}


def _mp4_end(body: bytes, start: int) -> int:
    end, packets, edits = start + _number(body, start, 4), 0, 0
    for name, at, stop in _boxes(body, end, len(body)):
        end = max(end, stop)
        count = _number(body, at + _COUNT_AT[name], 4) if name in _COUNT_AT else 0
        packets, edits = (packets, max(edits, count)) if name == b"elst" else (packets + count, edits)
        # FFmpeg would unpack a `cmov`, and make an entry for each packet of each edit, before any check.
        if name == b"cmov" or packets * max(edits, 1) > 2 * len(body):
            raise BadRecording("The recording's index is compressed, or lists more sound than the file holds")
    return end


def _boxes(body: bytes, at: int, end: int, depth: int = 0) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and end of each box, and of those in it."""
    while (box := _BOX.match(body, at, end)) and not _BOUNDARY.match(body, at):
        size = int.from_bytes(box[1]) or (end if depth else _next_file(body, at)) - at
        inside = at + (16 if size == 1 else 8)
        if size == 1:
            size = _number(body, at + 8, 8)
        if size < 8:
            return
        yield box[2], at, at + size
        if box[2] in _PATH_TO_TABLES and depth < len(_PATH_TO_TABLES):
            yield from _boxes(body, inside, min(at + size, end), depth + 1)
        at += size


# Matroska and WebM

_SEGMENT, _CLUSTER, _BLOCK = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa3"
_BLOCK_START = _pattern(rb"[\x81-\x9f]..[\0-\x0f\x80-\x8f]|.{0,3}\Z")  # Its track, its time and its flags.
# The IDs of the header, a segment, what a segment holds, and what a cluster holds (RFC 9559).
_ELEMENT = _pattern(
    rb"(\x1a\x45\xdf\xa3|\x18\x53\x80\x67|\x1f\x43\xb6\x75|\x11\x4d\x9b\x74|\x15\x49\xa9\x66|\x16\x54\xae\x6b"
    rb"|\x1c\x53\xbb\x6b|\x19\x41\xa4\x69|\x10\x43\xa7\x70|\x12\x54\xc3\x67|[\xa0\xa3\xa7\xab\xbf\xe7\xec])([^\0])"
)


def _matroska_end(body: bytes, start: int) -> int:
    at = last = promised = start
    while (element := _ELEMENT.match(body, at)) and (at == start or not _BOUNDARY.match(body, at)):
        last, width = at, 9 - element[2][0].bit_length()
        at, unknown = element.end(1) + width, 2 ** (7 * width) - 1
        size = _number(body, element.end(1), width) & unknown
        if element[1] == _BLOCK and not _BLOCK_START.match(body, at):
            raise _damaged(at)
        if element[1] not in (_SEGMENT, _CLUSTER):
            at += size
        elif element[1] == _SEGMENT and size != unknown:
            promised = at + size
    if promised == start and at > len(body) and body.find(_CLUSTER, last + 1) < 0:
        return len(body)  # A browser hands over a recording in slices, which end anywhere in a block.
    return promised if promised > len(body) else at


# Ogg

_PAGE = _pattern(rb"OggS\0(.).{16}(.{4})(.)")
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _ogg_end(body: bytes, start: int) -> int:
    at, has_begun = start, False
    while page := _PAGE.match(body, at):
        is_first = page[1][0] & 2  # Each of a file's streams has such a page, before all the others.
        if is_first and has_begun:
            break
        has_begun = not is_first
        sizes = body[page.end() : page.end() + page[3][0]]
        end = page.end() + page[3][0] + sum(sizes)
        # Ogg's checksum is zlib's with its bits in the other order, and neither end inverted.
        summed = (body[at : page.start(2)] + bytes(4) + body[page.end(2) : end]).translate(_MIRRORED)
        checksum = (zlib.crc32(summed, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_MIRRORED)
        if end <= len(body) and checksum != page[2]:
            raise _damaged(at)
        at = end
    return at


# FLAC


def _flac_end(body: bytes, start: int) -> int:
    at, is_last = start + 4, False
    while not is_last and at < len(body):  # These blocks hold the settings, the tags and any pictures.
        is_last = body[at] >= 0x80
        at += 4 + _number(body, at + 1, 3)
    end = _next_file(body, at)
    # Each frame's checksum makes it a multiple of x^15 + x + 1, and so is any row of whole frames.
    rest = int.from_bytes(body[at:end])
    while (degree := rest.bit_length() - 1) >= 15:
        n = 2 ** ((degree // 15).bit_length() - 1)  # For a power of two, x^15n leaves x^n + 1.
        high = rest >> 15 * n
        rest ^= high << 15 * n ^ high << n ^ high
    if rest:
        raise BadRecording("The recording is damaged or cut short: its FLAC frames fail their checksums")
    return max(at, end)


# MP3 and AAC, which are bare frames

_MPEG = _pattern(rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xef].")  # Layers II and III.
_ADTS = _pattern(rb"\xff[\xf0\xf1\xf8\xf9].{5}")
_SYNC = _pattern(rb"\xff(?=[\xe2-\xfd])")
_RUN = 8  # Frames.
_KBITS = {
    "MPEG-1 layer II": (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    "MPEG-1 layer III": (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    "MPEG-2": (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}


def _frame(body: bytes, at: int) -> tuple[int, int]:
    """A frame's size, or 0 for none, and the bits of its header that stay the same throughout a file."""
    if found := _ADTS.match(body, at):
        header = int.from_bytes(found[0])
        return header >> 13 & 0x1FFF, header >> 30
    if not (found := _MPEG.match(body, at)) or found[0][2] >> 2 & 3 == 3:
        return 0, 0
    header = int.from_bytes(found[0])
    version, is_layer_3 = header >> 19 & 3, header >> 17 & 1
    rate = (44_100, 48_000, 32_000)[header >> 10 & 3] >> (2, 0, 1, 0)[version]
    kind = "MPEG-2" if version != 3 else "MPEG-1 layer III" if is_layer_3 else "MPEG-1 layer II"
    samples = 576 if is_layer_3 and version != 3 else 1152
    kbits, padding = _KBITS[kind][(header >> 12 & 15) - 1], header >> 9 & 1
    return samples * kbits * 1000 // 8 // rate + padding, header & 0x1E0C00


def _frames_end(body: bytes, start: int) -> int:
    at, (size, first) = start, _frame(body, start)
    last, same = at, first
    while size and same == first:
        last, at = at, at + size
        size, same = _frame(body, at)
    return _next_boundary(body, last, at)  # A capture of a stream ends anywhere in its last frame.


def _find_frames(body: bytes, start: int, stop: int) -> int | None:
    """The first place in this range where a run of frames begins, which chance would not have made."""
    for sync in _SYNC.finditer(body, start, stop):
        at, first = sync.start(), _frame(body, sync.start())[1]
        for _ in range(_RUN):
            size, same = _frame(body, at)
            if not size or same != first:
                break
            at += size
        else:
            # Samples that hardly change can look like one header after another.
            if len(set(body[sync.start() : at])) > 128:
                return sync.start()
    return None


# The formats


class _Kind(NamedTuple):
    format: str
    signature: re.Pattern[bytes]
    find_end: Callable[[bytes, int], int]


_CONTAINERS = [
    _Kind("wav", _pattern(rb"(?:RIFF|RF64|BW64).{4}WAVE"), _Chunks(12, struct.Struct("<4sI"), b"data")),
    _Kind("aiff", _pattern(rb"FORM.{4}AIF[FC]"), _Chunks(12, struct.Struct(">4sI"), b"SSND")),
    _Kind("caf", _pattern(rb"caff\0\x01\0\0"), _Chunks(8, struct.Struct(">4sQ"), b"data")),
    _Kind("w64", _pattern(rb"riff\x2e\x91\xcf\x11"), _wave64_end),
    _Kind("mov", _pattern(rb"\0\0\0[\x10-\xff]ftyp"), _mp4_end),
    _Kind("matroska", _pattern(rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]"), _matroska_end),
    _Kind("ogg", _pattern(rb"OggS\0\x02"), _ogg_end),
    _Kind("flac", _pattern(rb"fLaC[\0\x80]\0\0\x22"), _flac_end),
    _Kind("au", _pattern(rb"\.snd\0\0.{6}\0\0\0"), _next_file),
    _Kind("nistsphere", _pattern(rb"NIST_1A\n"), _next_file),
    _Kind("amr", _pattern(rb"#!AMR(?:-WB)?\n"), _next_file),
]
_KINDS = [*_CONTAINERS, _Kind("mp3", _MPEG, _frames_end), _Kind("aac", _ADTS, _frames_end)]
# These are too long for samples to spell by chance. The last is the frame that LAME writes first.
_BOUNDARY = _pattern(
    b"|".join(each.pattern for each in (*(kind.signature for kind in _CONTAINERS), _ID3V2, _APE))
    + rb"|\xff[\xe2-\xfb]..\0{9,32}(?:Xing|Info)"
)
