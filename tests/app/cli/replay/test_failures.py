"""`relight failures`, from a running server and from its state folder."""

import json

import pytest
from typer.testing import CliRunner

from app.cli.relight import cli
from tests.app.cli.replay.test_exported import FIXTURE
from tests.support.server import KEY, free_port


def failures(*args, status=0, env=None):
    done = CliRunner().invoke(cli, ["failures", *map(str, args)], env=env)
    assert done.exit_code == status, done.output
    return done.output


@pytest.fixture(params=["server", "folder"])
def source(request, failed):
    return ("--url", failed.url, "--key", KEY) if request.param == "server" else ("--state-dir", failed.state)


def test_it_lists_searches_and_shows(failed, source):
    listed = failures(*source)
    assert all(each in listed for each in failed.ids.values()) and len(listed.splitlines()) == 11
    assert "raise \\x1b[2J\\x1b]0;title\\x07 [bold red]x[/]" in listed
    found = json.loads(failures("sigsegv", "--json", *source))
    assert [each["id"] for each in found["failures"]] == [failed.ids["segfault"]]
    assert "latest 1 of 2" in failures("--model", "faulty/1.0", "--kind", "timeout", "--limit", 1, *source)
    assert "No failure matches" in failures("100% /?#", *source)
    shown = failures("the-hang", *source)
    assert "time.sleep(600)" in shown and "relight replay the-hang" in shown and "python 3." in shown
    assert "keep_failed_requests" in failures(failed.ids["unkept"], *source)


def test_a_server_gives_the_text_only_for_its_key(failed):
    output = failures("--url", failed.url)
    assert failed.ids["raise"] in output and "cannot read" not in output and "--key" in output


@pytest.mark.parametrize("running", [True, False])
def test_the_settings_here_lead_to_the_server_or_else_to_its_folder(failed, running):
    env = {"RELIGHT_INFERENCE_ADDRESS": failed.url if running else f"http://127.0.0.1:{free_port()}"}
    found = json.loads(failures("--config", failed.root / "config.toml", "--json", env=env))
    assert found["total"] == 10 and ("server" in found) == running


def test_it_shows_an_exported_file():
    assert "ZeroDivisionError" in failures(FIXTURE)
