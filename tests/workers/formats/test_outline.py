"""Looking at JSON in slices finds what `json` finds, wherever a slice ends."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workers.errors import BadRequest
from workers.formats import outline

TEXTS = st.text('"\\[]{}, \N{FOR ALL}a')  # In UTF-16, the last but one holds a quote's byte.
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


def emptied(value, depth):
    if isinstance(value, dict):
        return {key: emptied(each, depth - 1) for key, each in value.items() if depth}
    return [emptied(each, depth - 1) for each in value if depth] if isinstance(value, list) else value


def structure(value):
    if isinstance(value, dict):
        return structure([*value, *value.values()])  # A colon counts as a comma does.
    if isinstance(value, list):
        return 2 + max(len(value) - 1, 0) + sum(map(structure, value))
    return 2 if isinstance(value, str) else len(json.dumps(value))


@given(VALUES, ENCODINGS, st.integers(1, 9), st.integers(0, 3))
def test_only_what_lies_deep_is_dropped(value, encoding, slice_bytes, depth):
    with mock.patch.object(outline, "_SLICE_BYTES", slice_bytes):
        kept = outline.shallow(json.dumps(value, ensure_ascii=False).encode(encoding), depth)
    assert json.loads(kept) == emptied(value, depth)


@given(VALUES, ENCODINGS, st.integers(1, 9))
def test_texts_and_white_space_are_not_counted(value, encoding, slice_bytes):
    data = json.dumps(value, ensure_ascii=False, indent=2).encode(encoding)
    with mock.patch.multiple(outline, _SLICE_BYTES=slice_bytes, MAX_STRUCTURE=structure(value)):
        outline.refuse_many_values(data, "Send less")
        outline.MAX_STRUCTURE -= 1
        with pytest.raises(BadRequest, match=r"too many values.*Send less"):
            outline.refuse_many_values(data, "Send less")


def test_what_is_not_text_is_refused():
    with pytest.raises(BadRequest, match="not utf-8 text"):
        outline.shallow(b'["\xff"]', 1)
