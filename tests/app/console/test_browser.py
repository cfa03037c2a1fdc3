"""The console in a real Chromium, which must be on PATH."""

import io
import re

import httpx
import pytest
from PIL import Image

from tests.support.browser import HANDLER, MARKUP, browser, expect, give_key, page, send, unlock, visit  # noqa: F401
from tests.support.jobs import Job
from tests.support.server import KEY, Server, free_port, write_mar

# ruff: noqa: F811
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.deploy("echo", HANDLER)
        yield server


def test_models_and_workers_appear_and_go_without_a_reload(page, server):
    visit(page, server)
    server.deploy("later", HANDLER)
    page.get_by_role("link", name="later").click()
    server.admin.put("/models/later", params={"min_worker": 2})
    expect(page.locator("#workers tbody tr", has_text="Ready")).to_have_count(2)
    server.admin.delete("/models/later")
    expect(page.get_by_role("link", name="later")).to_have_count(0)
    expect(page.locator("#missing")).to_contain_text("no model later/1.0")
    expect(page.get_by_role("button", name="Send")).to_be_hidden()


def test_charts_follow_the_traffic(page, server):
    server.deploy("charted", HANDLER)
    visit(page, server, "charted")
    expect(page.locator("#throughput .value")).to_have_text("0")
    for _ in range(20):
        server.predict("charted", json={"n": 1})
    expect(page.locator("#batch-size .value")).to_have_text("1")
    expect(page.locator("#summary dd").first).to_have_text("20")
    expect(page.locator("#latency .line")).to_have_attribute("d", re.compile(r"^M[\d.,LM]+$"))
    expect(page.locator("#throughput .line")).to_have_attribute("d", re.compile(r",\d\d?\.\d\d"))


def test_markup_in_a_version_an_error_or_a_reply_stays_text(page, server):
    write_mar(server.store / "marked.mar", HANDLER, version=MARKUP)
    server.register("marked.mar", initial_workers=1).raise_for_status()
    visit(page, server, "marked")
    expect(page.locator("#summary .version")).to_have_text(MARKUP)
    send(page, MARKUP)
    expect(page.locator(".reply pre")).to_have_text(MARKUP)
    send(page, f"raise {MARKUP}")
    expect(page.locator("#failures summary")).to_contain_text("ValueError")
    expect(page.locator("#failures")).not_to_contain_text(MARKUP)
    unlock(page)
    expect(page.locator("#failures summary")).to_contain_text(MARKUP)
    expect(page.locator("#failures pre")).to_contain_text("raise ValueError(body)")
    expect(page.locator("#failures pre")).to_contain_text(MARKUP)
    expect(page.locator("#injected, img[src=x]")).to_have_count(0)


def test_an_open_failure_stays_open_when_a_newer_one_arrives(page, server):
    server.deploy("flaky", HANDLER)
    visit(page, server, "flaky")
    send(page, "raise first")
    unlock(page)
    page.locator("#failures summary").click()
    send(page, "raise KindTwo")
    expect(page.locator("#failures summary")).to_contain_text(["KindTwo", "first"])
    expect(page.locator("#failures details[open]")).to_contain_text("first")


def test_a_model_that_cannot_load_says_why(page, server):
    write_mar(server.store / "unloadable.mar", "import no_such_package")
    server.register("unloadable.mar", initial_workers=1, synchronous=False)
    visit(page, server, "unloadable")
    expect(page.locator("#summary")).to_contain_text("Failed")
    expect(page.locator("#workers")).to_contain_text("ModuleNotFoundError")
    unlock(page)
    expect(page.locator("#workers")).to_contain_text("No module named 'no_such_package' (at handler.py:1)")


def test_json_is_checked_then_sent_as_typed(page, server):
    visit(page, server)
    page.get_by_label("JSON").check()
    send(page, "{broken")
    expect(page.locator("#try .actions .problem")).to_contain_text("JSON")
    send(page, '{"n": 12345678901234567890}')
    expect(page.locator(".reply pre")).to_have_text("keys ['n'], n=12345678901234567890")
    expect(page.locator(".reply .status")).to_contain_text(re.compile("200.*queue.*handler"))


