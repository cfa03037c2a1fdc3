import base64
import io
import json
import math
import random
import struct
import zipfile

import anyio
import numpy as np
import pytest

from app.config.split import Split
from app.service.rollouts import comparing
from app.service.rollouts.comparing import Comparisons, Recording, Verdict, by_status, compare
from app.service.rollouts.differences import Difference
from app.service.rollouts.tally import Compared, Tally
from workers.formats import codec, oip
from workers.job import Job
from workers.messages import Reply, Request

_random = random.Random(0)
VECTOR = [_random.gauss(0, 1) for _ in range(384)]
NOISY = [each + _random.gauss(0, 0.005) for each in VECTOR]
CHANCES = [_random.random() for _ in range(1000)]
NEAR_HALF = [0.5 + each / 1000 for each in VECTOR]
SOFTMAX = [0.4001, 0.3999, *[0.2 / 98] * 98]
TOKENS = list(range(50_000, 50_100))
LINES, EVENTS = "application/x-ndjson", "text/event-stream"


def pieces(content_type, *bodies):
    bodies = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in bodies]
    return [Reply(body, content_type) for body in bodies]


class Sent(list):
    """The pieces of a reply that is not one JSON document."""

    def __init__(self, content_type, *bodies):
        super().__init__(pieces(content_type, *bodies))


def lines(*documents):
    return Sent(LINES, *(json.dumps(each).encode() + b"\n" for each in documents), b"")


def npy(values, dtype="f4"):
    np.save(file := io.BytesIO(), np.array(values, dtype))
    return Sent("application/x-npy", file.getvalue())


def tensor(version, datatype, values, *, raw=True):
    data = oip.pack(datatype, values) if raw else values
    message = oip.Message(
        [oip.Tensor("y", datatype, [len(values)], data)], f"id-{version}", {}, {}, "m", version
    )
    body, length = oip.encode(message, "outputs")
    reply = Sent("application/octet-stream" if raw else codec.JSON, body)
    reply[0].headers = [(oip.HEADER_LENGTH.encode(), b"%d" % length)] if raw else []
    return reply


def embedding(model, values):
    text = base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
    return {"object": "list", "model": model, "data": [{"index": 0, "embedding": text}]}


def chat(name, *words, cut=10**6):
    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {"id": name, "object": "chat.completion.chunk", "created": len(name), "choices": [choice]}

    chunks = [chunk({"role": "assistant"}), *(chunk({"content": word}) for word in words), chunk({}, "stop")]
    body = b"".join(b"data: %b\n\n" % json.dumps(each).encode() for each in chunks) + b"data: [DONE]\n\n"
    return Sent(EVENTS, *(body[at : at + cut] for at in range(0, len(body), cut)))


def with_one(values, index, value):
    return [*values[:index], value, *values[index + 1 :]]


def verdict_on(live, shadow, **limits):
    replies = [each if isinstance(each, Sent) else pieces(codec.JSON, each) for each in (live, shadow)]
    return compare(*replies, Split(shadow="2", **limits), [("r1-shadow", "r1")])


SAME = {
    "key order and white space": (b'{"a": 1,\n "b": [2]}', b'{"b":[2],"a":1}'),
    "1 and 1.0": ([1, 0], [1.0, 0.0]),
    "rounding": ({"p": 0.3, "big": 123456.7}, {"p": 0.30001, "big": 123456.8}),
    "NaN and infinities": (b"[NaN, Infinity, 1.5]", b"[NaN,Infinity,1.5]"),
    "a tie that is broken": ({"a": 0.5, "b": 0.5}, {"a": 0.49999, "b": 0.50001}),
    "a noisy vector": (VECTOR, NOISY),
    "a huge vector": ([each * 1e300 for each in VECTOR], [each * 1e300 for each in NOISY]),
    "a vector with NaN in one place": (with_one(VECTOR, 3, math.nan), with_one(NOISY, 3, math.nan)),
    "a constant vector": ([0.25] * 32, with_one([0.25] * 32, 1, 0.250001)),
    "zero vectors": ([0.0] * 32, [-0.0] * 31 + [1e-9]),
    "the request's id": ({"id": "for r1"}, {"id": "for r1-shadow"}),
    "JSON with no type": (Sent("", b'{"a": 1, "b": 2}'), Sent("", b'{"b":2,"a":1}')),
    "npy": (npy([VECTOR, VECTOR]), npy([NOISY, VECTOR], "f8")),
    "npy and JSON": (npy([VECTOR]), [NOISY]),
    "raw tensors": (tensor("1", "FP32", VECTOR), tensor("22", "FP16", NOISY)),
    "tensors in JSON": (tensor("1", "INT64", [1], raw=False), tensor("2", "INT64", [1], raw=False)),
    "null in a tensor": (tensor("1", "FP32", [None], raw=False), tensor("2", "FP32", [None], raw=False)),
    "JSON in a tensor": (tensor("1", "BYTES", ['{"p": 0.5}']), tensor("2", "BYTES", ['{"p":0.50001}'])),
    "base64 vectors": (embedding("a", VECTOR), embedding("b", NOISY)),
    "text in other pieces": (Sent("text/plain", b"ab", b"c", b""), Sent("text/plain", b"a", b"bc")),
    "events in other pieces": (Sent(EVENTS, b"data: a\n\n", b"data:  b\n\n"), Sent(EVENTS, b"data: a b\n\n")),
    "tokens in other pieces": (
        lines({"text": "a"}, {"index": 1, "text": "x"}, {"text": "b", "finish_reason": "stop"}),
        lines({"index": 1, "text": "x"}, {"text": "ab"}, {"finish_reason": "stop", "cached_tokens": 9}),
    ),
    "an engine's chunks": (chat("a", "he", "llo"), chat("bb", "h", "el", "lo", cut=7)),
    "TorchServe's stream": (Sent(codec.LOOSE_JSON, [0.1], [0.2]), Sent(codec.LOOSE_JSON, [0.10001], [0.2])),
}

