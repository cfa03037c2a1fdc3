"""Keys on both pages, and the way from each to the other, in a real Chromium."""

import json
import re

import pytest

from tests.support.browser import browser, expect, give_key, open_card, page, use_key  # noqa: F401
from tests.support.server import KEY, Server, free_port, write_mar

# ruff: noqa: F811
pytestmark = pytest.mark.slow

SHOUT = "def predict(text: str) -> str:\n    return text.upper()"
MOUNTED = """
from starlette.applications import Starlette
from starlette.routing import Mount

from app.main import app as relight

app = Starlette(routes=[Mount("/team/ml", relight)], lifespan=relight.lifespan)
"""


def serving(settings, **options):
    server = Server({"default_workers_per_model": 1, **settings}, **options)
    for name in "albert", "bert":
        write_mar(server.store / f"{name}.mar", SHOUT)
    return server


@pytest.fixture(scope="module")
def server():
    """It is mounted under a prefix, as behind a proxy."""
    server = serving({"inference_key": "for-clients"}, app="outer:app", args=["--app-dir", "."])
    (server.home / "outer.py").write_text(MOUNTED)
    server.url = server.client.base_url = server.admin.base_url = f"{server.url}/team/ml"
    with server:
        for name in "albert", "bert":
            server.wait_ready(name)
        yield server


def test_docs_says_which_key_it_needs_and_a_refused_request_goes_on_with_it(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.locator("#locked")).to_contain_text("The models are shown only with the inference key.")
    card = open_card(page, "/predictions/{model_name}")
    expect(card.locator("summary").first).to_contain_text("needs the inference key")
    card.locator("[name=model_name]").fill("bert")
    card.get_by_label("Request body").fill('{"text": "still here"}')
    (send := card.get_by_role("button", name="Send")).press("Enter")
    expect(card.locator(".reply .pill")).to_contain_text("401")
    expect(page.locator("#keys-reason")).to_have_text("This needs the inference key.")
    expect(page.get_by_label("Inference key")).to_be_focused()
    give_key(page, "Inference key", "wrong")
    expect(page.locator("#keys-reason")).to_have_text("Wrong key. That is not the inference key.")
    give_key(page, "Inference key", "for-clients")
    expect(card.locator(".reply pre")).to_have_text("STILL HERE")
    expect(page.get_by_text("/predictions/bert")).to_be_visible()
    expect(page.locator("#locked")).to_be_hidden()
    expect(card.get_by_label("Request body")).to_have_value('{"text": "still here"}')
    expect(send).to_be_focused()

    change = open_card(page, "/models/{model_name}/{model_version}/set-default")
    change.locator("[name=model_name]").fill("bert")
    change.locator("[name=model_version]").fill("1.0")
    change.get_by_role("button", name="Send").click()
    expect(page.locator("#keys-reason")).to_have_text("This needs the management key.")
    give_key(page, "Management key", KEY)
    expect(change.locator(".reply .pill")).to_contain_text("200")

    page.get_by_label("Filter the routes").fill("bert")
    expect(page.locator("summary code")).to_have_text(["/predictions/bert", "/predictions/albert"])
    page.get_by_label("Filter the routes").press("Enter")
    expect(page.locator("details[open] > summary code")).to_have_text(["/predictions/bert"])


def test_a_wrong_management_key_is_named_and_the_console_goes_on(page, server):
    page.goto(f"{server.url}/console#bert")
    expect(page.locator("#notice")).to_contain_text("This server needs the inference key")
    expect(page.get_by_label("Inference key")).to_be_focused()
    page.get_by_label("Management key").fill("wrong")
    give_key(page, "Inference key", "for-clients")
    for key in "wrong", "for-clients", "\N{SNOWMAN}":
        give_key(page, "Management key", key)
        expect(page.locator("#keys-reason")).to_have_text("Wrong key. That is not the management key.")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply pre")).to_have_text("HELLO")
    expect(page.locator("#connection")).to_have_text("Live")


def test_the_pages_link_to_each_other_under_a_prefix(page, server):
    page.goto(f"{server.url}/docs/")
    expect(page.locator("#locked")).to_be_visible()
    page.get_by_role("link", name="Console", exact=True).click()
    expect(page).to_have_url(f"{server.url}/console")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("link", name="API docs").click()
    expect(page).to_have_url(f"{server.url}/docs")


def test_on_two_listeners_the_pages_link_up_and_a_replaced_token_is_named(browser):
    port = free_port()
    settings = {"management_address": f"http://127.0.0.1:{port}", "authorization": "tokens"}
    with serving(settings) as server, browser.new_context() as context:
        tokens = json.loads((server.state / "key_file.json").read_text())
        (page := context.new_page()).goto(f"{server.url}/docs")
        page.get_by_role("link", name=f"Console (port {port})").click()
        expect(page.locator("#notice")).to_contain_text("This server needs the management key")
        give_key(page, "Management key", KEY)
        expect(page.locator("#summary .pill")).to_have_text("Ready")
        use_key(page, "Inference key", tokens["inference"]["key"])

        (other := context.new_page()).goto(f"http://127.0.0.1:{port}/docs")
        renew = open_card(other, "/token")
        renew.locator("[name=type]").select_option("inference")
        renew.get_by_role("button", name="Send").click()
        give_key(other, "API key", tokens["API"]["key"])
        expect(renew.locator(".reply .pill")).to_contain_text("200")
        other.close()

        page.get_by_role("button", name="Send").click()
        expect(page.locator("#keys-reason")).to_have_text(re.compile("^The inference key no longer works"))
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#connection")).to_have_text("Live")
        page.get_by_role("link", name="API docs").click()
        page.get_by_role("link", name=f"the inference listener (port {server.port})").click()
        expect(page).to_have_url(f"{server.url}/docs")

        def proxy(route):
            """It strips a prefix, and puts both listeners under one address."""
            path = route.request.url.partition("/prefix")[2]
            listener = f"http://127.0.0.1:{port}" if path.startswith("/console") else server.url
            route.fulfill(response=route.fetch(url=listener + path))

        page.route(f"{server.url}/prefix/**", proxy)
        with page.expect_response(f"{server.url}/prefix/console"):
            page.goto(f"{server.url}/prefix/docs")
        page.get_by_role("link", name="Console", exact=True).click()
        expect(page.locator("#notice")).to_contain_text("This server needs the management key")
        expect(page).to_have_url(f"{server.url}/prefix/console")
