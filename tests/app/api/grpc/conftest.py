import pytest

from tests.app.api.grpc.support import HANDLER, GrpcServer
from tests.support.server import wait_for


@pytest.fixture(scope="package")
def server():
    """One server for these tests, with the model `m`. No call may leave a complaint from gRPC in its log."""
    with GrpcServer({"max_request_size": 5_000_000, "max_response_size": 6_000_000}) as running:
        running.deploy("m", HANDLER)
        yield running
    assert "grpc._cython" not in running.log and "Failed to answer" not in running.log, running.log


class Gate:
    """Holds the handler of a request that has it as the input `hold`."""

    def __init__(self, path):
        self._path = path

    def __str__(self):
        return str(self._path)

    def open(self):
        self._path.touch()

    def wait_held(self):
        wait_for(self._path.with_suffix(".held").exists, "the handler to get the request")

    def wait_client_left(self):
        wait_for(self._path.with_suffix(".left").exists, "the handler to learn that its client left")


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()
