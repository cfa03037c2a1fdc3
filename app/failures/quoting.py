"""Takes out of a failure's text what it quotes of its requests, since those are not to reach the disk."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from app.config.files import read_bytes
from workers.failures import Failure
from workers.messages import Request

QUOTED = "[input]"
MAX_LOOKUPS = 200  # Each is a pass over the requests. Any further word is taken to be quoted.
_MAX_SOURCE_BYTES = 2**20
_SHORT = 6  # A shorter word counts only where it stands alone, and is not part of a longer one.

# Python writes bytes and controls as escapes, which begin no word.
_WORD = re.compile(r"(?P<bytes>(?:\\x[0-9a-f]{2}|\\u[0-9a-f]{4})+)|\\[nrt]|(?P<word>[^\W_]+(?:\.\d+)?)")
_FRAME = re.compile(
    r'(^[ |]*File ".*", line \d+,? in .*\n(?:[ |]{4,}(?!File ").*\n){0,2}'
    r"|^Traceback \(most recent call last\):\n|^During handling of the above .*\n|^The above exception .*\n)",
    re.MULTILINE,
)
_COMMON = "and are but can cannot for from got has have must not only should than that the this was were with"
_RUN = re.compile(
    rf"\[input\](?:(?:[ ,.:;!?@/+=_-]|\w\w?\b|(?:{_COMMON.replace(' ', '|')})\b){{0,8}}\[input\])+"
)
# Every client sends these, and their words are in many an error.
_ORDINARY = (b"accept", b"connection", b"content-length", b"content-type", b"host", b"user-agent")


def without_input(failure: Failure, requests: Sequence[Request]) -> tuple[str, str]:
    """Its message and traceback, less each word that stands in a request and not in the code that raised."""
    # A message of several lines could pass for frames.
    around = failure.traceback.split(failure.message) if "\n" in failure.message else [failure.traceback]
    pieces = [_FRAME.split(each) for each in around]  # Every second one is a frame.
    code = [_COMMON, "body data", failure.type, *(frame for each in pieces for frame in each[1::2])]
    with contextlib.suppress(OSError, ValueError):
        source = read_bytes(Path(failure.location.rpartition(":")[0]), _MAX_SOURCE_BYTES)
        code.append(source.decode(errors="replace"))
    known = {found[0].lower() for found in _WORD.finditer(" ".join(code))}
    sent = [part.lower() for request in requests for part in _parts_of(request)]
    # The handler may have quoted what it decoded, which cannot be looked for.
    is_encoded = any(name == b"content-encoding" for each in requests for name, _ in each.headers)
    is_encoded |= any(b'"b64"' in part for part in sent)
    verdicts: dict[str, bool] = {}

    def hide(found: re.Match[str]) -> str:
        if not (word := found["word"]) or word.lower() in known or (len(word) < 3 and word.isascii()):
            return QUOTED if found["bytes"] else found[0]
        if word not in verdicts:
            verdicts[word] = is_encoded or len(verdicts) >= MAX_LOOKUPS or _stands_in(word, sent)
        return QUOTED if verdicts[word] else word

    def clean(text: str) -> str:
        return _RUN.sub(QUOTED, _WORD.sub(hide, text))

    message = clean(failure.message)
    cleaned = ("".join(p if index % 2 else clean(p) for index, p in enumerate(each)) for each in pieces)
    return message, message.join(cleaned)


def _parts_of(request: Request) -> list[bytes]:
    small = [value for name, value in request.headers if not name.startswith(_ORDINARY)]
    small += [f"{each.name} {each.filename}".encode(errors="replace") for each in request.fields]
    small += [request.path.encode(errors="replace"), request.sequence.id if request.sequence else b""]
    return [b" ".join(small), *(each.data for each in request.fields)]


def _stands_in(word: str, parts: Sequence[bytes]) -> bool:
    if word.isascii() and len(word) < _SHORT:
        literal = re.escape(word.lower().encode())
        alone = re.compile(rb"%s(?<![^\\][a-z0-9]%s)(?![a-z0-9])" % (literal, literal))
        return any(alone.search(part) for part in parts)
    spellings = {word.encode(errors="replace"), json.dumps(word)[1:-1].encode()}
    if not word.isascii():  # As in a header, or a body that was read as Latin-1.
        spellings.add(word.encode("latin-1", errors="replace"))
    return any(spelling.lower() in part for spelling in spellings for part in parts)
