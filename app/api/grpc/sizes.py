"""Count what a large message holds before it is parsed.

Protobuf keeps the GIL until it has built every part, and two bytes on the wire are enough to make one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from workers.errors import BadRequest

MAX_PARTS = 2**16  # Fields at any depth. Each entry of a map and each BYTES element counts.
MAX_INTEGERS = 2**21  # In packed fields. Floats are only copied, so they need no limit.

_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_NOT_LAST = bytes(range(0x80, 0x100))  # The bytes of a varint that another follows.
_REMEDY = "Send large tensors in raw_input_contents"


def check_parts(data: bytes, described: Any) -> None:
    """`described` is the message's descriptor. Raises BadRequest."""
    integers = 0
    with contextlib.suppress(IndexError):  # The message is damaged, which the parser will say.
        for parts, count in enumerate(_integers_by_field(memoryview(data), described), 1):
            if parts > MAX_PARTS:
                raise BadRequest(f"A message may have at most {MAX_PARTS} fields and elements. {_REMEDY}")
            if (integers := integers + count) > MAX_INTEGERS:
                raise BadRequest(f"A message may have at most {MAX_INTEGERS} integers. {_REMEDY}")


def _integers_by_field(data: memoryview, described: Any) -> Iterator[int]:
    """For each field at any depth, how many integers are packed in it."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        if (wire_type := tag & 7) != _LENGTH_DELIMITED:
            position = (
                _varint(data, position)[1] if wire_type == 0 else position + _FIXED_BYTES.get(wire_type, 0)
            )
            yield 0
            continue
        length, start = _varint(data, position)
        value, position = data[start : start + length], start + length
        field = described.fields_by_number.get((tag & 0xFFFFFFFF) >> 3)
        yield len(bytes(value).translate(None, _NOT_LAST)) if field and _holds_integers(field) else 0
        if field and field.message_type:
            yield from _integers_by_field(value, field.message_type)


def _holds_integers(field: Any) -> bool:
    others = field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE, field.CPPTYPE_STRING, field.CPPTYPE_MESSAGE
    return field.cpp_type not in others


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for index in range(10):
        number |= (data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            break
    return number, start + index + 1
