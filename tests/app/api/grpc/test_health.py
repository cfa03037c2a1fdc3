import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.app.api.grpc.support import HANDLER, GrpcServer, failure
from tests.support.server import TIMEOUT_S, write_mar

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.mark.parametrize("name", ["", "liveness", "readiness", "inference.GRPCInferenceService"])
def test_a_healthy_server_is_serving(server, name):
    assert HealthStub(server.channel).Check(HealthCheckRequest(service=name)).status == SERVING


def test_a_service_of_another_port_is_unknown(server):
    stub = HealthStub(server.management_channel)
    request = HealthCheckRequest(service="inference.GRPCInferenceService")
    assert failure(stub.Check, request)[0] == "NOT_FOUND"
    assert next(stub.Watch(request)).status == HealthCheckResponse.SERVICE_UNKNOWN


def test_a_watch_follows_loading_and_shutdown_without_a_key(gate):
    server = GrpcServer({"inference_key": "secret", "shutdown_timeout": 600})
    slow = f"    import os, time\n    while not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    write_mar(server.store / "m.mar", slow + HANDLER)
    with server:
        stub = HealthStub(server.channel)
        changes = stub.Watch(HealthCheckRequest(), timeout=TIMEOUT_S)
        assert next(changes).status == NOT_SERVING
        assert stub.Check(HealthCheckRequest(service="liveness")).status == SERVING
        gate.open()
        assert next(changes).status == SERVING
        server.stop()
        assert next(changes).status == NOT_SERVING
        assert failure(next, changes) == ("UNAVAILABLE", "The server is shutting down")
