"""Bodies in and results out, byte for byte as the standard library's `json` has them."""

import collections
import enum
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from workers.errors import BadRequest
from workers.formats import codec
from workers.messages import Field

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(codec=None))
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner), max_leaves=6
)
Point = collections.namedtuple("Point", "x y")
Label = enum.IntEnum("Label", "CAT")


def reordered():
    scores = collections.OrderedDict(cat=0.25, dog=0.75)
    scores.move_to_end("cat")
    return scores


@given(VALUES | st.lists(st.floats(allow_nan=False, allow_infinity=False)))
@example([1e-5, 0.0001, 1e-7, 1e15, 1e16, 1.5e300, -0.0, 5e-324])
@example({"big": 2**64, "empty": [[], {}], "text": "\x7f\x1f\u2028\xe9"})
@example([Point(1, 2), (3,), Label.CAT, np.float64(0.1), collections.Counter("abb")])
@example([reordered()])
def test_a_result_is_written_as_json_dumps_writes_it(value):
    body, content_type = codec.encode([value], keep_nan=True)
    assert body == json.dumps([value], indent=2).encode()
    words = []
    json.loads(body, parse_constant=words.append)
    assert content_type == (codec.LOOSE_JSON if words else codec.JSON)


@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example([2**64, -(2**63) - 1, 1e308], "utf-8")
def test_a_body_is_read_as_json_loads_reads_it(value, encoding):
    data = json.dumps(value).encode(encoding)
    assert repr(codec.loads(data)) == repr(json.loads(data))


@pytest.mark.parametrize("wrap", [list, np.array, lambda values: list(np.float32(values))])
def test_nan_and_the_infinities_are_null_unless_they_are_kept(wrap):
    value = {"scores": wrap([float("nan"), float("inf"), -float("inf")]), "NaN": 2**64}
    expected = b'{"scores":[%b],"NaN":18446744073709551616}'
    for keep_nan, scores in (False, b"null,null,null"), (True, b"NaN,Infinity,-Infinity"):
        assert b"".join(codec.encode(value, keep_nan=keep_nan)[0].split()) == expected % scores
    assert codec.compact(value) == expected % b"null,null,null"


def test_compact_json_gives_a_float32_only_its_own_digits():
    rows = np.float32([[0.1, 0.2], [0.3, 0.4]])
    values = [rows.T, rows[0, 0], np.array(rows[0, 1]), "\ud800"]
    assert codec.compact(values) == rb'[[[0.1,0.3],[0.2,0.4]],0.1,0.2,"\ud800"]'


@pytest.mark.parametrize("text", ["+/8=", "-_8", "+/\r\n8=\n", "data:image/png;base64,+/8="])
def test_base64_has_one_set_of_rules(text):
    assert codec.from_base64(text) == b"\xfb\xff"
    with pytest.raises(ValueError, match=r"base64|padding"):
        codec.from_base64(text + "?")


def test_nested_parameters_move_up_unless_they_clash():
    document = {"inputs": "a", "k": 1, "parameters": {"k": 1, "n": 2, "unset": None}}
    assert codec.flatten(document, "parameters", "inputs") == {"inputs": "a", "k": 1, "n": 2}
    with pytest.raises(BadRequest, match="k: given both in parameters and beside it"):
        codec.flatten(document | {"k": 2}, "parameters")


def test_numpy_values_go_out_as_their_lists_would():
    strided = np.arange(6, dtype=np.float32).reshape(2, 3).T / 10
    assert codec.dumps([strided, np.int64(3), np.bool_(True)]) == codec.dumps([strided.tolist(), 3, True])


@pytest.mark.parametrize(
    ("data", "content_type"),
    [(b"{", "application/json"), (b"[" * 10**5, "application/json"), (b"\xff", "text/plain"), (b"1", "")],
    ids=["not JSON", "too deep", "not UTF-8", "no type"],
)
def test_what_does_not_decode_reaches_the_handler_as_its_bytes(data, content_type):
    value = codec.decode(Field("body", data, content_type))
    assert type(value) is bytearray and value == data


@given(VALUES | st.lists(st.integers(), min_size=15))
def test_writing_in_turns_gives_the_same_bytes(value):
    assert codec.compact_in_turns(value) == codec.compact(value)


def test_a_huge_reply_is_read_and_written_in_turns_without_a_change():
    rows = np.random.default_rng(0).random((200, 1000), dtype=np.float32)
    written = codec.compact_in_turns({"rows": rows, "count": 2**70}) + b" " * 2**21
    assert codec.loads_in_turns(written) == json.loads(written)
    np.testing.assert_array_equal(np.float32(json.loads(written)["rows"]), rows)
