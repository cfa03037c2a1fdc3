import signal
import subprocess

import grpc
import pytest

from tests.app.api.grpc.support import ADMIN, HANDLER, NO_PROXY, GrpcServer, duplex, failure, prediction
from tests.support.server import TIMEOUT_S, Server, free_port, wait_for, write_mar

PREDICTIONS = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"


def refusal_to_start(server):
    with pytest.raises(RuntimeError, match="the server exited"), server:
        pass
    assert "Traceback" not in server.log
    return server.log


@pytest.fixture
def without_grpc(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['grpc'] = None")
    return {"PYTHONPATH": tmp_path}


def test_nothing_imports_grpc_without_an_address():
    with Server(env={"PYTHONPROFILEIMPORTTIME": 1}) as server:
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "app.api.grpc" in imported and not imported & {"grpc", "google.protobuf"}


def test_a_missing_library_is_named_with_its_install_command(without_grpc):
    assert "pip install 'relight[grpc]'" in refusal_to_start(GrpcServer(env=without_grpc))


def test_a_port_that_another_grpc_server_has_is_refused():
    sharing = grpc.server(None)  # With gRPC's defaults, which offer to share the port.
    address = f"127.0.0.1:{sharing.add_insecure_port('127.0.0.1:0')}"
    sharing.start()
    try:
        log = refusal_to_start(GrpcServer({"grpc_management_address": address}))
    finally:
        sharing.stop(None)
    assert f"Cannot listen for gRPC on {address} (grpc_management_address)" in log and "in use" in log


def test_no_other_server_can_share_our_port(server):
    with pytest.raises(RuntimeError, match="Failed to bind"):
        grpc.server(None).add_insecure_port(server.target)


def test_a_certificate_that_cannot_be_used_is_named(tmp_path):
    (certificate := tmp_path / "bad.pem").write_text("not a certificate")
    log = refusal_to_start(GrpcServer({"enable_grpc_ssl": True, "certificate_file": certificate}))
    assert f"Cannot use certificate_file {certificate}" in log


def test_shutdown_finishes_calls_in_hand_and_takes_no_more(gate):
    with GrpcServer({"shutdown_timeout": 600}) as server:
        server.deploy("m", HANDLER)
        with (
            duplex(server.inference.StreamPredictions2) as (send_busy, busy),
            duplex(server.inference.StreamPredictions2) as (send_idle, idle),
        ):
            send_idle(prediction())
            next(idle)
            send_busy(prediction(hold=gate, echo="streamed"))
            gate.wait_held()
            queued = server.inference.Predictions.future(prediction(echo="queued"))
            wait_for(lambda: server.describe("m")["jobQueueStatus"]["pendingRequests"])
            server.process.send_signal(signal.SIGTERM)

            assert failure(next, idle) == ("UNAVAILABLE", "The server is shutting down")
            assert failure(server.ask)[0] == "UNAVAILABLE"
            gate.open()
            assert next(busy).prediction == b"streamed"
            assert failure(next, busy) == ("UNAVAILABLE", "The server is shutting down")
            assert queued.result(TIMEOUT_S).prediction == b"queued"
        server.process.wait(TIMEOUT_S)
        assert "Traceback" not in server.log


def test_shutdown_gives_up_on_a_call_at_its_timeout(gate):
    with GrpcServer({"shutdown_timeout": 0.2}) as server:
        server.deploy("m", HANDLER)
        call = server.inference.Predictions.future(prediction(hold=gate))
        gate.wait_held()
        server.stop()
        assert call.code().name == "UNAVAILABLE" and "shutdown_timeout" in call.details()


class TestLockedDown:
    """TLS with an elliptic-curve key, an inference key, no model API, and one address for every service."""

    @pytest.fixture(scope="class")
    @staticmethod
    def locked(tmp_path_factory):
        folder = tmp_path_factory.mktemp("tls")
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out crt"
        names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
        address = f"127.0.0.1:{free_port()}"
        settings = {
            "grpc_inference_address": address,
            "grpc_management_address": address,
            "enable_grpc_ssl": True,
            "certificate_file": folder / "crt",
            "private_key_file": folder / "key",
            "inference_key": "secret",
            "enable_model_api": False,
            "upload_timeout": 1,
            "max_request_size": 2**40,
        }
        server = GrpcServer(settings, credentials=grpc.ssl_channel_credentials((folder / "crt").read_bytes()))
        write_mar(server.store / "m.mar", HANDLER)
        with server:
            yield server

    def test_the_inference_key_predicts_but_changes_nothing(self, locked):
        key = [("authorization", "Bearer secret")]
        assert locked.ask(metadata=key) == b"done"
        assert '"m"' in locked.manage("ListModels", key)
        assert failure(locked.manage, "ScaleWorker", key, model_name="m")[0] == "UNAUTHENTICATED"

    def test_only_health_checks_go_without_a_key(self, locked):
        from app.api.grpc import inference, management, oip

        codes = {
            (name, method): locked.channel.unary_stream(f"/{name}/{method}")(b"", timeout=TIMEOUT_S)
            for service in (inference.service, management.service, oip.service)
            for name in (service.name, *service.aliases)
            for method in service.methods
        }
        for (_, method), call in codes.items():
            if method in ("ServerLive", "ServerReady"):
                assert list(call)
            else:
                assert failure(list, call)[0] == "UNAUTHENTICATED", method

    @pytest.mark.parametrize("method", ["RegisterModel", "UnregisterModel"])
    def test_the_model_api_stays_off(self, locked, method):
        code, details = failure(locked.manage, method, model_name="m")
        assert code == "PERMISSION_DENIED" and "enable_model_api" in details

    def test_a_request_that_never_comes_times_out(self, locked):
        with duplex(locked.channel.stream_stream(PREDICTIONS), metadata=ADMIN) as (_, replies):
            code, details = failure(next, replies)
        assert code == "DEADLINE_EXCEEDED" and "upload_timeout" in details

    def test_plain_text_is_refused(self, locked):
        with grpc.insecure_channel(locked.target, NO_PROXY) as channel:
            assert failure(channel.unary_unary("/grpc.health.v1.Health/Check"), b"")[0] == "UNAVAILABLE"
