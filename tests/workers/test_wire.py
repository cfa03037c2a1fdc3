"""A request crosses to another process whole."""

import dataclasses
import marshal
import math

from workers import wire
from workers.messages import Field, InSequence, Request


def test_every_field_of_a_request_crosses():
    values = {
        "id": "one",
        "fields": [Field("data", b"\x00", "image/png", "cat.png"), Field("size", b"2")],
        "headers": [(b"accept", b"*/*")],
        "envelope": "kserve",
        "operation": "explain",
        "path": "v1/chat",
        "sequence": InSequence(b"talk", start=True),
        "callers": ("outer",),
        "deadline": math.inf,
        "background": True,
    }
    assert list(values) == [field.name for field in dataclasses.fields(Request)]
    sent = [Request(**values), Request("two", [])]
    full, bare = [wire.unpack_request(marshal.loads(marshal.dumps(wire.pack_request(r)))) for r in sent]
    assert [full, bare] == sent
    assert full.fields[0].filename == "cat.png" and full.sequence.start
