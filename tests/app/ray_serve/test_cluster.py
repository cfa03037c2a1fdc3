"""Runs `on_a_cluster.py` where Ray makes no outside call, and could reach nothing if it did.

What Ray 2.61 calls by default, and what switches each call off:

- Cloud metadata addresses (`usage_lib.get_cluster_config_to_report`): ~/ray_bootstrap_config.yaml exists.
- The usage report (`UsageStatsHead`): statistics are off, and `ray.init()` started the cluster.
- A public DNS address, to find the node's own (`services.get_node_ip_address`): the node is localhost.
- TPU metadata (`accelerators/tpu.py`): the node is said to have none.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.server import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")]

# Its own process ids too, so that the whole cluster ends with the test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SWITCHES = {
    "RAY_ADDRESS": "local",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_OVERRIDE_RESOURCES": '{"TPU": 0, "CPU": 4, "object_store_memory": 100000000}',
}
PATIENCE = {  # For a busy machine.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}


@pytest.mark.timeout(900)
def test_replicas_on_a_real_cluster():
    with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as home:  # Short: Ray puts sockets in it.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home, "RAY_TMPDIR": home}
        inner = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
        command = [*UNSHARE, "tini", "--", *LOOPBACK_UP, *inner, "tests/app/ray_serve/on_a_cluster.py"]
        assert subprocess.run(command, cwd=ROOT, env=env | SWITCHES | PATIENCE).returncode == 0
