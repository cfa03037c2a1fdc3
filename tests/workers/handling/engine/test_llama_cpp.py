"""The real llama-server, asked by OpenAI's own client. `.ci/install-tools` installs it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.app.cli.commands import Serve, relight
from tests.ship.tools import tool
from tests.support.server import Server, wait_for
from tests.workers.handling.engine import tiny_gguf
from tests.workers.handling.engine.support import wait_failure, wait_gone

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # /v1/completions is.

CLIENTS_KEY = "key-for-clients"
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}], "temperature": 0}
ENDLESS = HELLO | {"extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return tiny_gguf.write(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module")
def env():
    path = f"{Path(tool('llama-server')).parent}{os.pathsep}{os.environ['PATH']}"
    # With one thread it never spins on a core that another test needs. With a shift it can go on for ever.
    return {"PATH": path, "LLAMA_ARG_THREADS": "1", "LLAMA_ARG_CONTEXT_SHIFT": "1"}


@pytest.fixture(scope="module")
def server(gguf, env):
    with Serve(str(gguf), settings={"inference_key": CLIENTS_KEY}, env=env) as running:
        yield running


def client_of(server, key=CLIENTS_KEY):
    http = httpx.Client(trust_env=False, timeout=60)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


def engine_of(server, model="tiny"):
    return psutil.Process(server.wait_ready(model)["workers"][0]["pid"])


def direct(server, *, with_key=True):
    """A client of the engine's own socket."""
    engine = engine_of(server)
    headers = {"authorization": f"Bearer {engine.environ()['LLAMA_API_KEY']}"} if with_key else {}
    transport = httpx.HTTPTransport(uds=engine.cmdline()[engine.cmdline().index("--host") + 1])
    return httpx.Client(base_url="http://localhost", headers=headers, transport=transport)


def test_a_gguf_file_answers_as_its_engine_does(server):
    asked = HELLO | {"max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    with client_of(server) as client, direct(server) as engine:
        own = engine.post("/v1/chat/completions", json=asked | {"cache_prompt": False}).json()
        whole = client.chat.completions.create(**asked, extra_body={"cache_prompt": False})
        pieces = list(client.chat.completions.create(**asked, stream=True))
        assert [model.id for model in client.models.list()] == ["tiny"]
    assert whole.to_dict()["choices"] == own["choices"] and whole.to_dict().keys() == own.keys()
    text = whole.choices[0].message.content
    assert len(text) == 12 and text == "".join(piece.choices[0].delta.content or "" for piece in pieces)


def test_its_own_parameters_and_errors_pass(server):
    with client_of(server) as client:
        grammar = {"grammar": 'root ::= "lamp"'}
        (choice,) = client.completions.create(model="tiny", prompt="a", extra_body=grammar).choices
        assert choice.text == "lamp"
        with pytest.raises(openai.BadRequestError) as refusal:
            client.completions.create(model="tiny", prompt="a" * 2 * tiny_gguf.CONTEXT)
    assert refusal.value.body["n_ctx"] == tiny_gguf.CONTEXT


def test_many_clients_each_get_their_own_answer(server):
    def ask(letter):
        grammar = {"grammar": f'root ::= "{letter * 20}"'}
        pieces = client.completions.create(model="tiny", prompt="a", stream=True, extra_body=grammar)
        return "".join(piece.choices[0].text for piece in pieces)

    with client_of(server) as client, ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, "abcdefghijklmnop")) == [each * 20 for each in "abcdefghijklmnop"]


def test_both_keys_are_enforced_and_the_engines_is_not_shown(server):
    with client_of(server, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**HELLO)
    with direct(server, with_key=False) as engine:
        assert engine.post("/v1/chat/completions", json=HELLO).status_code == 401
    engine = engine_of(server)
    assert engine.environ()["LLAMA_API_KEY"] not in server.log + " ".join(engine.cmdline())
    assert engine.net_connections("tcp") == []


def test_a_client_that_leaves_frees_its_slot(server):
    def is_busy():
        return any(slot["is_processing"] for slot in engine.get("/slots").json())

    with client_of(server) as client, direct(server) as engine:
        with client.chat.completions.create(**ENDLESS) as pieces:
            next(pieces)
            assert is_busy()
        wait_for(lambda: not is_busy(), "the generation to stop")


@pytest.mark.parametrize(("harm", "kind"), [("kill", "SIGKILL"), ("suspend", "Frozen")])
def test_it_comes_back_and_says_why(server, harm, kind):
    engine = engine_of(server)
    with client_of(server) as client:
        pieces = client.chat.completions.create(**ENDLESS)
        getattr(engine, harm)()
        with pytest.raises(openai.APIError, match="Worker died: the engine"):
            list(pieces)
        assert client.chat.completions.create(**HELLO, max_tokens=3).usage.completion_tokens == 3
    assert "slot" in wait_failure(server, "tiny", kind)["traceback"]
    wait_gone([engine])


def test_a_command_with_a_port_and_a_file_for_embeddings_end_with_the_server(gguf, env):
    command = ["llama-server", "-m", gguf.name, "--host", "127.0.0.1", "--port", "{port}"]
    models = [
        {"name": "tiny", "command": command, "cwd": gguf.parent},
        {"name": "vectors", "url": gguf, "task": "embeddings", "env": {"LLAMA_ARG_POOLING": "mean"}},
    ]
    with Server({"models": models, "device": "cpu"}, env=env) as server, client_of(server) as client:
        assert client.chat.completions.create(**HELLO, max_tokens=3).choices[0].finish_reason == "length"
        found = client.embeddings.create(model="vectors", input=["one", "two"]).data
        assert [len(each.embedding) for each in found] == [tiny_gguf.WIDTH] * 2
        engines = [engine_of(server, name) for name in ("tiny", "vectors")]
        server.process.kill()
        wait_gone(engines)


def test_check_tries_a_file_and_says_why_a_damaged_one_fails(gguf, env, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(gguf.read_bytes()[:-1000])
    sample = tmp_path / "sample.json"
    sample.write_text(json.dumps({"prompt": "a", "grammar": 'root ::= "lamp"'}))
    good, bad = (relight("check", file, "-s", sample, cwd=tmp_path, env=env) for file in (gguf, damaged))
    assert good.returncode == 0 and "lamp" in good.stdout, good.stdout + good.stderr
    assert bad.returncode == 1 and "corrupted or incomplete" in " ".join(bad.stdout.split()), bad.stdout
