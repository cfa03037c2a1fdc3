"""The server contacts no host that the user did not name. tests/app/ray_serve shows the same under Ray."""

import sys

import pytest

from tests.support.isolation import run_isolated

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")]

INSIDE = "tests/ship/without_network.py"


@pytest.mark.timeout(900)
def test_no_extra_connects_or_looks_up_a_name_beyond_loopback():
    assert run_isolated([INSIDE, "-k", "not control"]) == set()


def test_a_childs_native_connection_and_its_name_look_up_would_be_noticed():
    assert run_isolated([INSIDE, "-k", "control"]) == {"192.0.2.1:50051", "127.0.0.1:53"}
