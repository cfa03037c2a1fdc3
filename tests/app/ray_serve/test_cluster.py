"""Runs `on_a_cluster.py` where Ray makes no outside call, and could reach nothing if it did.

What Ray 2.61 calls by default, and what switches each call off:

- Cloud metadata addresses (`usage_lib.get_cluster_config_to_report`): ~/ray_bootstrap_config.yaml exists.
- The usage report (`UsageStatsHead`): relight turns statistics off, and `ray.init()` started the cluster.
- A public DNS address, to find the node's own (`services.get_node_ip_address`): the node is localhost.
- TPU metadata (`accelerators/tpu.py`): the node is said to have none.
"""

import sys

import pytest

from tests.support.isolation import run_isolated
from tests.support.postgres import Postgres

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")]

SWITCHES = {
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_OVERRIDE_RESOURCES": '{"TPU": 0, "CPU": 4, "object_store_memory": 100000000}',
}
PATIENCE = {  # For a busy machine.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}


@pytest.mark.timeout(900)
def test_replicas_on_a_real_cluster_call_nothing_beyond_loopback():
    inside = ["tests/app/ray_serve/on_a_cluster.py"]
    with Postgres() as postgres:
        env = SWITCHES | PATIENCE | {"RELIGHT_JOB_DATABASE": postgres.new_database(by_socket=True)}
        assert run_isolated(inside, env, {"ray_bootstrap_config.yaml": "{}"}) == set()
