"""A folder is a model: what is packed behaves as what was served."""

import io
import zipfile

import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from app.cli.pack import pack
from tests.app.cli.commands import Serve, relight, sections, write
from tests.app.sources.test_requirements import WHEEL, wheel
from tests.support.faulty import error_of
from tests.support.server import wait_for

FILES = {
    "greet/handler.py": """
        import helper

        def load(model_dir, config):
            global words
            words = [(model_dir / "data/word.txt").read_text(), config["word"]]

        def predict(name: str):
            from tools.text import loud

            return [loud(name), helper.WORD, *words]
    """,
    "greet/helper.py": "WORD = 'old'",
    "greet/tools/text.py": "from tools.deep import loud",
    "greet/tools/deep.py": "loud = str.upper",
    "greet/data/word.txt": "data",
    "greet/model-config.yaml": "word: config",
    "greet/test_greet.py": "import pytest, subprocess",
    "greet/.env": "TOKEN=secret",
    "greet/env/pyvenv.cfg": "",
    "greet/env/lib/unknown.py": "import subprocess",
    "shrink/thumbnails.py": """
        from PIL.Image import Image

        def predict(image: Image, size: int) -> Image:
            return image.resize((size, size))
    """,
}
ANSWER = ["HELLO", "old", "data", "config"]


def packed(*arguments):
    (app := typer.Typer()).command()(pack)
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def server():
    targets = ["greet/", "shrink", "whole=greet/greet.mar", "script=script.mar", "--reload"]
    server = Serve(*targets, files=FILES)
    folder = server.home / "greet"
    packed(folder, "--export-path", folder)  # With its own archive in it, the folder is still one model.
    packed(folder / "handler.py", "--model-name", "script", "--export-path", server.home)
    with server:
        yield server


@pytest.mark.parametrize("model", ["greet", "whole", "script"])
def test_a_folder_and_its_archives_answer_alike(server, model):
    assert server.predict(model, json="hello").json() == ANSWER
    assert server.run_printed_curl(model) == '["HELLO","old","data","config"]'


def test_tests_and_a_virtual_environment_in_the_folder_do_not_cost_it_its_thread(server):
    assert "in a thread" in sections(server.log)["greet"]


def test_secrets_environments_and_earlier_archives_are_not_packed(server, tmp_path):
    result = packed(server.home / "greet", "--export-path", tmp_path)
    for listed in "/.env (hidden)", "/env (a virtual environment)", "/greet.mar (an archive)":
        assert listed in result.output
    with zipfile.ZipFile(tmp_path / "greet.mar") as archive:
        assert not [name for name in archive.namelist() if name.startswith((".env", "env/", "greet.mar"))]


def test_the_curl_line_for_a_picture_works_as_printed(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.run_printed_curl("shrink")
    assert Image.open(io.BytesIO((tmp_path / "reply.png").read_bytes())).size == (1, 1)


def test_a_reload_changes_helpers_types_and_the_schema(server):
    write(server.home, {"greet/helper.py": "WORD = 'new'"})
    wait_for(lambda: server.predict("greet", json="a").json()[1] == "new", "the new helper")
    write(server.home, {"shrink/thumbnails.py": "async def predict(count: int): return count"})
    wait_for(lambda: server.predict("shrink", json={"count": 2}).is_success, "the new handler")
    assert error_of(server.predict("shrink", json={}), 422) == "count: Field required"
    operation = server.client.get("/openapi.json").json()["paths"]["/predictions/shrink"]["post"]
    assert operation["requestBody"]["content"]["application/json"]["example"] == {"count": 1}


def test_check_sends_the_schemas_example_and_excuses_what_it_cannot_know(tmp_path):
    handlers = {
        "picky.py": "from relight import HTTPError\ndef predict(user: str): raise HTTPError(404, 'Who?')",
        "caller.py": "import relight\ndef predict(n: int): return relight.model('other').predict(n)",
        "crashes.py": "def predict(n: int): return n / 0",
        "two/a.py": "def predict(n: int): ...",
        "two/b.py": "def predict(n: int): ...",
    }
    write(tmp_path, FILES | handlers)
    reports = sections(
        relight("check", "greet", "picky.py", "caller.py", "crashes.py", "two", cwd=tmp_path).stdout
    )
    for model, facts in {
        "greet": ["passed", '{"name": "hello"}', "HELLO"],
        "picky": ["passed", "refused the example (404: Who?)"],
        "caller": ["passed", "calls another model"],
        "crashes": ["FAILED", "ZeroDivisionError"],
        "two": ["FAILED", "several handlers (a.py, b.py)"],
    }.items():
        assert all(fact in reports[model] for fact in facts), reports[model]


@pytest.mark.slow
def test_a_folders_requirements_are_installed_when_asked_for(tmp_path):
    handler = "from dep import WORD\ndef predict(n: int): return WORD"
    write(tmp_path, {"m/handler.py": handler, "m/requirements.txt": f"./{WHEEL}"})
    (tmp_path / "m" / WHEEL).write_bytes(wheel("dep", "WORD = 'installed'"))
    assert "--install-requirements" in relight("check", "m", cwd=tmp_path).stdout
    packed(tmp_path / "m", "--export-path", tmp_path)
    done = relight("check", "m", "m.mar", "--install-requirements", cwd=tmp_path, env={"PIP_NO_INDEX": "1"})
    assert done.stdout.count("answer     installed") == 2, done.stdout
