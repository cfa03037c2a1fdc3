"""What the API may open, and archives by URL. Every address here is a loopback server of the test's own."""

import base64
import contextlib
import http.server
import threading

import pytest

from app.config.settings import ModelSettings, Settings
from app.sources.opener import Opener
from app.sources.scratch import Scratch, SharedLocks
from app.sources.store import list_archives, sweep_copies
from app.supervision.folders import sweep
from tests.support.server import write_mar
from workers.errors import ServingError

QUERY = "X-Signature=s3cret%2Fa%2Bb%3D&expires=1+2"


class Web(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        route, _, rest = self.path.partition("?")[0].removeprefix("/ok/").partition("/")
        archive = self.server.archive
        redirects = {
            "hop": f"{self.server.url}/{rest}?{QUERY}",
            "loop": self.path,
            "local": self.server.local_uri,
        }
        self.send_response(302 if route in redirects else 403 if route == "denied" else 200)
        self.send_header("Location", redirects.get(route, ""))
        if route != "endless":
            self.send_header("Content-Length", len(archive))
        self.end_headers()
        if route == "stalls":
            self.server.finished.wait()
        with contextlib.suppress(ConnectionError):
            while route == "endless":
                self.wfile.write(bytes(65536))
            self.wfile.write({"short": archive[:10], "junk": bytes(len(archive))}.get(route, archive))

    def log_message(self, *args):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Web) as server:
        archive = write_mar(tmp_path / "outside.mar", {"handler.py": ""}, name="m")
        server.archive, server.local_uri = archive.read_bytes(), archive.as_uri()
        server.seen, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMP", str(tmp_path))
    with contextlib.closing(Scratch()) as folder:
        yield folder


@pytest.fixture
def api(web, store, scratch):
    def open_model(url, at_startup=False, **settings):
        settings = Settings(**{"model_store": store, "allowed_urls": [f"{web.url}/ok/.*"], **settings})
        opener = Opener(settings=settings, scratch=scratch, from_api=True, at_startup=at_startup)
        try:
            assert opener.open(ModelSettings(url=url)).manifest.name == "m"
        except ServingError:
            opener.close(for_good=True)
            raise
        return opener

    return open_model


def test_a_signed_query_goes_out_intact_on_every_hop_and_a_login_on_the_first(api, web, caplog):
    caplog.set_level("DEBUG")
    api(f"{web.url.replace('//', '//me:p%40ss@')}/ok/hop/ok/m.mar?{QUERY}")
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert web.seen == [(f"/ok/hop/ok/m.mar?{QUERY}", login), (f"/ok/m.mar?{QUERY}", None)]
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("path", "settings", "cause", "requests"),
    [
        ("/other/m.mar", {}, "allowed_urls does not list", 0),
        ("/ok/%2e%2e/other/m.mar", {}, "allowed_urls does not list", 0),
        ("/ok/hop/other/m.mar", {}, r"redirects to .*/other/m\.mar, which allowed_urls", 1),
        ("/ok/local/m.mar", {}, "redirects to a file: address", 1),
        ("/ok/loop/m.mar", {}, "redirects more than 10 times", 11),
        ("/ok/denied/m.mar", {}, "403 Forbidden", 1),
        ("/ok/short/m.mar", {}, "closed after 10 of", 1),
        ("/ok/junk/m.mar", {}, "neither a zip nor a tar", 1),
        ("/ok/m.mar", {"max_archive_size": 10}, "larger than 10 bytes", 1),
        ("/ok/endless/m.mar", {"max_archive_size": 10**6}, "larger than 1000000 bytes", 1),
        ("/ok/stalls/m.mar", {"download_timeout": 0.2}, "download_timeout", None),
    ],
)
def test_a_failed_fetch_says_why_without_the_signature_and_leaves_nothing(
    api, web, store, scratch, path, settings, cause, requests
):
    with pytest.raises(ServingError, match=cause) as caught:
        api(f"{web.url}{path}?{QUERY}", **settings)
    assert "s3cret" not in caught.value.message and caught.value.status < 500
    assert requests in (None, len(web.seen))
    assert [*store.iterdir(), *scratch.path.iterdir()] == []


