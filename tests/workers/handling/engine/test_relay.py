"""Requests and replies pass through intact, and what cannot pass is refused by name."""

import gzip
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.server import KEY, Server, wait_for
from tests.workers.handling.engine.support import CHAT, chat, declared, engine_of, stream

ODD_ARGUMENTS = ["$HOME; echo `id`", " a b ", "*", '{"json": {"port": 1}}']


@pytest.fixture(scope="module")
def server():
    models = [
        declared("chat", "{name}", *ODD_ARGUMENTS, max_batch_delay_ms=60_000),
        declared("vectors", "--no-health", on_port=True, task="embeddings", batch_size=1),
    ]
    env = {"RELIGHT_MANAGEMENT_KEY": KEY}
    with Server({"models": models, "management_key": None, "max_response_size": 10**5}, env=env) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "route"),
    [
        (CHAT, CHAT),
        ("/hf/chat/v1/chat/completions", CHAT),
        ("/v1/completions", "/v1/completions"),
        ("/v1/embeddings", "/v1/embeddings"),
        ("/embeddings", "/v1/embeddings"),
        ("/v2/rerank", "/v1/rerank"),
        ("/rerank", "/v1/rerank"),
        ("/predictions/chat", CHAT),
        ("/predictions/vectors", "/v1/embeddings"),
        ("/predictions/chat/1.0/v1/completions", "/v1/completions"),
    ],
)
def test_the_body_arrives_byte_for_byte(server, path, route):
    body = '{ "model":"chat", "seed": 123456789012345678901234567890, "new": [1.10, "é"], "documents": [] }'
    seen = server.client.post(path, content=body, headers={"content-type": "application/json"}).json()
    assert (seen["path"], seen["body"]) == (route, body)


def test_a_compressed_body_arrives_plain(server):
    headers = {"content-type": "application/json", "content-encoding": "gzip"}
    for path in CHAT, "/predictions/chat":
        seen = server.client.post(path, content=gzip.compress(b'{"n": 2}'), headers=headers).json()
        assert seen["body"] == '{"n": 2}'


def test_the_task_says_which_engine_an_unnamed_request_is_for(server):
    found = [server.client.post(path, json={}).json()["pid"] for path in (CHAT, "/v1/embeddings")]
    assert found == [server.describe(name)["workers"][0]["pid"] for name in ("chat", "vectors")]


@pytest.mark.parametrize("status", [400, 429, 500])
def test_the_engines_own_error_reaches_the_client(server, status):
    error = {"error": {"message": "no", "its_own": [1]}}
    response = chat(server, "chat", do="refuse", status=status, **{"with": error})
    assert (response.status_code, response.json(), response.headers["retry-after"]) == (status, error, "7")
    assert f'status="{status}"' in server.admin.get("/metrics").text
    assert server.describe("chat")["restarts"] == 0


def test_a_stream_comes_as_it_is_made(server, gate):
    with stream(server, "chat", do="wait", gate=str(gate)) as response:
        lines = filter(None, response.iter_lines())
        assert "pid" in json.loads(next(lines).removeprefix("data: "))
        gate.touch()
        assert list(lines)[-1] == "data: [DONE]"
    assert response.headers["content-type"] == "text/event-stream"
    assert response.headers["x-accel-buffering"] == "no"


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_leaves_cancels(server, streams):
    asked = {"model": "chat", "do": "hang", "stream": streams, "tag": (tag := f"leaver-{streams}")}
    with pytest.raises(httpx.ReadTimeout):
        server.wait_ready("chat")
        server.client.post(CHAT, json=asked, timeout=httpx.Timeout(60, read=0.5))
    server.wait_log(f"dropped {tag}")


def test_requests_overlap_up_to_the_batch_size(server, gate):
    def ask(model):
        return chat(server, model, do="wait", gate=str(gate), tag=f"held-{model}").status_code

    with ThreadPoolExecutor(6) as clients:
        statuses = clients.map(ask, ["chat", "vectors"] * 3)
        server.wait_log("got held-chat", 3)
        wait_for(lambda: server.describe("vectors")["jobQueueStatus"]["pendingRequests"] == 2)
        gate.touch()
    assert list(statuses) == [200] * 6


def test_a_reply_that_breaks_off_or_is_too_large_fails_alone(server):
    engine = engine_of(server, "chat")
    broken, large = chat(server, "chat", do="hang up", tag="once"), chat(server, "chat", text="x" * 10**5)
    assert (broken.status_code, large.status_code) == (502, 500)
    assert "max_response_size" in large.text
    assert server.log.count("got once") == 1 and engine_of(server, "chat") == engine


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/predictions/chat/1.0/slots", 404, "is passed only /v1/chat/completions"),
        ("/predictions/chat/1.0/v1/models/..%2F..%2Fslots", 404, "is passed only"),
        ("/predictions/chat?seed=1", 400, "put 'seed' into that"),
        ("/explanations/chat", 400, "no explanations"),
    ],
)
def test_what_cannot_pass_is_refused(server, path, status, words):
    response = server.client.post(path, json={})
    assert response.status_code == status and words in response.text


def test_no_shell_reads_the_command(server):
    assert chat(server, "chat").json()["argv"][2:] == ["chat", *ODD_ARGUMENTS]
    assert engine_of(server, "chat").cwd() == str(server.root)  # The configuration's folder.


def test_the_engine_has_a_key_of_its_own_and_none_of_ours(server):
    secrets = {"authorization": f"Bearer {KEY}", "x-api-key": "a-clients-own"}
    response = server.client.post(CHAT, json={"model": "chat"}, headers=secrets)
    assert KEY not in response.text and "a-clients-own" not in response.text
    key, engine = response.json()["env"]["VLLM_API_KEY"], engine_of(server, "chat")
    assert len(key) >= 32 and key != chat(server, "vectors").json()["env"]["VLLM_API_KEY"]
    family = [engine, *psutil.Process(server.process.pid).children(recursive=True)]
    assert not any(key in word for process in family for word in process.cmdline())
    assert key not in server.admin.get("/models/chat").text + server.log


def test_nobody_can_go_round_the_server(server):
    folder = Path(chat(server, "chat").json()["argv"][1]).parent
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    port = chat(server, "vectors").json()["argv"][1]
    assert httpx.post(f"http://127.0.0.1:{port}{CHAT}", json={}, trust_env=False).status_code == 401
