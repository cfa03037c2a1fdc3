"""What a handler is given for each way of sending a request."""

import ast
import socket

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.http.forms import parse_form
from tests.support.faulty import error_of
from tests.support.server import Server
from tests.support.wire import connect, head, is_closed, read_response

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
PATH = "/predictions/show"
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA")
SHOW = """
    def show(row):
        return repr({name: bytes(v) if isinstance(v, bytearray) else v for name, v in row.items()})

    def handle(data, context):
        return data and [show(row) for row in data]

    def headers(data, context):
        if data:
            names = "X-Trace-Id", "x-trace-id", "X-TRACE-ID"
            found = [context.get_request_header(0, name) for name in names]
            return [[found, list(context.get_all_request_header(0))]]
"""


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.deploy("show", SHOW)
        yield server


def row(server, **request):
    response = server.predict("show", **request)
    assert response.status_code == 200, response.text
    return ast.literal_eval(response.text)


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        (FORM, b'{"a": "x=y&z+"}', {"body": {"a": "x=y&z+"}}),
        (FORM, b" [1, 2]\r\n", {"body": [1, 2]}),
        (FORM, b'\xef\xbb\xbf{"a": "x=y"}\r\n', {"body": {"a": "x=y"}}),
        (FORM, b"[not JSON]", {"body": b"[not JSON]"}),
        (FORM, b"one plus one = two", {"body": b"one plus one = two"}),
        (FORM, b"\x89PNG\r\n\x1a\n=&", {"body": b"\x89PNG\r\n\x1a\n=&"}),
        (FORM, b"GIF89a=\x01d\x00", {"body": b"GIF89a=\x01d\x00"}),
        (FORM, b"<svg/><a=", {"body": b"<svg/><a="}),
        (FORM, b"QUJD" * 10 + b"QQ==\n", {"body": b"QUJD" * 10 + b"QQ==\n"}),
        (FORM, b"comment=", {"comment": b""}),
        (FORM, b"text=caf\xe9 au\tlait", {"text": b"caf\xe9 au\tlait"}),
        (FORM, b"\xef\xbb\xbf a=1&b=2\r\n", {"a": b"1", "b": b"2"}),
        (FORM, "[1]\r\n".encode("utf-16"), {"body": [1]}),
        (FORM, b"a=" + b"%41b" * 10_000, {"a": b"Ab" * 10_000}),
        (
            MULTIPART,
            b" preamble\r\n--b\r\nContent-Disposition: form-data; name=a\r\n\r\n1\r\n--b--",
            {"a": b"1"},
        ),
        (FORM, b"data=a+b%26%ff&n=", {"data": b"a b&\xff", "n": b""}),
        ("application/json; charset=utf-8", b'{"a": 1}', {"body": {"a": 1}}),
        ("application/json", b'\xef\xbb\xbf{"a": 18446744073709551617}', {"body": {"a": 2**64 + 1}}),
        ("text/plain", "\ufeffcaf\xe9".encode(), {"body": "\ufeffcaf\xe9"}),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_body_is_understood_as_curl_and_editors_really_send_it(server, content_type, body, expected):
    assert row(server, content=body, headers={"content-type": content_type}) == expected


def test_an_upload_keeps_its_files_name():
    request = httpx.Request("POST", "http://test", files={"a": ("caf\xe9.png", b"1")})
    assert parse_form(request.read(), request.headers["content-type"])[0].filename == "caf\xe9.png"


def test_nan_goes_in_and_comes_out(deploy):
    model = deploy("def handle(data, context): return data and [data[0]['body']]")
    response = model.server.predict(
        model.name, content=b"[NaN]", headers={"content-type": "application/json"}
    )
    assert (response.text, response.headers.get("content-type")) == ("[\n  NaN\n]", None)


def test_a_part_without_a_filename_keeps_its_bytes_at_any_size(server):
    data = bytes(range(256)) * 4200  # Over the 1 MiB at which Starlette's forms stop.
    files = {"data": (None, data), "options": ("o.json", b"[1]", "application/json")}
    assert row(server, files=files) == {"data": data, "options": [1]}


