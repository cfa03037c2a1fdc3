"""The shipped dashboard and alert rules, on a real Prometheus that scrapes a real server."""

import contextlib
import json
import math
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.ship.tools import tool
from tests.support.server import ROOT, Server, free_port, wait_for

pytestmark = pytest.mark.slow

MONITORING = ROOT / "deploy" / "monitoring"
STEADY = "import time\ndef predict(seconds: float) -> str:\n    time.sleep(seconds)\n    return 'done'"
STREAM = "def predict(text: str):\n    yield from text"
DYING = "import os\ndef predict(batch):\n    os._exit(1)"
SLOW = "import time\ndef predict(batch):\n    time.sleep(0.6)\n    return batch"


@contextlib.contextmanager
def prometheus(folder, server):
    """Yields a function that gives the values of a query, or none before Prometheus has started."""
    job = {"job_name": "relight", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(expression):
        with contextlib.suppress(httpx.TransportError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
            if reply.status_code != 503:
                assert reply.status_code == 200, f"{expression}: {reply.text}"
                values = [float(each["value"][1]) for each in reply.json()["data"]["result"]]
                return [value for value in values if not math.isnan(value)]
        return []

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            wait_for(lambda: query("up == 1"), "the first scrape")
            yield query
        finally:
            process.kill()


def test_every_panel_has_data_and_every_alert_finds_its_trouble(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    rules = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
    alerts = {rule["alert"]: rule["expr"] for rule in rules}
    with Server() as server, prometheus(tmp_path, server) as query, ThreadPoolExecutor(8) as pool:
        server.deploy("steady", STEADY)
        server.deploy("stream", STREAM)
        server.deploy("dying", DYING, config={"isolation": "process"})
        server.deploy("slow", SLOW, config={"jobQueueSize": 5})
        server.predict("steady", json=0.001), server.predict("stream", content=b"ab")
        wait_for(lambda: query("relight_first_piece_seconds_count"))
        assert [name for name, expression in alerts.items() if query(expression)] == []

        taken_s = []
        for _ in range(20):
            started = time.monotonic()
            server.predict("steady", json=0.11)
            taken_s.append(time.monotonic() - started)
        server.predict("stream", content=b"ab")
        wait_for(lambda: query('relight_response_seconds_count{model_name="steady"} == 21'))
        [p95] = query('histogram_quantile(0.95, relight_response_seconds_bucket{model_name="steady"})')
        assert 0.11 / 1.2 <= p95 <= max(taken_s) * 1.2

        for _ in range(3):
            server.predict("dying", content=b"x")
        server.deploy("broken", "raise OSError", {"synchronous": "false", "initial_workers": 0})
        server.admin.put("/models/broken", params={"min_worker": 1})
        for _ in range(12):
            pool.submit(server.predict, "slow", content=b"x")
        for name in "RelightQueueNearlyFull", *alerts.keys() - {"RelightDown", "RelightQueueNearlyFull"}:
            wait_for(lambda name=name: query(alerts[name]), name, timeout=30)
        for target in (target for panel in panels for target in panel["targets"]):
            expression = target["expr"].replace("$model", ".+").replace("$__rate_interval", "5m")
            assert query(expression), expression
        server.stop()
        wait_for(lambda: query(alerts["RelightDown"]))


def test_the_alerts_fire_for_lasting_trouble_and_for_nothing_else():
    command = [tool("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yml")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
