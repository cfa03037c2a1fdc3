"""The console when things go wrong, and with many models, in a real Chromium."""

import contextlib
import io
import os
import re
import signal
import threading
import wave

import pytest
from PIL import Image

from tests.support.browser import HANDLER, browser, expect, page, send, unlock, visit  # noqa: F401
from tests.support.server import Server

# ruff: noqa: F811
pytestmark = pytest.mark.slow

TYPED = """
    def predict(text: str, send: list[int] = [1], times: int = 2) -> dict:
        return {"text": text * times, "sum": sum(send)}
"""
BARE = "def handle(data, context):\n    return data and [bytes(data[0]['body'])]"
BREAKS = (
    "def predict(text: str):\n    yield 'first,'\n    __import__('time').sleep(0.5)\n    raise ValueError"
)


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.deploy("echo", HANDLER)
        yield server


@contextlib.contextmanager
def traffic(server, name, text):
    def run():
        for number in range(10**9):
            if done.wait(0.02):
                return
            server.predict(name, content=text.format(number), headers={"Content-Type": "text/plain"})

    done, thread = threading.Event(), threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_failing_requests_are_errors_and_an_open_failure_outlasts_a_flood(page, server):
    server.deploy("failing", HANDLER)
    visit(page, server, "failing")
    with traffic(server, "failing", "raise same"):
        unlock(page)
        expect(page.get_by_role("link", name="failing")).to_contain_text("Failing for")
        expect(page.locator("#errors .value")).to_have_text("100")
        expect(page.locator("#throughput .value")).to_have_text("0")
        expect(page.locator("#failures summary")).to_have_text([re.compile(r"same.*seen \d+ times")])
    page.locator("#failures summary").click()
    with traffic(server, "failing", "raise Kind{}"):
        expect(page.locator("#failures details")).to_have_count(11)
        expect(page.locator("#failures summary").first).to_contain_text(re.compile(r"Kind\d{3}"))
        expect(page.locator("#more-failures")).to_contain_text(re.compile(r"lists \d+ more"))
    expect(page.locator("#failures details[open]")).to_contain_text("raise same")


def test_refusals_are_not_passed_off_as_health(page, server):
    server.deploy("refusing", "import relight\ndef predict(batch):\n    raise relight.HTTPError(429, 'no')")
    visit(page, server, "refusing")
    with traffic(server, "refusing", "x"):
        expect(page.locator("#summary")).to_contain_text(re.compile("100% errors|Refusing for"))
        expect(page.locator("#failures")).to_contain_text("were refused")


def test_unlabelled_replies_are_shown_or_played_and_saved_with_their_extension(page, server):
    Image.new("RGB", (31, 17)).save(picture := io.BytesIO(), "PNG")
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16_000))
    server.deploy("bare", BARE)
    visit(page, server, "bare")
    page.get_by_label("File", exact=True).check()
    for data, extension, tag, name, value in [
        (picture.getvalue(), "png", "img", "naturalWidth", 31),
        (sound.getvalue(), "wav", "audio", "duration", 1),
        ("a \ufffd b".encode(), "txt", "pre", "textContent", "a \ufffd b"),
    ]:
        file = {"name": "a", "mimeType": "application/octet-stream", "buffer": data}
        page.get_by_label("File to send").set_input_files(file)
        page.get_by_role("button", name="Send", exact=True).click()
        expect(page.locator(f".reply {tag}")).to_have_js_property(name, value)
        expect(page.get_by_role("link", name="Save all")).to_have_attribute("download", f"reply.{extension}")


def test_a_stream_that_is_stopped_or_breaks_says_so(page, server, gate):
    visit(page, server)
    try:
        send(page, f"stream {gate}")
        expect(page.locator(".reply .content")).to_have_text("first,")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".reply .status .pill")).to_have_text("Stopped")
    finally:
        gate.touch()
    server.deploy("breaks", BREAKS)
    page.get_by_role("link", name="breaks").click()
    page.locator("#try [name=text]").fill("x")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply .status .pill.bad")).to_have_text("Broke off")
    expect(page.locator(".reply .content")).to_have_text("first,")


