"""Generated gRPC messages, read as the server and then the worker read them."""

import contextlib

import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tritonclient.utils import np_to_triton_dtype

from app.api.grpc import schema
from app.api.grpc.errors import trailers_of
from app.api.grpc.oip import read_reply, read_request, response_fields
from workers.errors import BadRequest, ServingError
from workers.formats import oip
from workers.handling.envelopes import arrays
from workers.messages import Reply

Request = schema.message_class("inference.ModelInferRequest")
Response = schema.message_class("inference.ModelInferResponse")
FIELDS = {
    "bool": "bool_contents",
    "int8": "int_contents",
    "int32": "int_contents",
    "int64": "int64_contents",
    "uint16": "uint_contents",
    "uint64": "uint64_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
}
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
ARRAYS = st.lists(hnp.arrays(st.sampled_from(list(FIELDS)), SHAPES), min_size=1, max_size=3)


def request_of(values, raw):
    request = Request(model_name="m", id="7")
    request.parameters["sequence_id"].int64_param = 3
    for index, array in enumerate(values):
        entry = request.inputs.add(
            name=f"x{index}", datatype=np_to_triton_dtype(array.dtype), shape=array.shape
        )
        if raw:
            request.raw_input_contents.append(array.tobytes())
        else:
            getattr(entry.contents, FIELDS[array.dtype.name]).extend(array.reshape(-1).tolist())
    return request


def in_the_worker(request):
    body, length = oip.encode(read_request(request), "inputs")
    return oip.parse(*oip.split(body, b"%d" % length), "inputs").tensors


@given(ARRAYS, st.booleans())
def test_tensors_reach_the_worker_and_come_back_unchanged(values, raw):
    received = [arrays.to_numpy(tensor) for tensor in in_the_worker(request_of(values, raw))]
    outputs = [arrays.to_tensor(f"y{index}", array, raw=True) for index, array in enumerate(received)]
    body, length = oip.encode(oip.Message(outputs), "outputs")
    reply = Reply(body, headers=[(oip.HEADER_LENGTH.encode(), b"%d" % length)])
    response = Response(**response_fields(read_reply(reply), typed=not raw))
    for index, (sent, output) in enumerate(zip(values, response.outputs, strict=True)):
        if raw:
            flat = np.frombuffer(response.raw_output_contents[index], sent.dtype)
        else:
            flat = np.array(getattr(output.contents, FIELDS[sent.dtype.name]), sent.dtype)
        assert output.datatype == np_to_triton_dtype(sent.dtype)
        np.testing.assert_array_equal(flat.reshape(output.shape), sent, strict=True)


def assert_whole_or_refused(request):
    with contextlib.suppress(BadRequest):
        for tensor in in_the_worker(request):
            assert list(arrays.to_numpy(tensor).shape) == tensor.shape


@settings(max_examples=300)
@given(ARRAYS, st.booleans(), st.integers(0, 200), st.binary(max_size=2))
def test_a_damaged_message_is_read_whole_or_refused(values, raw, position, damage):
    data = bytearray(request_of(values, raw).SerializeToString())
    position %= len(data)
    data[position : position + 1] = damage
    with contextlib.suppress(DecodeError):
        assert_whole_or_refused(Request.FromString(bytes(data)))


@settings(max_examples=300)
@given(
    st.sampled_from([*oip.CODES, "", "fp32"]),
    st.lists(st.sampled_from([-(2**63), -2, -1, 0, 1, 2, 2**16, 2**63 - 1]), max_size=4),
    st.binary(max_size=8),
    st.sampled_from(["", "binary_data_size", "shared_memory_region"]),
)
def test_any_shape_with_any_bytes_is_read_whole_or_refused(datatype, shape, data, parameter):
    request = Request(inputs=[{"name": "x", "datatype": datatype, "shape": shape}], raw_input_contents=[data])
    request.inputs[0].parameters[parameter].int64_param = 4
    assert_whole_or_refused(request)


def test_a_refusals_headers_become_trailers_where_grpc_allows_them():
    unfit = [(b"grpc-status", b"0"), (b"a-bin", b"x"), (b"a", "\xe9".encode()), (b"b", b"x" * 2000)]
    error = ServingError("no", status=429, headers=[*unfit, (b"retry-after", b"7")])
    assert trailers_of(error.headers) == [("retry-after", "7")]
