"""Runs `on_ray_data.py` where nothing can leave the machine, with the switches of the test of Ray Serve."""

import sys

import pytest

from tests.app.ray_serve.test_cluster import SWITCHES
from tests.support.isolation import run_isolated

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")]


@pytest.mark.timeout(600)
def test_a_predictor_scores_a_dataset_and_calls_nothing_beyond_loopback():
    inside = ["tests/app/files/on_ray_data.py"]
    assert run_isolated(inside, SWITCHES, {"ray_bootstrap_config.yaml": "{}"}) == set()
