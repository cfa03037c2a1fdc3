"""Token authorization and the switch that allows registering and unregistering."""

import json
import stat
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.conformance.harness import Server, assert_error, wait_for, write_mar

HELLO = {"handler.py": "def handle(data, context): return data and ['hello']"}


def key_file(server):
    return json.loads((server.home / "key_file.json").read_text())


def bearer(server, kind):
    return {"Authorization": f"Bearer {key_file(server)[kind]['key']}"}


def expiry(server, kind):
    stamp = key_file(server)[kind]["expiration time"]
    assert stamp.endswith("Z")
    return datetime.fromisoformat(stamp[:19]).replace(tzinfo=UTC)


def renew(server, kind, using="API"):
    return server.management.get("/token", params={"type": kind}, headers=bearer(server, using))


def assert_refused(response):
    assert_error(response, 400, "InvalidKeyException")


@pytest.fixture(scope="class")
def server():
    server = Server(args=["--models", "m.mar"], token_auth=True, model_api=False)
    write_mar(server.store / "m.mar", HELLO)
    with server:
        wait_for(lambda: server.predict("m", headers=bearer(server, "inference")).is_success, "the model")
        yield server


class TestDefaults:
    """Neither --disable-token-auth nor --enable-model-api."""

    def test_key_file_is_private_and_holds_three_keys(self, server):
        assert stat.S_IMODE((server.home / "key_file.json").stat().st_mode) == 0o600
        assert len({key_file(server)[kind]["key"] for kind in ("inference", "management", "API")}) == 3
        for kind in "inference", "management":
            lifetime = expiry(server, kind) - datetime.now(UTC)
            assert timedelta(minutes=50) < lifetime <= timedelta(minutes=60)

    @pytest.mark.parametrize(
        ("kind", "other", "path"),
        [("inference", "management", "/predictions/m"), ("management", "inference", "/models")],
    )
    def test_each_api_takes_only_its_own_key(self, server, kind, other, path):
        client = getattr(server, kind)
        assert client.get(path, headers=bearer(server, kind)).status_code == 200
        for headers in {}, {"Authorization": "Bearer wrong"}, bearer(server, other), bearer(server, "API"):
            assert_refused(client.get(path, headers=headers))

    def test_ping_takes_the_inference_key_and_metrics_need_none(self, server):
        assert server.inference.get("/ping", headers=bearer(server, "inference")).status_code == 200
        assert server.metrics.get("/metrics").status_code == 200

    @pytest.mark.parametrize(("kind", "path"), [("inference", "/predictions/m"), ("management", "/models")])
    def test_token_replaces_one_key(self, server, kind, path):
        before, old = key_file(server), bearer(server, kind)
        assert renew(server, kind).status_code == 200
        assert [name for name, entry in key_file(server).items() if entry != before[name]] == [kind]
        client = getattr(server, kind)
        assert_refused(client.get(path, headers=old))
        assert client.get(path, headers=bearer(server, kind)).status_code == 200

    def test_token_needs_the_api_key_and_a_known_type(self, server):
        before = key_file(server)
        assert_refused(renew(server, "inference", using="management"))
        assert_error(renew(server, "everything"), 400)
        assert key_file(server) == before

    def test_models_can_be_scaled_but_not_registered_or_unregistered(self, server):
        def call(method, path):
            return server.management.request(method, path, headers=bearer(server, "management"))

        assert_error(call("POST", "/models?url=m.mar&model_name=copy"), 405, "MethodNotAllowedException")
        assert_error(call("DELETE", "/models/m"), 405, "MethodNotAllowedException")
        assert call("PUT", "/models/m?min_worker=1").status_code == 202
        assert call("PUT", "/models/m/1.0/set-default").status_code == 200


def test_keys_expire_but_the_api_key_does_not():
    with Server({"token_expiration_min": 0.05}, token_auth=True) as server:
        time.sleep(3.5)
        assert_refused(server.management.get("/models", headers=bearer(server, "management")))
        assert renew(server, "management").status_code == 200
        assert server.management.get("/models", headers=bearer(server, "management")).status_code == 200


def test_both_switches_can_be_set_in_the_config_file():
    properties = {"disable_token_authorization": True, "enable_model_api": True}
    with Server(properties, token_auth=True, model_api=False) as server:
        write_mar(server.store / "m.mar", HELLO)
        assert server.register("m.mar", initial_workers=0).status_code == 200
        assert not (server.home / "key_file.json").exists()
