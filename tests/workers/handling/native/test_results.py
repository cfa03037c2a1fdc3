"""What a handler returns, yields or raises becomes the reply."""

import base64
import io
import json

import httpx
import pytest
from PIL import Image

from tests.support.faulty import error_of
from tests.support.server import wait_for

JSON = "application/json"
RESULTS = """
    import datetime, numpy as np
    from starlette.responses import Response

    class Out(BaseModel):
        score: float
        more: dict = {}

    @dataclass
    class Pair:
        out: Out
        array: np.ndarray

    def predict(expression: str):
        return eval(expression)
"""


def test_each_kind_of_result_has_its_content_type_and_valid_json(typed):
    post = typed(RESULTS)
    for expression, content_type, body in [
        ("'é'", "text/plain; charset=utf-8", "é".encode()),
        ("b'\\xff'", "application/octet-stream", b"\xff"),
        ("None", JSON, b"null"),
        ("np.float32('nan')", JSON, b"null"),
        ("[2**70, float('inf')]", JSON, b"[1180591620717411303424,null]"),
        ("{np.int64(1): (datetime.date(2030, 1, 31), {2}, b'hi')}", JSON, b'{"1":["2030-01-31",[2],"aGk="]}'),
        ("Out(score='nan', more={'a': np.array([np.inf])})", JSON, b'{"score":null,"more":{"a":[null]}}'),
        ("Pair(Out(score=1), np.eye(1))", JSON, b'{"out":{"score":1.0,"more":{}},"array":[[1.0]]}'),
        ("Upload(b'a,b', 'text/csv')", "text/csv", b"a,b"),
        ("Response(b'<p>', media_type='text/html')", "text/html; charset=utf-8", b"<p>"),
    ]:
        reply = post(json=expression)
        assert (reply.headers["content-type"], reply.content) == (content_type, body), expression
    reply = post(json="Path(__file__).with_name('MAR-INF') / 'MANIFEST.json'")
    assert (reply.headers["content-type"], reply.json()["runtime"]) == (JSON, "python")
    reply = post(json="Response(status_code=201, headers={'x-n': '1'})")
    assert (reply.status_code, reply.headers["x-n"]) == (201, "1")
    assert "type object cannot be sent" in error_of(post(json="[object()]"), 503)
    assert "/secret" not in error_of(post(json="Path('/secret/absent.png')"), 503)
    assert "max_response_size" in error_of(post(json="bytes(2**28 + 1)"), 500)


@pytest.mark.parametrize(
    "function", ["def predict(n: int): return one(n)", "def predict(batch): return [*map(one, batch)]"]
)
def test_a_picture_is_a_png_alone_and_a_data_url_in_json(typed, function):
    post = typed(f"one = lambda n: [image := Image.new('CMYK', (3, 2)), {{'image': image}}][n]\n{function}")
    alone = post(json=0)
    assert (alone.headers["content-type"], Image.open(io.BytesIO(alone.content)).size) == (
        "image/png",
        (3, 2),
    )
    assert post(json=1).json() == {
        "image": f"data:image/png;base64,{base64.b64encode(alone.content).decode()}"
    }


@pytest.mark.parametrize(
    "error", ["HTTPError(429, 'Slow down', headers)", "HTTPException(429, 'Slow down', headers)"]
)
@pytest.mark.parametrize(
    "function",
    [
        "def predict(n: int): raise error",
        "async def predict(n: int): return error",
        "def predict(n: int): yield error",
        "def predict(batch): raise error",
        "def predict(batch): return [error]",
        "def handle(data, context): return data and [error]",
    ],
)
def test_an_http_error_is_an_answer_and_no_failure(server, typed, error, function):
    setup = "from starlette.exceptions import HTTPException\nheaders = {'Retry-After': '3', 'bad': 'a\\nb'}"
    post = typed(f"{setup}\nerror = {error}\n{function}")
    reply = post(json=1)
    assert (error_of(reply, 429), reply.headers["retry-after"]) == ("Slow down", "3")
    assert server.describe(post.name)["failures"] == []


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_generator_streams_text_lines_of_json_or_events(typed, prefix, isolation):
    post = typed(
        f"{prefix}def predict(*, pieces: list):\n  for each in pieces: yield each", isolation=isolation
    )
    for pieces, accept, content_type, text in [
        (["a", "b"], "*/*", "text/plain; charset=utf-8", "ab"),
        ([{"a": 1}, "b"], "*/*", "application/x-ndjson", '{"a":1}\n"b"\n'),
        (
            ["a\nb", {"c": 1}],
            "text/event-stream",
            "text/event-stream",
            'data: a\ndata: b\n\ndata: {"c":1}\n\n',
        ),
        ([], "*/*", "text/plain; charset=utf-8", ""),
    ]:
        reply = post(json=pieces, headers={"accept": accept})
        assert (reply.headers["content-type"], reply.text) == (content_type, text)


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_piece_goes_at_once_and_a_client_that_leaves_closes_the_generator(
    server, typed, prefix, isolation, gate
):
    post = typed(
        f"""
        {prefix}def predict(gate: str, request):
            try:
                while True:
                    yield "piece"
                    {"await asyncio" if prefix else "time"}.sleep(0.01)
            finally:
                Path(gate).write_text(str(request.disconnected))
        """,
        isolation=isolation,
    )
    with server.client.stream("POST", f"/predictions/{post.name}", json=str(gate)) as reply:
        assert next(reply.iter_text()).startswith("piece")
    assert wait_for(lambda: gate.exists() and gate.read_text()) == "True"


def test_an_error_after_the_first_piece_is_the_last_event(server, typed):
    post = typed("def predict(n: int):\n    yield 'one'\n    raise HTTPError(409, 'Changed')")
    lines = []
    options = {"json": 1, "headers": {"accept": "text/event-stream"}}
    with (
        pytest.raises(httpx.RemoteProtocolError),
        server.client.stream("POST", f"/predictions/{post.name}", **options) as reply,
    ):
        lines.extend(filter(None, reply.iter_lines()))
    assert lines[:2] == ["data: one", "event: error"]
    assert json.loads(lines[2].removeprefix("data: "))["error"]["message"] == "Changed"
