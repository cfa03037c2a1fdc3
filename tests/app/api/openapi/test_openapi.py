import re

import httpx
import jsonschema
import pytest
from starlette.routing import Match
from starlette.testclient import TestClient

from app.api import openapi
from app.api.table import ROUTES
from app.config.listen import Surface
from app.config.settings import Settings
from app.http.responses import json_response
from app.http.routing import Endpoint
from app.main import create_app
from app.service.access import Access
from app.service.management import Inquiry, Page, Registration, Scaling
from tests.support.server import ECHO, Server, free_port


@pytest.fixture(scope="module")
def document(server):
    server.deploy("echo", ECHO)
    return server.client.get("/openapi.json").json()


def operations(document):
    return {(m.upper(), path): each for path, item in document["paths"].items() for m, each in item.items()}


def test_every_route_that_can_be_reached_is_described_and_nothing_else(document):
    def answering(method, path):
        path = re.sub(r"\{\w+\}", "x", path)
        scope = {"type": "http", "method": method, "path": path, "relight.surfaces": ~Surface(0)}
        return next(route for route in ROUTES if route.matches(scope)[0] is Match.FULL)

    assert operations(document).keys() == {
        (method, route.path_format)
        for route in ROUTES
        for method in route.methods - {"HEAD"}
        if answering(method, route.path_format) is route
    }


def test_the_table_of_details_names_only_real_routes(document):
    described = {(method.lower(), openapi.shape_of(path)) for method, path in operations(document)}
    described |= {("any", shape) for _, shape in described}
    listed = {(method, shape) for shape, item in openapi.load_details()["paths"].items() for method in item}
    assert listed - described <= {("options", "/models/{}/{}")}  # It shares its entry with /models/{}.


def test_no_route_of_ours_is_left_with_the_generic_description(document):
    details = openapi.load_details()["paths"]
    undescribed = {
        path
        for method, path in operations(document)
        if not details.get(openapi.shape_of(path), {}).keys() & {method.lower(), "any"}
    }
    assert not undescribed


def test_operations_have_unique_ids_summaries_and_their_path_parameters(document):
    found = operations(document)
    assert len({each["operationId"] for each in found.values()}) == len(found)
    for (_, path), each in found.items():
        assert " " in each["summary"], f"the handler of {path} needs a docstring"
        in_path = [parameter["name"] for parameter in each.get("parameters", []) if parameter["in"] == "path"]
        assert in_path == re.findall(r"\{(\w+)\}", path)


@pytest.mark.parametrize(
    ("method", "path", "arguments"),
    [
        ("GET", "/models", Page),
        ("POST", "/models", Registration),
        ("GET", "/models/{model_name}", Inquiry),
        ("PUT", "/models/{model_name}", Scaling),
    ],
)
def test_query_parameters_are_those_that_the_route_reads(document, method, path, arguments):
    listed = {
        each["name"] for each in operations(document)[method, path]["parameters"] if each["in"] == "query"
    }
    assert listed == arguments.model_fields.keys() - {"s3_sse_kms"}  # Read only to be refused.


def test_a_models_description_has_only_documented_fields(server, document):
    server.deploy("fails", "def handle(data, context):\n    return data and 1 / 0")
    server.predict("fails")
    found, schemas = server.describe("fails"), document["components"]["schemas"]
    jsonschema.validate(found, {**schemas["Model"], "components": document["components"]})
    for name, value in ("Model", found), ("Worker", found["workers"][0]), ("Failure", found["failures"][0]):
        assert value.keys() <= schemas[name]["properties"].keys()


def test_security_is_shown_just_where_a_key_is_needed(server, document):
    for (method, path), operation in operations(document).items():
        response = server.client.request(method, re.sub(r"\{\w+\}", "absent", path))
        assert (response.status_code == 401) == ("security" in operation), (method, path)


def test_torchserves_addresses_give_the_same_document(server, document):
    assert server.client.options("/").json() == server.client.get("/api-description").json() == document


@pytest.mark.parametrize("prefix", ["/predictions", "/models"])
def test_options_on_a_model_describes_that_model(server, document, prefix):
    paths = server.client.options(f"{prefix}/echo").json()["paths"]
    assert f"{prefix}/echo" in paths
    assert all(path.startswith(f"{prefix}/echo") for path in paths)
    assert server.client.options(f"{prefix}/absent").json()["type"] == "ModelNotFoundException"


def test_each_listener_describes_only_its_own_routes():
    management, metrics = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    with Server({"management_address": management, "metrics_address": metrics}) as server:
        shown = [
            httpx.get(f"{url}/openapi.json", trust_env=False, timeout=60).json()["paths"].keys()
            & {"/ping", "/models", "/console", "/metrics"}
            for url in (server.url, management, metrics)
        ]
    assert shown == [{"/ping"}, {"/models", "/console"}, {"/metrics"}]


def test_a_route_with_no_details_still_gets_a_description(tmp_path, monkeypatch):
    async def greet(request):
        """Greet
        somebody.

        Politely."""
        return json_response("hello")

    monkeypatch.setattr("app.main.configure_logging", lambda settings: None)
    app = create_app(Settings(state_dir=tmp_path, serve_example=False))
    app.routes.append(
        Endpoint("/x/{who}:hi", greet, methods=["POST"], surface=Surface.INFERENCE, access=Access.CHANGE)
    )
    with TestClient(app, root_path="/behind") as client:
        document = client.get("/behind/openapi.json").json()
    operation = document["paths"]["/x/{who}:hi"]["post"]
    assert (operation["summary"], operation["description"]) == ("Greet somebody.", "Politely.")
    assert {"requestBody", "responses", "parameters", "security"} <= operation.keys()
    assert document["servers"] == [{"url": "/behind"}]