DIFFERENT = {
    "1 - p": (0.9, 0.1, "number", ()),
    "1 - p in a short list": ([0.52, 0.48], [0.48, 0.52], "top", ()),
    "1 - p in a long list": (NEAR_HALF, [1 - each for each in NEAR_HALF], "vector", None),
    "one wrong number in a long list": ([0.9, *CHANCES], [0.4, *CHANCES], "vector", (0,)),
    "a scaled vector": (VECTOR, [each * 1.02 for each in VECTOR], "vector", None),
    "a tiny vector, reversed": ([x / 1e5 for x in VECTOR], [-x / 1e5 for x in VECTOR], "vector", None),
    "a zero vector": (VECTOR, [0.0] * 384, "number", None),
    "a token id": (TOKENS, with_one(TOKENS, 7, 50_008), "integer", (7,)),
    "a token id as a float": (
        [*map(float, TOKENS)],
        with_one([*map(float, TOKENS)], 7, 50_008.0),
        "number",
        (7,),
    ),
    "a class id": ({"class": 1_000_000}, {"class": 1_000_001}, "integer", ("class",)),
    "huge integers": (2**70, 2**70 + 1, "integer", ()),
    "an integer that no float holds": (10**400, 0.5, "value", ()),
    "a gap that no float holds": (1.5e308, -1.5e308, "number", ()),
    "true and 1": ([True] * 20, [1] * 20, "value", (0,)),
    "null and 0": (None, 0, "value", ()),
    "a number and its text": (1, "1", "value", ()),
    "NaN": ([0.5], [math.nan], "value", (0,)),
    "NaN in a vector": (VECTOR, with_one(VECTOR, 3, math.nan), "value", (3,)),
    "infinities": (math.inf, -math.inf, "value", ()),
    "lengths": (VECTOR, VECTOR[:-1], "length", ()),
    "keys": ({"a": 1}, {"a": 1, "b": None}, "keys", ()),
    "the top label": ({"cat": 0.50001, "dog": 0.5}, {"cat": 0.5, "dog": 0.50001}, "top", ()),
    "the top of many classes": (SOFTMAX, [0.3999, 0.4001, *SOFTMAX[2:]], "top", ()),
    "an unlikely class": (SOFTMAX, [0.4001, 0.3979, 0.002 + 0.2 / 98, *SOFTMAX[3:]], "number", None),
    "text that looks like a number": (Sent("text/plain", b"1.10"), Sent("text/plain", b"1.1"), "value", ()),
    "bytes": (Sent("image/png", b"\x89PNG\xff"), Sent("image/png", b"\x89PNG\xfe"), "value", ()),
    "a row of an npy": (npy([VECTOR, VECTOR]), npy([VECTOR, with_one(VECTOR, 5, 9)]), "vector", (1, 5)),
    "the shape of an npy": (npy([[1, 2]]), npy([[1], [2]]), "value", ("shape",)),
    "a mask": (npy([[1, 0]], "?"), npy([[1, 1]], "?"), "value", (0, 1)),
    "an npy of booleans": (npy([1, 0], "?"), npy([1, 0], "u1"), "value", (0,)),
    "huge ids in a tensor": (
        *(tensor("1", "INT64", [2**60]), tensor("2", "INT64", [2**60 + 1])),
        *("integer", ("outputs", "y", 0)),
    ),
    "base64 vectors": (embedding("a", VECTOR), embedding("a", VECTOR[::-1]), "vector", None),
    "a handler's own id": ({"id": 1, "model": "a"}, {"id": 2, "model": "a"}, "integer", ("id",)),
    "one that only seems an engine's": (
        *({"object": "cat", "data": 0, "id": 1}, {"object": "cat", "data": 0, "id": 2}),
        *("integer", ("id",)),
    ),
    "a repeated value in a stream": (lines({"n": 1}, {"n": 1}), lines({"n": 1}), "length", ()),
    "an early score in a stream": (
        *(
            lines({"text": "a", "p": 0.1}, {"text": "b", "p": 0.5}),
            lines({"text": "a", "p": 0.9}, {"text": "b", "p": 0.5}),
        ),
        *("top", (0, "p")),
    ),
    "an engine's words": (chat("a", "yes"), chat("a", "no"), "value", (0, "choices", 0, "delta", "content")),
}