def test_a_file_goes_up_and_a_picture_or_a_file_comes_back(page, server):
    picture = io.BytesIO()
    Image.new("RGB", (31, 17)).save(picture, "PNG")
    visit(page, server)
    page.get_by_label("File", exact=True).check()
    for media_type in "image/png", "application/octet-stream":
        file = {"name": "a", "mimeType": media_type, "buffer": picture.getvalue()}
        page.get_by_label("File to send").set_input_files(file)
        page.get_by_role("button", name="Send", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Save all").click()
        assert download.value.path().read_bytes() == picture.getvalue()
        if media_type == "image/png":
            expect(page.get_by_alt_text("The reply")).to_have_js_property("naturalWidth", 31)


def test_a_streamed_reply_is_shown_as_it_comes(page, server, tmp_path):
    visit(page, server)
    try:
        send(page, f"stream {tmp_path / 'gate'}")
        expect(page.locator(".reply pre")).to_have_text("first,")
    finally:
        (tmp_path / "gate").touch()
    expect(page.locator(".reply pre")).to_have_text("first,last")


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, server):
    name = "long" * 30
    server.deploy(name, HANDLER, version="9" * 100)
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, server, name)
    send(page, "raise " + "x" * 500)
    unlock(page)
    page.locator("#failures summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    light, dark = "rgb(247, 246, 244)", "rgb(18, 17, 16)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Switch between light and dark").click()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_on_its_own_listener_it_asks_for_each_key_when_needed(page):
    management = f"http://127.0.0.1:{free_port()}"
    server = Server({"management_address": management, "authorization": "tokens", "inference_key": "predict"})
    write_mar(server.store / "echo.mar", HANDLER)
    with server:
        assert httpx.get(f"{server.url}/console", trust_env=False, timeout=60).status_code == 404
        page.goto(f"{management}/console")
        give_key(page, "Management key", "wrong")
        expect(page.locator("#keys-reason")).to_have_text("Wrong key. That is not the management key.")
        give_key(page, "Management key", KEY)
        send(page, "hello")
        expect(page.locator("#keys-reason")).to_contain_text("needs the inference key")
        give_key(page, "Inference key", "predict")
        expect(page.locator(".reply pre")).to_have_text("hello")
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_it_names_a_broken_archive_and_outlasts_a_restart(page):
    server = Server()
    (server.store / "broken.mar").write_text("not an archive")
    with server:
        page.goto(f"{server.url}/console")
        expect(page.locator("#startup-errors")).to_contain_text("broken could not be opened")
        expect(page.get_by_role("heading", name="No models yet")).to_be_visible()
        server.stop()
        expect(page.locator("#connection")).to_have_text("Reconnecting")
        server.start()
        expect(page.locator("#connection")).to_have_text("Live")


def test_a_models_jobs_are_counted_and_the_management_key_lists_them(page, server):
    write_mar(server.store / "later.mar", HANDLER, name="with-jobs", version=MARKUP)
    server.register("later.mar", initial_workers=1).raise_for_status()
    path, text = "/predictions/with-jobs", {"Content-Type": "text/plain"}
    jobs = [Job.submit(server.client, path, text, content=body).ended() for body in ("fine", "raise it")]
    visit(page, server, "with-jobs")
    expect(page.locator("#job-counts")).to_have_text("1 succeeded, 1 failed")
    expect(page.locator("#jobs")).not_to_contain_text(jobs[0]["id"][:8])
    page.get_by_role("button", name="List them").click()
    give_key(page, "Management key", KEY)
    rows = [f"{job['id'][:8]}{job['status']}{MARKUP}" for job in reversed(jobs)]
    expect(page.locator("#jobs tbody tr")).to_contain_text(rows)
    expect(page.locator("#jobs")).to_contain_text("ValueError")
    expect(page.locator("#injected, img[src=x]")).to_have_count(0)
