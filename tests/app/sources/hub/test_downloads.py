"""A hub that misbehaves, played by a local server."""

import contextlib
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.app.cli.commands import relight, write
from tests.support.server import TIMEOUT_S, Server

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path):
    """Its `env` points the library at it. It has no models, and never answers about one named `stalls`."""
    asked, ended = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "stalls" in self.path:
                asked.set()
                ended.wait()
            with contextlib.suppress(ConnectionError):
                self.send_response(500 if "breaks" in self.path else 404)
                if "absent" in self.path:
                    self.send_header("X-Error-Code", "RepoNotFound")
                self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        server.asked = asked
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        yield server
        ended.set()
        server.shutdown()


def test_each_way_that_a_download_fails_is_named(hub, tmp_path):
    write(tmp_path, {"config.toml": "download_timeout = 10"})
    done = relight("check", "hf:org/absent", "hf:org/breaks", "hf:org/stalls", cwd=tmp_path, env=hub.env)
    assert done.returncode == 1
    assert "hf:org/absent is not on the hub; if it is private, set HF_TOKEN" in done.stdout
    assert "Cannot download hf:org/breaks" in done.stdout
    assert "hf:org/stalls took more than 10 s (download_timeout)" in done.stdout


def test_a_stalled_download_does_not_hold_up_a_shutdown(hub):
    class Starting(Server):
        def _has_started(self):
            return hub.asked.wait(TIMEOUT_S)

    with Starting({"models": [{"url": "hf:org/stalls"}]}, env=hub.env) as server:
        assert server.client.get("/livez").status_code == 200
        server.stop(signal.SIGINT)
        assert "Application shutdown complete" in server.log
        assert "Cannot serve" not in server.log
