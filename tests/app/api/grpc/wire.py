"""Protobuf's wire format by hand, for messages that its own classes would take long to build."""


def varint(number):
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])


def field(number, value):
    return varint(number << 3 | 2) + varint(len(value)) + value


def tensor(datatype, contents, model=b"same"):
    """A ModelInferRequest with one input, whose shape is [-1]."""
    entry = field(1, b"x") + field(2, datatype.encode()) + field(3, varint(2**64 - 1)) + field(5, contents)
    return field(1, model) + field(5, entry)
