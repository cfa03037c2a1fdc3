"""The RAG example and the manual's client snippets, run as written against the example's own models."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.app.cli.commands import Serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/rag"


@pytest.fixture(scope="module")
def server():
    with Serve(settings=tomllib.loads((EXAMPLE / "config.toml").read_text())) as server:
        yield server


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert done.returncode == 0, done.stderr
    return done.stdout


def ask(server, question):
    return run(sys.executable, EXAMPLE / "ask.py", "--url", server.url, question)


def test_the_answer_comes_from_the_notes(server):
    answer = ask(server, "Where are the spare bulbs?")
    assert ("green cupboard" in answer, answer.splitlines()[-1]) == (True, "From lamp.txt")


def test_a_question_that_the_notes_do_not_cover_gets_no_invented_answer(server):
    assert ask(server, "Who won the World Cup?") == "The notes say nothing about that.\n"


def test_the_manuals_client_snippets_run(server):
    page = (ROOT / "docs/clients.md").read_text().replace("http://127.0.0.1:8000", server.url)
    snippets = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if server.url in code]
    printed = run(sys.executable, "-c", "\n".join(snippets)).splitlines()
    assert ["Paris" in printed[0], printed[1], "Paris" in printed[2], printed[3]] == [True, "384"] * 2
    assert printed[4].startswith("1 0.9")
    _, rerank = (run("sh", "-c", line) for line in re.findall(r"^curl .*(?:embed|rerank) .*", page, re.M))
    assert rerank.startswith('[{"index":1,')
