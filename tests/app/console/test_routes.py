import re

import pytest

from app.api.console import FILES
from tests.support.server import Server, free_port

FAILS = "def handle(data, context):\n    return data and 1 / 0"
INFERENCE = {"Authorization": "Bearer for-predictions"}


@pytest.fixture(scope="module")
def server():
    with Server({"inference_key": "for-predictions"}) as server:
        server.deploy("fails", FAILS)
        yield server


def test_the_page_and_all_that_it_loads_need_no_key_and_carry_the_policy(server):
    assets = [f"/console/assets/{file.name}" for file in FILES.iterdir() if file.name != "index.html"]
    for path in "/console", *assets:
        response = server.client.get(path)
        assert response.status_code == 200, path
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)", response.text)


def test_a_trailing_slash_leads_to_the_page(server):
    assert server.client.get("/console/", follow_redirects=True).url.path == "/console"


@pytest.mark.parametrize("name", ["absent.js", "..%2Fmain.py", "%2E%2E", "%00"])
def test_only_the_consoles_own_files_are_served(server, name):
    assert server.client.get(f"/console/assets/{name}").status_code == 404


def test_data_needs_the_keys_that_the_api_does(server):
    assert server.client.get("/console/state").status_code == 401
    assert server.client.post("/console/predictions/fails/1.0").status_code == 401
    assert server.client.post("/console/predictions/fails/1.0", headers=INFERENCE).status_code == 503

    reader = server.client.get("/console/state?model=fails/1.0", headers=INFERENCE)
    [model] = reader.json()["models"]
    assert [model["totals"][name] for name in ("requests", "errors", "rejected")] == [2, 1, 1]
    assert model["failures"][0]["type"] == "ZeroDivisionError"
    assert "1 / 0" not in reader.text
    [model] = server.admin.get("/console/state?model=fails/1.0").json()["models"]
    assert (
        'File "handler.py", line 2, in handle\n    return data and 1 / 0' in model["failures"][0]["traceback"]
    )


def test_a_browser_at_the_bare_address_is_shown_the_way(server):
    browser = {"Accept": "text/html,*/*"}
    assert server.client.get("/", headers=browser, follow_redirects=True).url.path == "/console"
    assert server.client.get("/").headers["content-type"] == "application/json"
    port = free_port()
    with Server({"management_address": f"http://127.0.0.1:{port}"}) as apart:
        assert f"port {port}" in apart.client.get("/", headers=browser).text
        assert apart.client.get(f"http://127.0.0.1:{port}", headers=browser).headers["location"] == "/console"
        apart.wait_log(f"The console is at http://127.0.0.1:{port}/console")
