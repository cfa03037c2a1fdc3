"""Generated requests against the reader of tensors: each is either understood or refused as a 400."""

import contextlib
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.errors import BadRequest
from workers.formats import oip as tensors
from workers.handling.envelopes import arrays, v2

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
    entry = {"name": draw(text), "datatype": draw(st.sampled_from(list(tensors.CODES))), "shape": [-1]}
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
        message = tensors.parse(*tensors.split(*request), "inputs")
        for tensor in message.tensors:
            assert list(arrays.to_numpy(tensor).shape) == tensor.shape
        assert json.loads(v2.as_json(message))["inputs"][0]["shape"] == message.tensors[0].shape
