import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.config.files import UNICODE, WESTERN, decode_text, write_private


def test_a_write_sweeps_what_a_killed_server_left_and_nothing_else(tmp_path):
    kept = {".relight-fresh.partial", ".users-own.partial"}
    for name in (*kept, ".relight-stale.partial"):
        (tmp_path / name).touch()
        if "fresh" not in name:
            os.utime(tmp_path / name, (0, 0))
    write_private(tmp_path / "key", "text")
    assert {file.name for file in tmp_path.iterdir()} == {*kept, "key"}


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from([*UNICODE, "utf-8-sig"]),
)
def test_unicode_is_never_taken_for_another_encoding(text, encoding):
    assert decode_text(f"a={text}".encode(encoding), UNICODE + WESTERN) == f"a={text}"


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(codec="cp1252", exclude_characters="\0\r")))
def test_windows_text_is_read_however_unlike_prose_it_is(text):
    assert decode_text(f"é={text}".encode("cp1252"), UNICODE + WESTERN) == f"é={text}"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("№ ½", "utf-8"),
        ("# coding: latin-1 é", "utf-8"),
        ("€=…", "cp1252"),
        ("é\x81", "latin-1"),
        ("", "utf-16"),
    ],
)
def test_the_first_encoding_that_fits_wins_over_one_that_looks_likelier(text, encoding):
    assert decode_text(text.encode(encoding), UNICODE + WESTERN) == text
