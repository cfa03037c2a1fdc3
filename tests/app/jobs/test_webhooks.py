"""Webhooks, to a receiver of the test's own that checks them with the standard's library."""

import base64
import queue
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from app.config.settings import Settings, SettingsError
from app.jobs.webhooks import Webhooks
from tests.support.jobs import held_at, submit, with_faulty_models
from tests.support.server import TIMEOUT_S, wait_for
from workers.errors import ServingError

SECRET = "whsec_" + base64.b64encode(b"a key that only the tests use").decode()


@pytest.fixture
def receiver():
    class Receive(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            status = server.status
            server.calls.put((self.path, Webhook(SECRET).verify(body, dict(self.headers))))
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receive) as server:
        server.calls, server.status, server.url = queue.Queue(), 200, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_webhook_is_signed_and_retried_across_a_restart_and_follows_no_redirect(receiver, gate):
    hook = {"X-Webhook-URL": f"{receiver.url}/hooks/1?token=a"}
    with with_faulty_models({"webhook_urls": [f"{receiver.url}/hooks"], "webhook_key": SECRET}) as server:
        receiver.status = 307
        job = submit(server, "once", headers=hook)
        expected = {name: value for name, value in job.ended().items() if name != "webhook"}
        assert receiver.calls.get(timeout=TIMEOUT_S) == ("/hooks/1?token=a", expected)
        wait_for(lambda: job.get()["webhook"]["error"] == "It answered 307", "the failure to be noted")
        assert job.get()["webhook"]["status"] == "pending"

        interrupted = held_at(gate, server, "once", headers=hook)
        server.stop(signal.SIGKILL)
        receiver.status = 204
        server.start()

        wait_for(lambda: {each.get()["webhook"]["status"] for each in (job, interrupted)} == {"delivered"})
        calls = {(path, each["id"], each["status"]) for path, each in receiver.calls.queue}
        assert calls == {
            ("/hooks/1?token=a", job.id, "succeeded"),
            ("/hooks/1?token=a", interrupted.id, "failed"),
        }
        assert job.get()["webhook"]["attempts"] >= 2 and "token=a" not in server.log


def webhooks(*allowed, key=SECRET):
    return Webhooks(Settings(webhook_urls=allowed, webhook_key=key), None)


@pytest.mark.parametrize("url", ["https://hooks.test/in", "HTTPS://Hooks.Test:443/in/a/b?c=/../d"])
def test_a_webhook_may_go_below_an_allowed_address(url):
    assert webhooks("https://hooks.test/in/").check(url) is None


@pytest.mark.parametrize(
    "url",
    [
        *("http://hooks.test/in", "https://hooks.test:8443/in", "https://hooks.test.other.test/in", ""),
        *(
            "https://hooks.test/inner",
            "https://hooks.test/",
            "https://hooks.test/in/../out",
            "//hooks.test/in",
        ),
        *(
            "https://hooks.test/in/%2e%2e/out",
            "https://hooks.test/in/..%2fout",
            "https://hooks.test/in/..;/out",
        ),
        *(
            "https://hooks.test@other.test/in",
            "https://me@hooks.test/in",
            "https://other.test\\@hooks.test/in",
        ),
        *("https://hooks.test/in/a b", "file:///in", "https://hooks.test/in/" + "a" * 2000, "https://[/in"),
    ],
    ids=lambda url: url[:40],
)
def test_a_webhook_goes_nowhere_else(url):
    with pytest.raises(ServingError, match="X-Webhook-URL"):
        webhooks("https://hooks.test/in").check(url)


@pytest.mark.parametrize(
    ("allowed", "key"),
    [("https://a.test", None), ("https://a.test", "short"), ("a.test", SECRET), ("https://*.a.test", SECRET)],
)
def test_webhooks_that_could_not_be_sent_or_signed_stop_the_start(allowed, key):
    with pytest.raises(SettingsError, match="webhook_urls"):
        webhooks(allowed, key=key)
