import pytest

pytest.register_assert_rewrite("tests.app.workflows.support")

from tests.app.workflows.support import CHAIN, NODES, deploy  # noqa: E402
from tests.support.server import Server, write_mar  # noqa: E402


@pytest.fixture(scope="module")
def server():
    """It has model.mar in its store, and serves the workflow `chain`."""
    with Server() as running:
        write_mar(running.store / "model.mar", NODES)
        deploy(running, "chain", CHAIN)
        yield running