@pytest.mark.parametrize("case", SAME)
def test_what_only_looks_different_is_the_same(case):
    assert verdict_on(*SAME[case]) == Verdict("same")


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_changed_answer_is_different_and_can_be_sent_as_json(case):
    live, shadow, kind, path = DIFFERENT[case]
    result, found = verdict_on(live, shadow)
    assert (result, found.kind) == ("different", kind)
    assert path in (None, found.path)
    assert len(json.dumps(found, allow_nan=False)) < 400


def test_a_split_sets_the_limits():
    assert verdict_on(0.5, 0.54, tolerance=0.05).result == "same"
    assert verdict_on(100.5, 104.5, tolerance=0.05).result == "different"
    assert verdict_on(1e6 + 0.5, 1e6 + 0.6, tolerance=0).result == "different"
    assert verdict_on([0.51, 0.49], [0.49, 0.51], tolerance=0.05).largest.kind == "top"
    assert verdict_on(VECTOR, NOISY, min_cosine=1).largest.cosine == pytest.approx(0.99999, abs=1e-5)
    rough = [a + b / 10 for a, b in zip(VECTOR, VECTOR[1:] + VECTOR[:1], strict=True)]
    assert [verdict_on(VECTOR, rough, min_cosine=c).result for c in (0.999, 0.98)] == ["different", "same"]
    assert verdict_on([{"at": 1, "a": 2}], [{"a": 2}], ignore=["at"]).result == "same"


def test_a_long_text_is_shown_from_where_it_differs():
    found = verdict_on("a" * 50_000 + "cat" + "z" * 999, "a" * 50_000 + "dog\ud800").largest
    assert "aacatzz" in found.one and found.other.endswith("aadog\\ud800") and len(found.one) <= 100


@pytest.mark.slow
def test_a_saved_tensor_is_compared_by_its_numbers():
    import torch

    live, close, far = (
        Sent("", codec.encode(torch.tensor(each))[0]) for each in (VECTOR, NOISY, VECTOR[::-1])
    )
    assert [verdict_on(live, each).result for each in (close, far)] == ["same", "different"]


def test_a_damaged_file_is_compared_as_bytes_and_an_oversized_one_not_at_all():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"torch\nFloatStorage\n")
        archive.writestr("a/data/0", bytes(2**24))
    cut, odd = npy(VECTOR)[0].body[:-9], b'{"model_name": "m", "outputs": [{"name": "y", "datatype": []}]}'
    for body in file.getvalue(), file.getvalue()[:40], cut, odd, b"9" * 5000:
        assert verdict_on(Sent("", body), Sent("", body + b"x")).result == "different"
    for body in b"[" * 5000 + b"]" * 5000, b"[%b0]" % (b"[]," * 200_000), npy(np.zeros(2**21), "u1")[0].body:
        assert verdict_on(Sent("", body), Sent("", body + b" ")).result == "too_large"


def test_statuses_decide_before_bodies():
    pairs = [(200, 500), (504, 200), (200, 201), (400, 422), (400, 400), (500, 503), (499, 200)]
    results = [*["different"] * 4, "same", "both_failed", "client_left"]
    assert [by_status(*pair).result for pair in pairs] == results
    assert by_status(200, 200) is None


@pytest.mark.anyio
async def test_what_is_held_and_what_waits_are_bounded(monkeypatch):
    comparisons, split = Comparisons(), Split(shadow="2")

    def recorded(body):
        recording = Recording(job := Job(Request("r", []), lambda job: None), comparisons)
        job.deliver(Reply(body))
        return recording

    small, large = recorded(b"1"), bytes(4 * 10**6)
    assert await comparisons.verdict(small, recorded(large * 2), split, ()) == Verdict("too_large")
    held = [recorded(large) for _ in range(17)]
    assert [each.dropped for each in held] == [None] * 16 + ["busy"]
    for each in held:
        each.drop("skipped")
    assert comparisons.held_bytes == small.size

    async def compare_one():
        results.append((await comparisons.verdict(small, recorded(b"2"), split, ())).result)

    results = []
    monkeypatch.setattr(comparing, "MAX_WAITING", 2)
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(compare_one)
    assert results == ["busy", "different", "different"]


def test_failures_do_not_crowd_the_largest_gaps_out():
    tally = Tally(1)
    for amount in [*range(1, 30), *[None] * 30]:
        tally.add(Compared("1", "r", Verdict("different", Difference((), "number", 0, 0, amount)), None))
    assert [each.difference.amount for each in tally.largest] == [*[None] * 5, 29, 28, 27, 26, 25]