@given(
    st.dictionaries(
        st.text(st.characters(categories=["L", "N", "Zs"], include_characters=";='"), min_size=1),
        st.binary() | st.lists(st.sampled_from([b"\r\n", b"--", b"\r\n--boun", b"x"])).map(b"".join),
        min_size=1,
    ),
    st.booleans(),
)
def test_any_form_that_a_client_encodes_reads_back_the_same(parts, multipart):
    if multipart:
        headers = {"content-type": "multipart/form-data; boundary=boundary"}
        request = httpx.Request("POST", "http://test", files=parts, headers=headers)
    else:
        parts = {name: data.decode("latin-1").encode() for name, data in parts.items()}
        request = httpx.Request("POST", "http://test", data={k: v.decode() for k, v in parts.items()})
    fields = parse_form(request.read(), request.headers["content-type"])
    assert {field.name: field.data for field in fields} == parts


@pytest.mark.parametrize(
    ("parameters", "body", "told"),
    [
        ("", b"--b--", "names no boundary"),
        ("; boundary=b", b"--other\r\n", "malformed"),
        ("; boundary=b", b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\ncut sh", "closing boundary"),
        ("; boundary=b", b"--b\r\nContent-Type: text/plain\r\n\r\nx\r\n--b--", "has no name"),
    ],
)
def test_a_broken_multipart_body_is_refused_with_its_fault(server, parameters, body, told):
    headers = {"content-type": f"multipart/form-data{parameters}"}
    assert told in error_of(server.predict("show", content=body, headers=headers), 400)
    assert "WARNING" not in server.log


def test_headers_are_listed_as_usually_spelt_and_found_in_any_case(server, isolation):
    server.deploy(isolation, SHOW, handler="handler.py:headers", config={"isolation": isolation})
    found, names = server.predict(isolation, headers={"x-TRACE-id": "7"}).json()
    assert found == ["7"] * 3 and {"X-Trace-Id", "User-Agent"} <= set(names)


@pytest.mark.parametrize(
    ("framing", "body"),
    [("Content-Length: 2", b"hi"), ("Transfer-Encoding: chunked", b"2\r\nhi\r\n0\r\n\r\n")],
)
@pytest.mark.parametrize("piece_size", [1000, 7])
def test_an_offer_to_upgrade_to_h2c_does_not_lose_the_body(server, framing, body, piece_size):
    request = head(PATH, *H2C, framing) + body
    with connect(server) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            for start in range(0, len(request), piece_size):
                sock.sendall(request[start : start + piece_size])
            assert read_response(sock).body == "{'body': b'hi'}"


@pytest.mark.parametrize("extra", [(), H2C], ids=["plain", "h2c"])
def test_a_client_that_expects_100_continue_gets_it_once(server, extra):
    with connect(server) as sock:
        sock.sendall(head(PATH, "Expect: 100-continue", "Content-Length: 2", *extra))
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"hi")
        assert read_response(sock).body == "{'body': b'hi'}"


@pytest.mark.parametrize(("path", "length", "status"), [(PATH, 10**9, 413), ("/nowhere", 2, 404)])
def test_a_refusal_closes_the_connection_of_a_client_that_withheld_its_body(server, path, length, status):
    with connect(server) as sock:
        sock.sendall(head(path, "Expect: 100-continue", f"Content-Length: {length}"))
        assert read_response(sock).status == status and is_closed(sock)


def test_a_client_that_leaves_in_mid_upload_is_no_error(server):
    with connect(server) as sock:
        sock.sendall(head(PATH, "Expect: 100-continue", "Content-Length: 100"))
        sock.recv(100)
    assert row(server, content=b"next") == {"body": b"next"}
    assert "Traceback" not in server.log


def test_a_trailing_slash_is_served_and_not_redirected(server):
    assert server.client.post(PATH + "/", content=b"hi").text == "{'body': b'hi'}"


def test_a_header_that_http_forbids_fails_its_request_and_is_not_sent(deploy):
    source = "def handle(d, c): return d and [c.set_response_header(0, 'x', 'a\\r\\nSet-Cookie: b') or 1]"
    response = deploy(source).ask()
    assert "response header 'x'" in error_of(response, 503) and "set-cookie" not in response.headers
