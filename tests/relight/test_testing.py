"""`relight.testing`, used as a handler's author would use it."""

import subprocess
import sys

import pytest

from relight import HTTPError
from relight.testing import Client, LoadError
from tests.app.cli.commands import write

FILES = {
    "count/handler.py": """
        import relight
        from words import split

        def predict(text: str, ask: str = ""):
            if ask:
                return relight.model(ask).predict(text=text)
            return {"words": len(split(text)), "mean": len(text) // len(split(text))}
    """,
    "count/words.py": "split = str.split",
    "spell.py": "def predict(text: str):\n    yield from text",
    "broken.py": "import absent_module",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path, FILES)
    monkeypatch.chdir(tmp_path)


def test_importing_relight_starts_nothing_and_imports_nothing_heavy():
    heavy = "{'torch', 'numpy', 'pydantic', 'starlette', 'app', 'workers'}"
    code = f"import sys, threading, relight; print(threading.active_count(), {heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1 set()"


def test_a_folder_answers_and_refuses_as_it_does_on_a_server(isolation):
    with Client("count", isolation=isolation) as client:
        assert client.predict(text="a b") == client.predict("a b") == {"words": 2, "mean": 1}
        assert (
            client.post(data={"text": "a"}).json()["words"]
            == client.get(params={"text": "a"}).json()["words"]
        )
        with pytest.raises(HTTPError, match="422: text: Input should be a valid string"):
            client.predict(text=1)
        with pytest.raises(HTTPError, match="503") as caught:
            client.predict(text="")
    assert "len(text) // len(split(text))" in caught.value.__notes__[0]


def test_a_stream_comes_in_pieces_or_joined():
    with Client("spell.py") as client:
        assert (list(client.stream("abc")), client.predict("abc")) == (["a", "b", "c"], "abc")


def test_other_models_are_real_or_are_stood_in_for():
    def refuse(body):
        raise HTTPError(429)

    with Client("count", models={"real": "spell.py", "echo": lambda body: body, "busy": refuse}) as client:
        assert client.predict(text="ab", ask="real") == "ab"
        assert client.predict(text="ab", ask="echo") == {"text": "ab"}
        with pytest.raises(HTTPError, match="429"):
            client.predict(text="ab", ask="busy")


def test_a_load_that_fails_raises_with_its_traceback():
    with pytest.raises(LoadError, match=r"(?s)absent_module.*broken\.py"):
        Client("broken.py")
