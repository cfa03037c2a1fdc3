import sys

import psutil

from tests.support import engine
from tests.support.server import is_gone, wait_for

CHAT = "/v1/chat/completions"


def declared(name, *flags, on_port=False, **options):
    """A `[[models]]` table for the test engine."""
    address = ["--port", "{port}"] if on_port else ["--uds", "{socket}"]
    command = [sys.executable, "-S", engine.__file__, *address, *map(str, flags)]
    return {"name": name, "command": command, "env": {"VLLM_API_KEY": "{key}"}, **options}


def chat(server, model, **fields):
    return server.client.post(CHAT, json={"model": model, **fields})


def stream(server, model, **fields):
    return server.client.stream("POST", CHAT, json={"model": model, "stream": True, **fields})


def engine_of(server, model):
    response = chat(server, model)
    assert response.status_code == 200, response.text
    return psutil.Process(response.json()["pid"])


def wait_failure(server, model, kind):
    return wait_for(lambda: [each for each in server.describe(model)["failures"] if each["type"] == kind])[0]


def wait_gone(processes):
    wait_for(lambda: all(map(is_gone, processes)), "the engine's processes to end")
