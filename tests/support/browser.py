"""A real Chromium, which must be on PATH, and a handler to try in it."""

import shutil

import pytest

from tests.support.server import KEY

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)><b id=injected>#%\"'"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

HANDLER = """
    import time
    from pathlib import Path

    from ts.handler_utils.utils import send_intermediate_predict_response

    def handle(data, context):
        if data is None:
            return None
        body = data[0]["body"]
        if isinstance(body, dict):
            return [f"keys {sorted(body)}, n={body['n']}"]
        if not isinstance(body, str):
            context.set_response_content_type(0, context.get_request_header(0, "Content-Type"))
            return [body]
        if body.startswith("raise Kind"):
            raise type(body.removeprefix("raise "), (Exception,), {})
        if body.startswith("raise "):
            raise ValueError(body)
        if body.startswith("stream "):
            send_intermediate_predict_response(["first,"], context.request_ids, "", 200, context)
            while not Path(body.removeprefix("stream ")).exists():
                time.sleep(0.01)
            return ["last"]
        context.set_response_content_type(0, "text/html")
        return [body]
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need chromium on PATH"
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a breach of the policy, or a request to another origin."""
    with browser.new_context() as context:
        page = context.new_page()
        problems, origins = [], set()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "console", lambda entry: "Content Security Policy" in entry.text and problems.append(entry.text)
        )
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
        assert problems == []
        assert len(origins) == 1


def visit(page, server, name="echo"):
    page.goto(f"{server.url}/console")
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()


def send(page, text):
    page.get_by_label("Request body").fill(text)
    page.get_by_role("button", name="Send").click()


def give_key(page, label, key):
    page.get_by_label(label).fill(key)
    page.get_by_role("button", name="Use keys").click()


def use_key(page, label, key):
    """Give a key unasked."""
    page.get_by_role("button", name="Keys", exact=True).click()
    give_key(page, label, key)
    expect(page.locator("#keys")).to_be_hidden()


def open_card(page, path):
    """That of a route on /docs."""
    card = page.locator("details.card").filter(has=page.get_by_text(path, exact=True)).first
    expect(card).to_be_visible()
    card.evaluate("(card) => { card.open = true; }")
    return card


def unlock(page):
    """Have the failures shown with their causes."""
    page.get_by_role("button", name="Show causes").click()
    give_key(page, "Management key", KEY)
    expect(page.locator("#failures pre").first).to_contain_text("Traceback")
