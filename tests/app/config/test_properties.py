"""Java's properties syntax."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.config.torchserve.files import format_properties, parse_properties


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a=1\nb:2\nc 3\n  d \t = \t 4  \ne", {"a": "1", "b": "2", "c": "3", "d": "4", "e": ""}),
        ("# a=1\n  ! b=2 \\\nc=3 # kept", {"c": "3 # kept"}),
        ("a=1\na=2", {"a": "2"}),
        ("a==1\nb = : 2\nc=x=y", {"a": "=1", "b": ": 2", "c": "x=y"}),
        (r"a\ b\=c\:d=http\://x", {"a b=c:d": "http://x"}),
        (r"a=1\t2\n3\\4\q", {"a": "1\t2\n3\\4q"}),
        (r"a=caf\u00e9 \ud83d\ude00", {"a": "café \U0001f600"}),
        ("a=1,\\\n    2,\\\n  #3\nb=4", {"a": "1,2,#3", "b": "4"}),
        ("a=1\\\\\nb=2", {"a": "1\\", "b": "2"}),
        ("a=1\\\n\nb=2\\", {"a": "1", "b": "2"}),
        ("a={\\  \n}", {"a": "{}"}),
    ],
)
def test_every_form_of_the_syntax_is_read(text, expected):
    assert parse_properties(text) == expected


def test_a_windows_path_that_looks_like_an_escape_is_refused_by_line():
    with pytest.raises(ValueError, match="line 2 has a malformed"):
        parse_properties("a=1\nmodel_store=C:\\users")


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.text(min_size=1), st.text().map(str.strip), max_size=3))
def test_what_is_written_reads_back_the_same(properties):
    assert parse_properties(format_properties(properties)) == properties


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("\\u0d8=: #!\n\tab"))
def test_any_text_is_read_or_refused_with_a_value_error(text):
    with contextlib.suppress(ValueError):
        properties = parse_properties(text)
        assert all(value == value.strip() for value in properties.values())
