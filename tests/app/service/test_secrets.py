"""What a caller without the management key can learn, and where the server's keys travel."""

import json
import sys

import pytest

from app.config.settings import Settings
from app.service.access import Keys
from app.service.documents import WITHHELD, describe_url
from app.service.hosts import Hosts
from tests.support.server import KEY, Server, free_port, write_mar
from workers.failures import hide_url_secrets

PRIVATE = "Jane Doe, account 4417"
HANDLER = """
    import os
    from ts._optimize.optimizer import Optimizer

    def handle(data, context):
        if data and context.get_request_header(0, "x-fail"):
            error = ValueError(data[0]["body"].decode())
            Optimizer.of(context).drop("a fast path", error)
            raise error
        return data and [{"headers": context.get_all_request_header(0), "variables": dict(os.environ)}]
"""
# uvicorn is told that it listens on every interface, and is given a socket on loopback.
AS_IF_EXPOSED = """
import socket, sys, uvicorn
sock = socket.create_server(("127.0.0.1", int(sys.argv[1])))
uvicorn.Server(uvicorn.Config("app.main:app", host="0.0.0.0")).run([sock])
"""


@pytest.fixture(scope="module")
def server():
    settings = {
        "management_key": None,
        "metrics_address": f"http://127.0.0.1:{free_port()}",
        "allowed_hosts": ["proxy.test"],
        "access_log": True,
    }
    server = Server(settings, env={"RELIGHT_MANAGEMENT_KEY": KEY})
    archive = write_mar(server.home / "m.mar", HANDLER)
    server.settings["models"] = [
        *({"name": name, "url": archive, "isolation": name} for name in ("thread", "process")),
        {"url": server.home / "absent.mar"},
    ]
    with server:
        server.wait_ready("thread")
        server.wait_ready("process")
        yield server


def test_only_the_management_key_reads_an_exceptions_text_or_a_path(server):
    text = f"{PRIVATE} https://me:hunter2@files.test/a?sig=hunter2"
    assert server.predict("process", content=text, headers={"x-fail": "1"}).status_code == 503
    server.predict("process").raise_for_status()
    paths = ["/models", "/models/process", "/models/process/all", "/console/state?model=process/1.0"]
    paths += ["/readyz", "/ping", "/v2/models/process", "/openapi.json", "/predictions/absent"]
    seen = "".join(server.client.get(path).text for path in paths)
    assert "ValueError" in seen and WITHHELD in seen
    assert PRIVATE not in seen and str(server.root) not in seen

    described = server.describe("process")
    assert described["failures"][-1]["message"].endswith(f"{PRIVATE} https://files.test/a")
    assert PRIVATE in described["handler"]["optimizations"]["notInUse"]["a fast path"]
    assert str(server.home) in server.admin.get("/models").json()["startupErrors"]["absent"]
    assert "hunter2" not in json.dumps(described)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pass@host:1/m.mar?sig=a#b", "https://host:1/m.mar"),
        ("https://me:p@ss@host/m.mar", "https://host/m.mar"),
        ("https://me:p/a?s#s@host/m.mar", "https://host/m.mar"),
        ("https://[::1]:1/m@2.mar", "https://[::1]:1/m@2.mar"),
        ("https://host:1/m@2.mar", "https://host:1/m@2.mar"),
    ],
)
def test_a_password_and_a_signature_are_shown_to_nobody(url, shown):
    assert describe_url(url, secrets=True) == shown
    assert hide_url_secrets(f"No such URL: {url!r}") == f"No such URL: {shown!r}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:pa'ss@host/m.mar now", "at https://host/m.mar now"),
        ("at https://me:pass'@host/m.mar", "at https://host/m.mar"),
        ("at 'https://host/m.mar?sig=a'b&key=c'.", "at 'https://host/m.mar'."),
        ("['https://a/m','https://me:pass@b/m?sig=c']", "['https://a/m','https://b/m']"),
        ("https://a/m'https://me:pass@b/m", "https://a/m'https://b/m"),
    ],
)
def test_an_apostrophe_inside_a_url_does_not_end_what_is_hidden(text, shown):
    assert hide_url_secrets(text) == shown


@pytest.mark.parametrize("model", ["thread", "process"])
def test_a_key_reaches_no_handler_and_no_log(server, model):
    holding = {"authorization": f"bearer {KEY}", "x-api-key": f"sk-{KEY}", "cookie": f"a={KEY}; b=1"}
    response = server.predict(model, headers=holding | {"x-request-id": KEY, "x-tenant": "acme"})
    assert response.json()["headers"]["X-Tenant"] == "acme" and KEY not in response.text
    server.wait_log(response.headers["x-request-id"])
    assert KEY not in server.log
    theirs = server.predict(model, headers={"authorization": "Bearer the-handlers-own"})
    assert theirs.json()["headers"]["Authorization"] == "Bearer the-handlers-own"


def test_a_key_is_found_whatever_its_characters_and_not_inside_a_word():
    keys = Keys(Settings(inference_key="k", management_key="a+b/c=="))
    headers = [(b"a", b"keep-alive"), (b"b", b"c b a"), (b"c", b"Bearer k"), (b"d", b'{"key":"a+b/c=="}')]
    assert keys.without_keys(headers) == headers[:2]


def test_a_page_under_a_foreign_name_gets_nothing_from_any_listener(server):
    metrics = f"{server.settings['metrics_address']}/metrics"
    for path in "/models", "/console", "/readyz", "/predictions/thread", "/v1/models", "/absent", metrics:
        response = server.client.get(path, headers={"host": "page.test", "authorization": "Bearer guess"})
        assert response.status_code == 403 and "allowed_hosts" in response.json()["message"]
    assert server.client.get("/models", headers={"host": "Proxy.test:443"}).status_code == 200
    assert server.admin.get("/models", headers={"host": "page.test"}).status_code == 200


def test_a_host_is_localhost_an_address_or_listed():
    hosts = Hosts(Settings(allowed_hosts=["a.test:80", "*.b.test"], cors_allowed_origin="https://c.test"))
    ours = ["localhost:1", "LOCALHOST.", "x.localhost", "10.0.0.1", "[::1]:1", "a.test", "x.b.test", "c.test"]
    others = ["a", "localhost.x.test", "127.0.0.1.x.test", "xlocalhost", "x.a.test", "xb.test"]
    assert [host for host in ours + others if host.encode() in hosts] == ours


def test_a_listener_that_the_network_can_reach_answers_a_sidecar_under_any_name():
    metrics = f"http://127.0.0.1:{free_port()}"
    server = Server({"metrics_address": metrics})
    server.command = [sys.executable, "-c", AS_IF_EXPOSED, str(server.port)]
    with server:
        headers = {"host": "models.default.svc"}
        assert server.client.get("/models", headers=headers).status_code == 200
        assert server.client.get(f"{metrics}/metrics", headers=headers).status_code == 403
