"""The built-in vision handlers, served from real archives, against what TorchServe answered."""

import json

import pytest

from tests.support.server import Server
from tests.workers.compat import vision_cases

pytestmark = pytest.mark.slow

EXPECTED = json.loads(vision_cases.ANSWERS.read_text())


@pytest.fixture(scope="module")
def server():
    server = Server({"default_workers_per_model": 1})
    vision_cases.build(server.store)
    with server:
        for name in vision_cases.HANDLERS:
            server.wait_ready(name)
        yield server


def flat(value):
    """Keys, lengths and numbers in their order, so that one comparison covers shape and content."""
    if isinstance(value, dict):
        return [part for key, item in value.items() for part in (key, *flat(item))]
    if isinstance(value, list):
        return [f"list of {len(value)}", *(part for item in value for part in flat(item))]
    return [value]


@pytest.mark.parametrize("case", vision_cases.cases())
def test_the_answer_is_torchserves(server, case):
    answer = vision_cases.answer(server.client, case)
    assert flat(answer) == [
        part if isinstance(part, str) else pytest.approx(part, rel=1e-4, abs=1e-6)
        for part in flat(EXPECTED[case])
    ]


def test_a_client_hears_why_its_image_was_refused(server):
    response = server.predict("Classifier", content=b"not a picture")
    assert response.status_code == 400
    assert "not an image" in response.json()["message"]
