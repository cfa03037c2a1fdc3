"""Whatever a parser is given, it reads it or refuses it with its own error."""

import re
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS

_TOKEN = re.compile(rb'"[^"\n]*"|[\w.-]+|.', re.DOTALL)
# Put in place of a token, these get past the syntax and reach the code behind it.
AWKWARD = [
    *b'null true [] {} [[]] [{}] {"a":1} "" -1 0 1.5 1e999 NaN .inf'.split(),
    *b"~ ~nobody .. / \\ % = : [ * & ! $$".split(),
    *(b'"\\u0000"', b'"\\ud800"', b'"~nobody"', b"\\u0000", b"\\ud800", b"", b" ", b"\n", b"\0", b"\xff"),
    *("\N{SUPERSCRIPT TWO}".encode(), b"9" * 30, b"9" * 400, b"9" * 5000, b'"' + b"a" * 5000 + b'"'),
]


def tar_header(kind):
    header = tarfile.TarInfo("a")
    header.type = kind
    return header.tobuf(tarfile.USTAR_FORMAT)


# Inputs that once broke a parser.
FOUND = [
    ("archive", tar_header(tarfile.XHDTYPE) * 2000),
    ("archive", tar_header(tarfile.GNUTYPE_LONGNAME) * 2000),
    ("metrics_config", b"a: !!bool x"),
    ("metrics_config", b"a: !!timestamp x"),
    ("stack_dump", b'Current thread\n  File "\0", line 3 in f'),
    ("stack_dump", b'Current thread\n  File "a", line ' + b"9" * 5000 + b" in f"),
    ("config_toml", b'model_store = "' + b"a" * 5000 + b'"'),
    ("handler_source", b"import sys\nsys.path.append(" + b"1+" * 900 + b"1)"),
    ("child_output", b"\x1e" + b"9" * 5000 + b" \x1f"),
    ("handler_source", b"import os\nos" + b".a" * 1500),
    ("handler_source", b"-" * 100_000 + b"1"),
]


@st.composite
def mutations(draw, seeds):
    tokens = _TOKEN.findall(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(1, 3))):
        replacement = st.sampled_from(AWKWARD) | st.sampled_from(tokens) | st.binary(max_size=4)
        tokens[draw(st.integers(0, len(tokens) - 1))] = draw(replacement)
    return b"".join(tokens)


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_input_is_read_or_refused(name, data):
    TARGETS[name].check(data.draw(mutations(TARGETS[name].seeds)))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_any_one_token_can_be_replaced_by_any_awkward_value(name):
    for tokens in map(_TOKEN.findall, TARGETS[name].seeds):
        for index in range(min(len(tokens), 200)):
            for value in AWKWARD:
                TARGETS[name].check(b"".join([*tokens[:index], value, *tokens[index + 1 :]]))


@pytest.mark.parametrize(("name", "data"), FOUND, ids=lambda value: value if isinstance(value, str) else "")
def test_what_once_broke_a_parser_no_longer_does(name, data):
    TARGETS[name].check(data)
