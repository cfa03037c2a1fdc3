"""What a page that has just been opened shows of a model in trouble, in a real Chromium."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.app.cli.commands import Serve, relight
from tests.support.browser import MARKUP, browser, expect, page, use_key  # noqa: F401
from tests.support.faulty import FAULTY, Model
from tests.support.server import KEY, Server, wait_for

# ruff: noqa: F811
pytestmark = pytest.mark.slow

STREAMS = "import time\ndef predict(n: int):\n    for _ in range(n):\n        yield time.sleep(0.1) or 'x'"
GIVES = "def predict(p: float) -> dict:\n    return {{'score': {}}}"


@pytest.fixture(scope="module")
def server():
    """It has two processes, so that what the page shows must cross between them."""
    files = {"first.py": GIVES.format("p")}
    server = Serve("first.py", "--processes", "2", files=files)
    server.settings["model_store"] = server.store
    with server:
        yield server


def listed(page, name, version="1.0"):
    return page.locator(f'#models a[href="#{name}/{version}"]')


def roll_out(server, name, answers, **split):
    for version, answer in answers.items():
        server.deploy(name, GIVES.format(answer), version=version, config={"isolation": "process"})
    server.admin.put(f"/traffic/{name}", json=split).raise_for_status()


def ask(server, name, count):
    return [server.predict(name, json={"p": 0.9}).status_code for _ in range(count)]


def test_workers_that_hang_are_marked_with_the_time_and_what_waits(page, server, tmp_path):
    models = [Model(server), Model(server)]  # Each process gets one's worker.
    gates = [tmp_path / model.name for model in models]
    with ThreadPoolExecutor(41) as clients, models[0].queued(gates[0], [{}]):
        try:
            clients.submit(models[1].ask, "gate", gate=gates[1])
            wait_for(gates[1].exists, "the worker to hang")
            for _ in range(40):
                clients.submit(models[1].ask)
            page.goto(f"{server.url}/console#{models[1].name}")
            for model, waiting in zip(models, [1, 40], strict=True):
                said = re.compile(rf"No answer for \d+ s, {waiting} waiting")
                expect(listed(page, model.name).and_(page.locator(".bad"))).to_contain_text(said)
            expect(page.locator("#workers")).to_contain_text(re.compile(r"Busy \d+ s"))
        finally:
            gates[1].unlink(missing_ok=True)
    expect(page.locator("#summary .pill")).to_have_text("Ready")


def test_a_long_stream_is_no_hang(page, server):
    server.deploy("streams", STREAMS)
    with server.client.stream("POST", "/predictions/streams", json={"n": 600}) as response:
        pieces = response.iter_bytes()
        for _ in range(40):
            next(pieces)
        page.goto(f"{server.url}/console#streams")
        expect(page.locator("#workers")).to_contain_text("Busy")
        assert page.locator("#summary .pill").text_content() == "Ready"


def test_rare_requests_that_all_fail_are_marked_until_one_succeeds(page, server):
    model = Model(server)
    model.answer()
    page.goto(f"{server.url}/console#{model.name}")
    expect(page.locator("#summary dd").first).to_have_text("1")
    model.ask("fail")
    expect(listed(page, model.name)).to_contain_text(re.compile(r"Failed \d+ s ago"))
    model.ask("fail")
    page.reload()
    expect(listed(page, model.name)).to_contain_text(re.compile(r"Failing for ([2-9]|\d\d) s"))
    expect(page.locator("#why")).to_contain_text("Its last 2 requests failed")
    model.answer()
    page.reload()
    expect(page.locator("#summary .pill")).to_have_text("Ready")


def test_a_split_shows_its_real_shares_and_marks_a_version_that_gets_none(page, server):
    roll_out(server, "split", {"1": "p", "2": "p"}, weights={"1": 10, "2": 90})
    page.goto(f"{server.url}/console#split")
    expect(shares := page.locator("#traffic td:nth-child(2)")).to_have_text(["10%", "90%"])
    server.admin.put("/models/split/2", params={"min_worker": 0}).raise_for_status()
    expect(shares).to_have_text(["100%", "0%"])
    expect(page.locator("#traffic")).to_contain_text("2 is set to 90%, and gets none: it has no workers.")
    expect(listed(page, "split", "2")).to_contain_text("Gets no traffic")


def test_a_shadow_that_fails_every_copy_is_marked_with_its_rate_errors_and_latency(page, server):
    roll_out(server, "shaded", {"1": "p", "2": "p / 0"}, shadow="2")
    page.goto(f"{server.url}/console#shaded/2")
    expect(page.locator("#throughput .value")).to_have_text("0")
    assert ask(server, "shaded", 8) == [200] * 8
    expect(page.locator("#errors .value")).to_have_text("100")
    expect(page.locator("#latency .value")).to_have_text(re.compile(r"\d"))
    expect(page.locator("#summary dd").nth(0)).to_have_text("8")
    expect(page.locator("#summary dd").nth(1)).to_have_text("8")
    expect(listed(page, "shaded", "2")).to_contain_text(re.compile("shadow.*Failing for"))
    expect(page.locator("#traffic tbody tr").last).to_have_text(re.compile(r"2Shadow88 \(100%\)[\d.,]+ ms"))


def test_a_shadows_differences_are_shown_and_their_values_need_the_key(page, server):
    roll_out(server, "changed", {"1": f"{{{MARKUP!r}: p}}", "2": f"{{{MARKUP!r}: 1 - p}}"}, shadow="2")
    ask(server, "changed", 3)
    server.predict("changed", json={"p": 0.5})
    page.goto(f"{server.url}/console#changed")
    expect(page.locator("#comparison dd")).to_have_text(["1", "3", re.compile("ms"), re.compile("ms")])
    expect(listed(page, "changed", "2")).to_contain_text("3 of 4 answers differ")
    expect(largest := page.locator("#comparison li").first).to_have_text(re.compile(r"differs by 0\.8$"))
    use_key(page, "Management key", KEY)
    expect(largest).to_contain_text(re.compile(r"<img src=x.*0\.9 became 0\.09"))


def test_a_rollback_says_why(page, server):
    split = {"weights": {"1": 1, "2": 999}, "max_error_rate": 0.1, "min_requests": 5}
    roll_out(server, "undone", {"1": "p", "2": "p / 0"}, **split)
    wait_for(lambda: ask(server, "undone", 3) == [200] * 3, "the rollback")
    page.goto(f"{server.url}/console#undone")
    expect(page.locator("#traffic")).to_contain_text(re.compile("2 was rolled back.*max_error_rate is 10%"))
    expect(listed(page, "undone", "2")).to_contain_text("Rolled back")


def test_on_a_phone_the_list_is_counted_and_failing_models_are_in_sight(page):
    with Server() as server:
        for name in ["albert", "bert", "bert-large", *(f"model-{number}" for number in range(21))]:
            server.deploy(name, FAULTY, config={"lazy": True})
        server.deploy("zebra", GIVES.format("p / 0"))
        ask(server, "zebra", 2)
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"{server.url}/console#model-15")
        expect(page.locator("#model-count")).to_have_text("251 needs attention")
        expect(listed(page, "zebra")).to_be_in_viewport(ratio=1)
        expect(page.locator("#models a").nth(8)).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_label("Search the models").fill("Bert")
        expect(page.locator("#models b")).to_have_text(["bert", "bert-large", "albert"])
        expect(page.locator("#model-count")).to_contain_text("3 of 25")
        page.get_by_label("Search the models").press("Enter")
        expect(page.locator("#summary h1")).to_have_text("bert")


def test_a_crash_and_a_restart_are_told_and_old_failures_stand_apart(page):
    with Server({"keep_failed_requests": True}) as server:
        model = Model(server, isolation="thread")
        model.ask("fail")
        page.goto(f"{server.url}/console#{model.name}")
        expect(page.locator("#uptime")).to_contain_text("The server started")
        use_key(page, "Management key", KEY)
        page.locator("#failures summary").click()
        command = shlex.split(page.locator("#failures .command").text_content())
        replayed = relight(*command[1:], cwd=server.tmp)
        assert (command[:2], replayed.returncode) == (["relight", "replay"], 1), replayed.stderr
        assert "bad input" in replayed.stdout

        server.stop()
        server.start()
        expect(page.locator("#uptime")).to_contain_text(re.compile("restarted .* after a normal stop"))
        expect(page.locator("#summary dd").nth(1)).to_have_text("0")
        expect(page.locator("#failures")).to_have_text("Nothing has failed since the restart.")
        expect(page.locator("#earlier-title")).to_contain_text("Before the restart")
        expect(page.locator("#earlier summary")).to_contain_text(["ValueError"])
        expect(page.locator("#crashes")).to_be_hidden()

        server.wait_ready(model.name)
        with pytest.raises(httpx.TransportError):
            model.ask("segfault")
        server.stop()
        server.start()
        page.reload()
        expect(page.locator("#crash-title")).to_contain_text(f"while running {model.name}/1.0")
        expect(page.locator("#uptime")).to_contain_text("after a crash")
        expect(listed(page, model.name)).to_contain_text("Crashed the server")
        expect(page.locator("#earlier summary")).to_contain_text(["SIGSEGV", "ValueError"])
        page.locator("#crash-title").click(position={"x": 4, "y": 8})
        page.locator("#crash-list summary").click()
        expect(page.locator("#crash-list")).not_to_contain_text("string_at")
        use_key(page, "Management key", KEY)
        page.locator("#crash-list summary").click()
        expect(page.locator("#crash-list .traceback")).to_contain_text("string_at")
        expect(page.locator("#crash-list .command")).to_contain_text("relight replay")