def test_a_fetched_file_of_another_format_is_named_and_not_kept(api, web, store):
    web.archive = b"GGUF\x03\0\0\0"
    with pytest.raises(ServingError, match="weights is a GGUF model"):
        api(f"{web.url}/ok/weights")
    assert list(store.iterdir()) == []


def test_a_fetched_copy_never_replaces_a_users_file_or_one_in_use(api, web, store):
    (store / "m.mar").write_text("mine")
    openers = [api(f"{web.url}/ok/m.mar") for _ in range(2)]
    assert [opener.copy.path.name for opener in openers] == ["m-2.mar", "m-3.mar"]
    assert list_archives(store, bare_folders=False) == ["m.mar"]
    (store / "m-3.mar").write_text("mine now")
    for opener in openers:
        opener.close(for_good=True)
    assert {path.name: path.read_text() for path in store.iterdir()} == {
        "m.mar": "mine",
        "m-3.mar": "mine now",
    }


def test_a_fetched_copy_outlives_a_restart_and_goes_with_its_model(api, web, store):
    api(f"{web.url}/ok/m.mar").close(for_good=False)
    for leftover in ".half.mar.part", ".half.mar.fetched":
        (store / leftover).touch()
    sweep_copies(store)
    api("m.mar", at_startup=True).close(for_good=True)
    assert (list(store.iterdir()), len(web.seen)) == ([], 1)


def test_a_url_needs_no_store(api, web):
    assert api(f"{web.url}/ok/m.mar", model_store=None).copy is None


def test_the_api_leaves_the_store_only_for_allowed_urls(api, web, store, tmp_path):
    outside = tmp_path / "outside.mar"
    approved = {"allowed_urls": ["file://.*/approved/.*"]}
    tricks = [f"{tmp_path.as_uri()}/approved/%2E%2E/outside.mar", f"{outside.as_uri()}?/approved/"]
    for url in "../outside.mar", f"{store}/../outside.mar", str(outside), outside.as_uri(), *tricks:
        with pytest.raises(ServingError, match=r"allowed_urls does not list|may not contain '\.\.'"):
            api(url, **approved)
    for url in str(outside), outside.as_uri():
        api(url, allowed_urls=["file://.*"]).close(for_good=True)
    assert outside.exists()


def test_a_stale_absolute_path_means_the_archive_of_that_name_in_the_store(api, store):
    write_mar(store / "m.mar", {"handler.py": ""})
    assert api(str(store.parent / "elsewhere" / "m.mar")).copy is None


def test_a_dead_servers_scratch_folder_is_swept_and_a_live_ones_is_not(scratch, tmp_path):
    (tmp_path / "relight-models-dead" / "model").mkdir(parents=True)
    with contextlib.closing(Scratch()) as second:
        assert set(tmp_path.glob("*relight-models-*")) == {scratch.path, second.path}
    assert list(tmp_path.glob("*relight-models-*")) == [scratch.path]


@pytest.mark.parametrize("like_torchserve", [False, True])
def test_a_scratch_names_the_folders_that_another_process_has_to_lock(monkeypatch, tmp_path, like_torchserve):
    monkeypatch.setenv("TEMP", str(tmp_path))
    with (
        contextlib.closing(Scratch(like_torchserve=like_torchserve)) as scratch,
        contextlib.ExitStack() as stack,
    ):
        for made in scratch.new_folder(stack), scratch.new_name(stack):
            assert any(made.is_relative_to(folder) for folder in scratch.folders)


def test_the_last_process_that_uses_a_dead_ones_folder_removes_it(tmp_path):
    folder, first, last = tmp_path / "relight-models-dead", SharedLocks(), SharedLocks()
    folder.mkdir()
    last.acquire([folder])
    folder.rmdir()  # As a cleaner would. The lock is then on a folder that no longer has the name.
    folder.mkdir()
    for locks in first, last:
        locks.acquire([folder, tmp_path / "relight-models-removed"])
    first.close()
    sweep([folder])
    assert folder.exists()
    last.close()
    assert not folder.exists()
