"""What a message holds is counted as protobuf itself would find it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.api.grpc import schema
from app.api.grpc.sizes import MAX_INTEGERS, MAX_PARTS, check_parts
from workers.errors import BadRequest

Request = schema.message_class("inference.ModelInferRequest")


def check(**fields):
    check_parts(Request(**fields).SerializeToString(), Request.DESCRIPTOR)


def test_integers_are_counted_over_the_whole_message_whatever_their_length():
    half = {"contents": {"int_contents": [300] * (MAX_INTEGERS // 2)}}
    check(inputs=[half, half])
    with pytest.raises(BadRequest, match=f"{MAX_INTEGERS} integers"):
        check(inputs=[half, half, {"shape": [1]}])


def test_elements_are_counted_at_any_depth():
    deep = {"contents": {"bytes_contents": [b""] * (MAX_PARTS - 2)}}
    check(inputs=[deep])
    with pytest.raises(BadRequest, match=f"{MAX_PARTS} fields"):
        check(inputs=[deep], id="7")


def test_raw_tensors_and_floats_are_not_counted():
    check(
        raw_input_contents=[bytes(MAX_INTEGERS + 1)],
        inputs=[{"contents": {"fp64_contents": [0] * MAX_PARTS * 5}}],
    )


@given(st.binary())
def test_damage_is_left_for_the_parser_to_name(data):
    assert check_parts(data, Request.DESCRIPTOR) is None
