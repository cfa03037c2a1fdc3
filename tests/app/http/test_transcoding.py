"""Compressed bodies and charsets are undone for relight's own readers, and for no one else."""

import gzip
import json
import zlib

import pytest

from tests.support.faulty import error_of
from tests.support.server import ECHO, Server, write_mar

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
PLAIN = "def predict(batch): return [repr(item) for item in batch]"
OWN = """
    def handle(data, context):
        return data and [[repr(data[0]), context.get_request_header(0, "Content-Encoding")]]
"""
TENSOR = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "data": ["hi"]}]}


@pytest.fixture(scope="module")
def server():
    with Server({"max_request_size": 10_000}) as server:
        server.deploy("plain", PLAIN)
        server.deploy("own", OWN)
        server.deploy("enveloped", ECHO.replace('row["body"]', "row"), config={"envelope": "json"})
        yield server


def post(server, path, body, content_type=JSON, coding="gzip", client="client"):
    headers = {"content-type": content_type} | ({"content-encoding": coding} if coding else {})
    return getattr(server, client).post(path, content=body, headers=headers)


@pytest.mark.parametrize(
    ("path", "body", "content_type"),
    [
        ("/predictions/plain", b"[1, 2]", JSON),
        ("/predictions/plain", b"some words", "text/plain"),
        ("/models/plain/invoke", b"[1, 2]", JSON),
        ("/invocations?model_name=plain", b"[1, 2]", JSON),
        ("/v1/models/plain:predict", b'{"instances": [1]}', "application/octet-stream"),
        ("/v2/models/plain/infer", json.dumps({"id": "1", **TENSOR}).encode(), JSON),
        ("/predictions/enveloped", b'{"instances": [1]}', "application/octet-stream"),
        ("/predictions/own", b"a=1&b=2", FORM),
        (
            "/predictions/own",
            b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\n1\r\n--b--",
            "multipart/form-data; boundary=b",
        ),
    ],
)
def test_a_body_that_relight_reads_means_the_same_compressed(server, path, body, content_type):
    expected = post(server, path, body, content_type, None)
    assert expected.status_code == 200
    for coding, packed in ("gzip", gzip.compress(body)), ("Deflate", zlib.compress(body)), ("UTF-8", body):
        if coding != "UTF-8" or "own" not in path:  # That handler shows the header.
            assert post(server, path, packed, content_type, coding).text == expected.text
    assert "'br'" in error_of(post(server, path, body, content_type, "br"), 415)
    assert "not gzip" in error_of(post(server, path, body, content_type), 400)
    assert "max_request_size" in error_of(post(server, path, gzip.compress(bytes(10_001)), content_type), 413)


@pytest.mark.parametrize("path", ["/predictions/own", "/v1/models/own:predict"])
@pytest.mark.parametrize("coding", ["gzip", "br"])
def test_a_handler_that_reads_its_own_body_gets_the_bytes_and_the_header(server, path, coding):
    body = gzip.compress(b"[1]")
    assert post(server, path, body, JSON, coding).json() == [repr({"body": bytearray(body)}), coding]


def test_a_plain_function_gets_opaque_bytes_as_they_came(server):
    body = gzip.compress(b"weights")
    assert post(server, "/predictions/plain", body, "application/octet-stream").text == repr(body)


def test_a_model_that_is_still_loading_is_asked_how_it_reads(server):
    write_mar(server.store / "late.mar", "import time; time.sleep(0.5)\n" + PLAIN)
    body = gzip.compress(b'\r\n {"url": "late.mar", "initial_workers": 1, "synchronous": false}')
    assert post(server, "/models", body, FORM, client="admin").status_code == 202
    assert post(server, "/predictions/late", gzip.compress(b"[1]")).text == "[1]"


@pytest.mark.parametrize("charset", ["ISO-8859-1", "windows-1252", "utf-16le", "utf-8"])
def test_a_declared_charset_wins_unless_the_handler_decodes_for_itself(server, charset):
    body, content_type = "caf\xe9".encode(charset), f"text/plain; charset={charset}"
    assert post(server, "/predictions/plain", body, content_type, None).text == "'caf\xe9'"
    as_sent = "caf\xe9" if charset == "utf-8" else bytearray(body)
    assert post(server, "/predictions/own", body, content_type, None).json()[0] == repr({"body": as_sent})


def test_text_that_is_not_in_its_declared_charset_is_refused(server):
    response = post(server, "/predictions/plain", b"odd", "text/plain; charset=utf-16", None)
    assert "not utf-16" in error_of(response, 400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("content_type", [JSON, FORM, "text/plain", "application/octet-stream"])
def test_white_space_and_byte_order_marks_change_nothing(server, encoding, content_type):
    for path, document in [
        ("/v1/models/plain:predict", {"instances": [1]}),
        ("/predictions/enveloped", {"instances": [1]}),
        ("/v2/models/plain/infer", {"id": "1", **TENSOR}),
    ]:
        saved = f"\r\n {json.dumps(document, indent=2)}\r\n".encode(encoding)
        expected = server.client.post(path, json=document).json()
        assert post(server, path, saved, content_type, None).json() == expected


@pytest.mark.parametrize("charset", ["punycode", "idna", "unicode_escape", "base64", "unheard-of"])
def test_a_codec_that_is_no_charset_is_refused_by_name(server, charset):
    response = post(server, "/predictions/plain", b"abc-", f"text/plain; charset={charset}", None)
    assert charset in error_of(response, 415)
