import pytest

from tests.app.workflows.support import CHAIN, NODES, deploy
from tests.support.server import Server, write_mar


@pytest.fixture(scope="module")
def server():
    """It has model.mar in its store, and serves the workflow `chain`."""
    with Server() as running:
        write_mar(running.store / "model.mar", NODES)
        deploy(running, "chain", CHAIN)
        yield running
