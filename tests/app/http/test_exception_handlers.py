"""Starlette's exception handlers and HTTPException work on the app as they do on any other."""

import pytest

from tests.support.server import Server

APP = """
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route, Router

from app.main import create_app
from workers.errors import BadRequest, ServingError

ERRORS = {
    "gone": lambda: HTTPException(410, "It has gone", {"x-own": "1"}),
    "missing": lambda: HTTPException(404, "Mine"),
    "key": KeyError,
    "other": ValueError,
    "ours": lambda: BadRequest("Ours"),
    "breaks-its-handler": ZeroDivisionError,
}

async def fail(request):
    raise ERRORS[request.path_params["kind"]]()

async def mounted(scope, receive, send):
    raise ERRORS[scope["path"].rpartition("/")[2]]()

def guard(app):
    async def guarded(scope, receive, send):
        if scope.get("path", "").startswith("/guarded/"):
            await mounted(scope, receive, send)
        await app(scope, receive, send)
    return guarded

async def by_status(request, error):
    return JSONResponse(["status", error.detail], error.status_code, error.headers)

app = create_app()
app.add_route("/added/{kind}", fail)
app.mount("/mounted", mounted)
app.mount("/site", Router([Route("/", lambda request: PlainTextResponse("home"))]))
app.add_middleware(guard)
app.add_exception_handler(404, by_status)
app.add_exception_handler(405, by_status)
app.add_exception_handler(LookupError, lambda request, error: JSONResponse(["class"], 418))
app.add_exception_handler(ServingError, lambda request, error: JSONResponse([error.message], error.status))
app.add_exception_handler(Exception, lambda request, error: JSONResponse([type(error).__name__], 500))
app.add_exception_handler(ZeroDivisionError, lambda request, error: 1 / 0)
"""


@pytest.fixture(scope="module")
def server():
    server = Server(app="mine:app")
    (server.home / "mine.py").write_text(APP)
    with server:
        yield server


@pytest.mark.parametrize("place", ["added", "mounted", "guarded"])
def test_an_error_from_a_route_a_mount_or_middleware_reaches_its_handler(server, place):
    def answer(kind):
        response = server.client.get(f"/{place}/{kind}")
        assert response.headers["x-request-id"]
        return response.status_code, response.json()

    gone = server.client.get(f"/{place}/gone")
    assert (gone.status_code, gone.text, gone.headers["x-own"]) == (410, "It has gone", "1")
    assert answer("missing") == (404, ["status", "Mine"])
    assert answer("key") == (418, ["class"])
    assert answer("ours") == (400, ["Ours"])
    assert answer("other") == (500, ["ValueError"])
    server.wait_log(f"Failed to answer /{place}/other")
    assert answer("breaks-its-handler")[1]["type"] == "InternalServerException"


def test_relights_own_errors_reach_the_handler_for_their_status_or_else_their_class(server):
    assert server.predict("absent").json() == ["status", "Model not found: absent"]
    assert server.client.get("/nowhere").json()[0] == "status"
    assert server.client.delete("/ping").headers["allow"] == "GET, HEAD, POST"
    refusal = server.client.post("/v1/embeddings", json=[])
    assert (refusal.status_code, refusal.json()) == (400, ["The body must be a JSON object"])


def test_a_final_slash_is_optional_on_our_routes_and_is_kept_for_a_mount(server):
    assert server.client.get("/ping/").status_code == 200
    assert server.client.get("/site/").text == "home"
