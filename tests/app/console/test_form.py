"""The form that the console and /docs share, in a real Chromium: what is typed is what the handler gets."""

import json

import pytest

from tests.support.browser import browser, expect, open_card, page  # noqa: F401
from tests.support.server import Server

# ruff: noqa: F811
pytestmark = pytest.mark.slow

KINDS = """
    import enum
    from dataclasses import dataclass
    from decimal import Decimal
    from typing import Any, Literal

    from relight import Upload

    class Colour(enum.Enum):
        RED = "red"
        BLUE = "blue"

    @dataclass
    class Message:
        role: Literal["user", "system"]
        content: str
        reply: "Message | None" = None

    def predict(
        text: str,
        %s
        note: str | None = "none",
        append: str = "!",
        data: str = "",
        colour: Colour = Colour.RED,
        level: Literal[1, "1", 2] = 2,
        loud: bool = True,
        count: int | None = 3,
        price: Decimal = Decimal(0),
        tags: list[str] = ["old"],
        sizes: list[int] = [],
        either: str | list[str] = "",
        anything: Any = None,
        messages: list[Message] = [],
    ) -> dict:
        given = locals() | {"price": str(price)}
        return given | ({"file": [file.filename, file.data.decode()]} if "file" in given else {})
"""
DEFAULTS = {"text": "hello", "note": "none", "append": "!", "colour": "red", "level": 2, "loud": True}
DEFAULTS |= {"count": 3, "price": "0", "tags": ["old"], "sizes": [], "either": ""}
DEFAULTS |= {"anything": None, "data": "", "messages": []}
LINES = ' one\n\n  two "2"\nthree \N{SNOWMAN}\n'


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        server.deploy("json", KINDS % "")
        server.deploy("files", KINDS % "file: Upload,")
        server.deploy("exact", "def predict(n: int):\n    return {'n': n, 'x': [1.0, 2], 's': '{a, b}'}")
        server.deploy("array", "import numpy\ndef predict(x: numpy.ndarray) -> list:\n    return x.tolist()")
        yield server


class Form:
    def __init__(self, page, server, where, model):
        page.goto(f"{server.url}/{where}#{model}")
        self.root = page.locator("#try") if where == "console" else open_card(page, f"/predictions/{model}")
        self.button = self.root.get_by_role("button", name="Send")

    def __getitem__(self, name):
        return self.root.locator(f'[name="{name}"]')

    def give_as(self, name, way):
        self.root.get_by_label(f"How to give {name}", exact=True).select_option(way)

    def send(self):
        self.button.click()
        expect(self.root.locator(".reply a")).to_be_visible()
        return json.loads(self.root.locator(".reply pre").text_content())


@pytest.mark.parametrize("where, model", [("console", "json"), ("docs", "files")])
def test_each_kind_of_field_has_its_control_and_arrives_as_typed(page, server, where, model):
    form, expected = Form(page, server, where, model), dict(DEFAULTS)
    if model == "files":
        form["file"].set_input_files({"name": "a b.txt", "mimeType": "text/plain", "buffer": b"x\r\ny\n"})
        expected["file"] = ["a b.txt", "x\r\ny\n"]
    assert form.send() == expected

    texts = {"text": LINES, "note": "null", "append": "[1]", "either": '["a"]', "anything": "5"}
    texts["data"] = '{"data": "inner"}'
    for name, text in (texts | {"price": "1.10", "count": "12345678901234567890", "sizes": "1, 2"}).items():
        form[name].fill(text)
    form["colour"].select_option("blue")
    form["level"].select_option(index=2)
    form["loud"].select_option("false")
    form["An item of tags"].fill("a, b")
    form.root.get_by_label("Add to tags").click()
    page.keyboard.insert_text("[1]\nnull")
    form.root.get_by_label("Add to messages").click()
    form["role"].first.select_option("system")
    form["content"].first.fill("be\nbrief")
    expected |= texts | {"price": "1.10", "count": 12345678901234567890, "sizes": [1, 2], "colour": "blue"}
    expected |= {"level": "1", "loud": False, "tags": ["a, b", "[1]\nnull"]}
    expected |= {"messages": [{"role": "system", "content": "be\nbrief", "reply": None}]}
    assert form.send() == expected

    ways = {"note": "null", "count": "null", "append": "empty text", "tags": "empty list", "anything": "JSON"}
    for name, way in (ways | {"either": "list"}).items():
        form.give_as(name, way)
    form["anything"].fill('{"a": null}')
    form["An item of either"].fill("x")
    form["level"].select_option(index=1)
    form.root.get_by_label("Remove an item of messages").click()
    expected |= {"note": None, "count": None, "append": "", "tags": [], "anything": {"a": None}}
    assert form.send() == expected | {"either": ["x"], "level": 1, "messages": []}


def test_a_missing_or_malformed_value_is_named_and_gets_the_focus(page, server):
    form = Form(page, server, "console", "json")
    expect(form["text"]).to_have_attribute("aria-required", "true")
    expect(form["note"]).to_have_attribute("placeholder", 'Default: "none"')
    for name, typed, said, mended in [
        ("text", "", "text is required.", "x"),
        ("sizes", "1 2", "sizes is not JSON", "[1]"),
        ("count", "1e", "count is not a number.", "007"),
    ]:
        form[name].clear()
        form[name].press_sequentially(typed)
        form.button.click()
        expect(form.root.get_by_role("alert")).to_contain_text(said)
        expect(form[name]).to_be_focused()
        expect(form.root.locator(".reply")).to_be_hidden()
        form[name].fill(mended)
    assert form.send() == DEFAULTS | {"text": "x", "sizes": [1], "count": 7}

    form.root.get_by_role("radio", name="Text").check()
    form.root.get_by_label("Request body").fill(LINES)
    form["loud"].select_option("false")
    assert form.send() == DEFAULTS | {"text": LINES, "loud": False}


def test_an_array_can_be_typed(page, server):
    form = Form(page, server, "console", "array")
    form["x"].fill("[[1, 2], [3, 4]]")
    assert form.send() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("where", ["console", "docs"])
def test_sending_by_keyboard_keeps_the_focus_and_a_reply_keeps_its_digits(page, server, where):
    form = Form(page, server, where, "exact")
    for number, (target, key) in enumerate(
        [(form.button, "Enter"), (form["n"], "Enter"), (form["n"], "Control+Enter")], start=2**63 - 9
    ):
        form["n"].fill(str(number))
        target.press(key)
        shown = f'{{\n  "n": {number},\n  "x": [1.0, 2],\n  "s": "{{a, b}}"\n}}'
        expect(form.root.locator(".reply pre")).to_have_js_property("textContent", shown)
        expect(form.root.get_by_role("button", name="Stop")).to_be_hidden()
        expect(target).to_be_focused()
