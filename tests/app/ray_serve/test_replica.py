"""The deployment class by itself. Nothing here starts a cluster."""

import pytest

from app.api.table import ROUTES
from app.config.settings import SettingsError
from app.service.access import Access
from tests.support.server import Server, free_port, write_mar

pytestmark = pytest.mark.slow

# What Ray does with the class, with uvicorn for its proxy.
HOST = """
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from app.config.load import load_settings
from app.ray_serve import Replica

async def check_health(request):
    try:
        await replica.check_health()
    except RuntimeError as error:
        return PlainTextResponse(str(error), 500)
    return PlainTextResponse("healthy")

replica = Replica(load_settings())
app = replica.__serve_build_asgi_app__()
app.router.routes.append(Route("/check_health", check_health))
"""
SLOW_TO_LOAD = "import time\ntime.sleep(1)\ndef handle(data, context):\n    return ['hello']"


def replica_of(handler, **settings):
    server = Server(settings, app="host:app")
    (server.home / "host.py").write_text(HOST)
    write_mar(server.store / "m.mar", handler)
    return server


def test_a_replica_starts_loaded_and_refuses_every_change():
    with replica_of(SLOW_TO_LOAD) as server:
        assert server.client.get("/check_health").text == "healthy"
        changes = [route for route in ROUTES if route.access is Access.CHANGE]
        assert changes
        for route in changes:
            path = route.path_format.format_map(dict.fromkeys(route.param_convertors, "m"))
            response = server.admin.request(min(route.methods), path)
            assert response.status_code == 403, path
            assert "only one replica" in response.json()["message"]
        assert server.predict("m").text == "hello"
        assert "set job_database" in server.predict("m", headers={"Prefer": "respond-async"}).text
        assert server.client.get("/openapi.json").status_code == 200


def test_the_health_check_says_why_a_model_did_not_load():
    with replica_of("raise OSError('the weights are not mounted')") as server:
        response = server.client.get("/check_health")
        assert response.status_code == 500
        assert "the weights are not mounted" in response.text


def test_routes_that_had_a_private_port_stay_off_the_public_one():
    address = f"http://127.0.0.1:{free_port()}"
    with replica_of(SLOW_TO_LOAD, management_address=address) as server:
        assert server.admin.get("/models").status_code == 404
        assert server.client.get("/metrics").status_code == 200
        assert address not in server.log


def test_tokens_are_refused_since_each_replica_would_have_its_own(tmp_path):
    from app.ray_serve import Arguments, build

    (tmp_path / "config.toml").write_text('authorization = "tokens"')
    with pytest.raises(SettingsError, match="tokens of its own"):
        build(Arguments(config=tmp_path / "config.toml"))
