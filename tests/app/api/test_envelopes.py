import base64

import pytest

from tests.app.api.support import batches_of, post, tensor, together
from tests.support.faulty import error_of
from tests.support.server import Server

# Tells each row what it was, how many rows there were, and what its request's context holds.
MIRROR = """
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data is None:
            return None
        if context.get_request_header(0, "describe") == "True":
            return [{"about": "mirrors"}]
        if "refuse" in data:
            raise PredictionException("not that one", 422)
        for index in range(len(data)):
            context.set_response_header(index, "x-seen-as", context.get_request_id(index))
        return [
            row if isinstance(row, bytes) else [row, len(data), context.get_request_header(i, "parameters")]
            for i, row in enumerate(data)
        ]
"""
FIRST_ROW_ONLY = "def handle(data, context):\n    return data and [data[0] * 2]"
BY_POSITION = "def handle(data, context):\n    return data and [row['data'] for row in data]"
BY_NAME = """
    def handle(data, context):
        values = {row["name"]: row["data"] for row in data or ()}
        return [values[row["name"]] for row in data or ()]
"""


@pytest.mark.parametrize("envelope", ["json", "kserve"])
def test_batched_requests_each_get_their_own_results_headers_and_parameters(server, serve, envelope):
    model = serve(f"{envelope}_pair", MIRROR, {"envelope": envelope, **batches_of(2)})
    bodies = [{"instances": [1, 2], "parameters": {"k": 1}}, {"instances": [3]}]
    first, second = together(lambda body: server.predict(model, json=body), bodies)
    assert first.json() == {"predictions": [[1, 3, {"k": 1}], [2, 3, {"k": 1}]]}
    assert second.json() == {"predictions": [[3, 3, {}]]}
    for response in first, second:
        assert response.headers["x-seen-as"] == response.headers["x-request-id"]
        assert response.headers["content-type"] == "application/json"


@pytest.mark.parametrize(("body", "status"), [({"instances": 5}, 400), ({"instances": [1, "refuse"]}, 422)])
def test_a_bad_request_does_not_fail_its_neighbour(server, serve, body, status):
    model = serve("json_split", MIRROR, {"envelope": "json", "splitFailedBatches": True, **batches_of(2)})
    bad, good = together(lambda body: server.predict(model, json=body), [body, {"instances": [7]}])
    assert (bad.status_code, good.json()) == (status, {"predictions": [[7, 1, {}]]})


def test_results_that_cannot_be_told_apart_are_never_guessed_at(server, serve):
    model = serve(
        "first_only", FIRST_ROW_ONLY, {"envelope": "kserve", "splitFailedBatches": True, **batches_of(2)}
    )
    answers = together(lambda n: server.predict(model, json={"instances": [n]}).json(), [1, 2])
    assert answers == [{"predictions": [2]}, {"predictions": [4]}]


@pytest.mark.parametrize(("names", "source"), [("a", BY_POSITION), ("ab", BY_NAME)], ids=["one", "two"])
def test_kservev2_keeps_batched_requests_apart(server, serve, names, source):
    model = serve(f"inputs_{names}", source, {"envelope": "kservev2", **batches_of(2)})

    def inputs(n):
        return [tensor([[n], [n + 0.5]], name=name) for name in names]

    responses = together(lambda n: post(server, model, *inputs(n), id=str(n)), [1, 2])
    for n, response in enumerate(responses, 1):
        assert response.json()["id"] == str(n)
        assert response.json()["outputs"] == [each | {"data": [n, n + 0.5]} for each in inputs(n)]


def test_kservev2_keeps_every_element_of_a_bytes_tensor_and_allows_more_outputs(server, serve):
    source = "def handle(data, context):\n    return data and [data[0]['data'], len(data[0]['data'])]"
    response = post(server, serve("more", source, {"envelope": "kservev2"}), tensor(["a", "é"], "BYTES"))
    assert response.json()["outputs"] == [tensor(["a", "é"], "BYTES"), tensor([2], "INT64", "output_1")]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"{oops", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", "must be a JSON object"),
        (b"{}", '"instances"'),
        (b'{"instances": []}', '"instances"'),
        (b'{"instances": [{"b64": "a*b"}]}', "not base64"),
        (b'{"instances": [{"image": {"b64": 5}}]}', "must be a string"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_clients_mistake_is_a_400_that_names_it(server, serve, body, cause):
    model = serve("json", MIRROR, {"envelope": "json"})
    response = server.predict(model, content=body, headers={"content-type": "application/json"})
    assert cause in error_of(response, 400)
    assert server.describe(model)["failures"] == []


@pytest.mark.parametrize(
    "content_type", ["application/json", "application/x-www-form-urlencoded", "text/plain"]
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(server, serve, content_type):
    body = b'\xef\xbb\xbf{"instances":\r\n ["a=b"]}\r\n'
    model = serve("json", MIRROR, {"envelope": "json"})
    response = server.predict(model, content=body, headers={"content-type": content_type})
    assert response.json() == {"predictions": [["a=b", 1, {}]]}


def test_bytes_go_both_ways_as_base64(server, serve):
    data = bytes(range(256))
    spellings = [base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")]
    body = {"instances": [{"b64": text.decode()} for text in spellings]}
    response = server.predict(serve("json", MIRROR, {"envelope": "json"}), json=body)
    assert response.json() == {"predictions": [{"b64": base64.b64encode(data).decode()}] * 2}


def test_a_handler_can_describe_itself_under_an_envelope(server, serve):
    model = serve("json", MIRROR, {"envelope": "json"})
    described = server.client.get(f"/models/{model}?customized=true").json()
    assert described[0]["customizedMetadata"] == {"about": "mirrors"}


def test_a_models_own_envelope_beats_the_servers():
    with Server({"service_envelope": "json"}) as server:
        server.deploy("usual", MIRROR)
        server.deploy("own", MIRROR, config={"envelope": "body"})
        body = {"instances": [0]}
        assert server.predict("usual", json=body).json() == {"predictions": [[0, 1, {}]]}
        assert server.predict("own", json=body).json() == [body, 1, None]
        assert server.predict("own", json=0).json() == [0, 1, None]
