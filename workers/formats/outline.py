"""A look at JSON before it is parsed, a slice at a time. Whatever is not text raises BadRequest.

A parser keeps the GIL until it has built every value. Long strings cost it little, and many values a lot.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator

from workers.errors import BadRequest

MAX_STRUCTURE = 2**18  # Characters that are neither white space nor between quotes.

_SLICE_BYTES = 2**16
_BRACKET = re.compile(r"([][{}])")


def refuse_many_values(data: bytes, remedy: str) -> None:
    if len(data) <= MAX_STRUCTURE:
        return
    size = 0
    for parts, in_string in _cut_at_quotes(data):
        size += len(parts) - 1 + sum(map(len, "".join(parts[in_string::2]).split()))
        if size > MAX_STRUCTURE:
            raise BadRequest(
                f"The JSON has too many values: beside its texts, it may have {MAX_STRUCTURE} characters of "
                f"numbers and punctuation. {remedy}"
            )


def shallow(data: bytes, depth: int) -> bytes:
    """The same JSON, with each list and object emptied that lies within `depth` others."""
    kept, level = io.StringIO(), 0
    for parts, in_string in _cut_at_quotes(data):
        for index, part in enumerate(parts):
            if index and level <= depth:
                kept.write('"')
            is_string = (index + in_string) % 2
            for token in (part,) if is_string else _BRACKET.split(part):
                level -= not is_string and token in ("]", "}")
                if level <= depth:
                    kept.write(token)
                level += not is_string and token in ("[", "{")
    return kept.getvalue().encode()


def _cut_at_quotes(data: bytes) -> Iterator[tuple[list[str], bool]]:
    """The parts of each slice, which lie in and out of strings by turns, and whether the first is in one."""
    in_string, backslash = False, ""
    for text in _texts(data):
        # Once these two escapes are respelt, every quote opens or closes a string.
        respelt = (backslash + text).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        backslash = "\\" * respelt.endswith("\\")
        parts = respelt.removesuffix(backslash).split('"')
        yield parts, in_string
        in_string ^= len(parts) % 2 == 0


def _texts(data: bytes) -> Iterator[str]:
    slices = (data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))
    try:
        yield from codecs.iterdecode(slices, json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise BadRequest(f"The body is not valid JSON: it is not {error.encoding} text") from None
