"""The page at /docs, in a real Chromium."""

import io
from functools import partial

import pytest
from PIL import Image

from tests.support.browser import MARKUP, browser, expect, open_card, page, use_key  # noqa: F401
from tests.support.server import Server, write_mar

pytestmark = pytest.mark.slow

HANDLERS = {
    "greet": f"def predict(name: str, times: int = 1):\n    {MARKUP!r}\n    return [name] * times",
    "shrink": "from PIL import Image\n"
    "def predict(image: Image, size: int = 5) -> Image: return image.resize((size, size))",
    "spell": "import pathlib, time\ndef predict(gate: str):\n    yield 'first'\n"
    "    while not pathlib.Path(gate).exists(): time.sleep(0.01)\n    yield 'last'",
}


@pytest.fixture(scope="module")
def server():
    server = Server({"inference_key": "for-clients", "default_workers_per_model": 1})
    for name, source in HANDLERS.items():
        write_mar(server.store / f"{name}.mar", source)
    with server:
        yield server


@pytest.fixture
def card(server, page):  # noqa: F811
    """Opens a route's card. The `page` fixture fails on a script error or a request to another host."""
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/ping", exact=True).first).to_be_visible()
    expect(page.get_by_text("/predictions/greet")).to_have_count(0)
    use_key(page, "Inference key", "for-clients")
    return partial(open_card, page)


def test_the_example_can_be_sent_and_a_mistake_is_named(card):
    greet = card("/predictions/greet")
    expect(greet.locator("summary").first).to_contain_text(MARKUP)
    greet.get_by_role("button", name="Send").click()
    expect(greet.locator("output")).to_contain_text('"hello"')
    greet.get_by_role("radio", name="JSON").check()
    greet.get_by_label("Request body").fill('{"name": "a", "times": "many"}')
    greet.get_by_role("button", name="Send").click()
    expect(greet.locator("output")).to_contain_text("times: Input should be a valid integer")


def test_a_picture_can_be_uploaded_and_the_reply_is_shown(card):
    Image.new("RGB", (30, 20)).save(file := io.BytesIO(), "PNG")
    shrink = card("/predictions/shrink")
    upload = {"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()}
    shrink.locator("[name=image]").set_input_files(upload)
    shrink.locator("[name=size]").fill("7")
    shrink.get_by_role("button", name="Send").click()
    expect(shrink.locator("output img")).to_have_js_property("naturalWidth", 7)


def test_a_stream_is_shown_as_it_comes(card, gate):
    spell = card("/predictions/spell")
    spell.locator("[name=gate]").fill(str(gate))
    spell.get_by_role("button", name="Send").click()
    expect(spell.locator("output pre")).to_have_text("first")
    gate.touch()
    expect(spell.locator("output pre")).to_have_text("firstlast")


def test_every_routes_card_opens_and_one_with_a_path_can_be_called(card, page):  # noqa: F811
    ready = card("/v1/models/{model_name}")
    ready.locator("[name=model_name]").fill("greet")
    ready.get_by_role("button", name="Send").click()
    expect(ready.locator("output")).to_contain_text('"name": "greet"')
    page.evaluate("document.querySelectorAll('details.card').forEach((each) => { each.open = true; })")
    expect(page.locator(".request")).to_have_count(page.locator("details.card").count())
