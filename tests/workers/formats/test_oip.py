"""Generated requests against the reader of tensors: each is either understood or refused as a 400."""

import contextlib
import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from workers.errors import BadRequest
from workers.formats import oip
from workers.handling.envelopes import arrays
from workers.handling.torchserve import rows

text = st.text(st.characters(), max_size=3)  # Halves of surrogate pairs too.
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def requests(draw):
    """A request that is whole but for at most one field."""
    raw = draw(st.just(b"") | st.binary(max_size=8))
    entry = {"name": draw(text), "datatype": draw(st.sampled_from(list(oip.CODES))), "shape": [-1]}
    entry |= {"parameters": {"binary_data_size": len(raw)}} if raw else {"data": [draw(values)]}
    document = {"id": draw(text), "inputs": [entry], "parameters": {"any": draw(values)}}
    if draw(st.booleans()):
        holder = draw(st.sampled_from([document, entry]))
        holder[draw(st.sampled_from([*holder, "outputs"]))] = draw(values)
    header = json.dumps(document).encode()
    return header + raw, b"%d" % len(header)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(requests())
def test_a_request_is_read_whole_or_refused(request):
    with contextlib.suppress(BadRequest):
        message = oip.parse(*oip.split(*request), "inputs")
        for tensor in message.tensors:
            assert list(arrays.to_numpy(tensor).shape) == tensor.shape
        assert json.loads(rows.as_json(message))["inputs"][0]["shape"] == message.tensors[0].shape


@given(
    hnp.arrays(
        st.sampled_from(["?", "i1", "<u2", "<i8", "<u8", "<f2", "<f4", "<f8"]),
        hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    st.booleans(),
)
def test_any_array_is_written_and_read_back_the_same(array, raw):
    body, length = oip.encode(oip.Message([arrays.to_tensor("x", array, raw=raw)]), "inputs")
    (tensor,) = oip.parse(*oip.split(body, length and b"%d" % length), "inputs").tensors
    np.testing.assert_array_equal(arrays.to_numpy(tensor), array, strict=True)