def test_the_form_comes_from_the_schema_and_the_stages_and_the_split_are_shown(page, server):
    for version in "1", "2":
        server.deploy("typed", TYPED, version=version)
    server.admin.put("/models/typed/2/set-default")
    server.admin.put("/traffic/typed", json={"weights": {"1": 3, "2": 1}})
    page.goto(f"{server.url}/console#typed")
    expect(page.locator("#summary .version")).to_have_text("2")
    expect(page.locator("#traffic td:nth-child(2)")).to_have_text(["75%", "25%"])
    expect(page.locator("#throughput .value")).to_have_text("0")
    page.locator("#try [name=text]").fill("7")
    page.locator("#try [name=send]").fill("[3, 4]")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply pre")).to_have_text(re.compile(r'"text": ?"77",\s*"sum": ?7'))
    expect(page.locator("#stages li")).to_contain_text(["decode", "predict", "encode"])


def test_a_sleeping_model_is_shown_as_one_and_trying_it_wakes_it(page, server):
    server.deploy("dozing", HANDLER, config={"lazy": True})
    visit(page, server, "dozing")
    expect(page.get_by_role("link", name="dozing")).to_contain_text("Sleeping")
    expect(page.locator("#workers")).to_contain_text("until a request wakes it")
    send(page, "hello")
    expect(page.locator("#summary .pill")).to_have_text("Ready")


@pytest.mark.parametrize("width", [1280, 360])
def test_one_of_many_models_is_easy_to_choose(page, server, width):
    names = [f"a-rather-long-name-for-a-model-of-width-{width}-no-{number}" for number in range(1, 26)]
    for name in names:
        server.deploy(name, BARE, {"initial_workers": 0})
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(f"{server.url}/console")
    page.get_by_label("Search the models").fill(f"{width}-NO")
    expect(page.locator("#models b")).to_have_text(names)
    last = page.get_by_role("link", name=names[-1])
    assert last.locator("b").evaluate("(name) => name.scrollWidth <= name.clientWidth")
    last.press("Enter")
    expect(page.get_by_role("heading", name=names[-1])).to_be_in_viewport()
    server.deploy(f"a-{width}-no-0", BARE, {"initial_workers": 0})
    expect(page.locator("#models li")).to_have_count(26)
    expect(last).to_be_focused()


def test_a_frozen_server_is_plainly_stale_and_leaves_a_gap(page, server):
    visit(page, server)
    line = page.locator("#throughput .line")
    expect(line).to_have_attribute("d", re.compile("L"))
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#stale")).to_contain_text(re.compile("has not answered for [4-9] s"))
        expect(page.locator("#summary .pill")).to_have_text("Unknown")
        expect(page.locator("#throughput .value")).to_have_text("\N{EN DASH}")
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
    expect(page.locator("#connection")).to_have_text("Live")
    expect(line).to_have_attribute("d", re.compile("M.*M"))


def test_a_hidden_tab_leaves_a_gap(page, server):
    def set_hidden(hidden):
        page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    visit(page, server)
    expect(line := page.locator("#throughput .line")).to_have_attribute("d", re.compile("L"))
    set_hidden(True)
    page.wait_for_timeout(4500)  # The time that passes is the subject.
    set_hidden(False)
    expect(line).to_have_attribute("d", re.compile("M.*M"))


def test_a_key_or_a_touch_reads_a_chart(browser, server):
    with browser.new_context(has_touch=True) as context:
        visit(page := context.new_page(), server)
        chart = page.locator("#throughput")
        expect(chart.locator(".line")).to_have_attribute("d", re.compile("L.*L"))
        chart.press("ArrowLeft")
        expect(chart).to_contain_text(re.compile(r"60 s ago\s*1 s ago"))
        expect(chart.locator(".value")).to_have_text("0")
        chart.tap()
        expect(chart).to_contain_text(re.compile(r"60 s ago\s*[23]\d s ago"))
