"""The gRPC inference and management services, and TLS.

Messages are written as {field number: value} and encoded by hand, so grpcio is all that is
needed, and the checks do not lean on the server's own .proto files.
"""

import json
import queue
import ssl
import subprocess

import httpx
import pytest

from tests.conformance.harness import HOST, TIMEOUT, Server, wait_for, write_mar

grpc = pytest.importorskip("grpc")

SERVICES = {
    "grpc_inference": "org.pytorch.serve.grpc.inference.InferenceAPIsService",
    "grpc_management": "org.pytorch.serve.grpc.management.ManagementAPIsService",
}
NO_PROXY = [("grpc.enable_http_proxy", 0)]

HANDLER = """
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data is None:
            return None
        row = data[0]
        if "raise" in row:
            raise PredictionException("told to fail", int(row["raise"]))
        for piece in row.get("pieces", b"").split():
            send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
        if "raw" in row:
            return [row["raw"]]
        return [{
            "inputs": {name: value.decode() for name, value in row.items()},
            "version": context.manifest["model"]["modelVersion"],
            "sequence": context.get_sequence_id(0),
        }]
"""


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(fields: dict) -> bytes:
    """Ints and bools become varints, dicts nested messages, lists repeated fields."""
    out = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                out += varint(number << 3) + varint(value)
                continue
            if not isinstance(value, bytes):
                value = encode(value) if isinstance(value, dict) else value.encode()
            out += varint(number << 3 | 2) + varint(len(value)) + value
    return out


def first_field(message: bytes) -> bytes:
    """Field 1, which holds the payload of every response used here."""
    assert message[0] == 1 << 3 | 2, message
    end = next(index for index in range(1, len(message)) if message[index] < 128) + 1
    length = sum((byte & 127) << 7 * place for place, byte in enumerate(message[1:end]))
    return message[end : end + length]


def prediction(model: str, inputs: dict, version: str = "") -> dict:
    return {1: model, 2: version, 3: [{1: name, 2: value} for name, value in inputs.items()]}


class Client:
    def __init__(self, server, listener, credentials=None):
        target = f"{HOST}:{server.ports[listener]}"
        self.service = SERVICES[listener]
        self.channel = (
            grpc.secure_channel(target, credentials, NO_PROXY)
            if credentials
            else grpc.insecure_channel(target, NO_PROXY)
        )

    def __enter__(self):
        grpc.channel_ready_future(self.channel).result(TIMEOUT)
        return self

    def __exit__(self, *exc_info):
        self.channel.close()

    def call(self, method, request, kind="unary_unary", **options):
        rpc = getattr(self.channel, kind)(f"/{self.service}/{method}", encode, first_field)
        return rpc(request, timeout=TIMEOUT, **options)

    def error(self, method, request, **options):
        with pytest.raises(grpc.RpcError) as caught:
            self.call(method, request, **options)
        return caught.value


class TestServices:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with Server() as server:
            server.deploy("m", HANDLER)
            yield server

    @pytest.fixture
    def inference(self, server):
        with Client(server, "grpc_inference") as client:
            yield client

    @pytest.fixture
    def management(self, server):
        with Client(server, "grpc_management") as client:
            yield client

    def test_ping(self, inference):
        assert json.loads(inference.call("Ping", {}))["status"] == "Healthy"

    def test_input_map_is_the_row_and_the_output_comes_back_as_bytes(self, inference):
        inputs = {"data": '{"left": "undecoded"}', "other": "é"}
        assert json.loads(inference.call("Predictions", prediction("m", inputs)))["inputs"] == inputs
        blob = bytes(range(256)) * 1024
        assert inference.call("Predictions", prediction("m", {"raw": blob})) == blob

    def test_errors_become_status_codes(self, inference):
        expected = {"400": "INVALID_ARGUMENT", "404": "NOT_FOUND", "503": "UNAVAILABLE"}
        for http_code, grpc_code in expected.items():
            error = inference.error("Predictions", prediction("m", {"raise": http_code}))
            assert error.code().name == grpc_code
            assert "told to fail" in error.details()
        assert "absent" in inference.error("Predictions", prediction("absent", {})).details()

    def test_stream_predictions_sends_one_message_per_piece(self, inference):
        request = prediction("m", {"pieces": "a b", "raw": "end"})
        assert list(inference.call("StreamPredictions", request, "unary_stream")) == [b"a", b"b", b"end"]

    def test_bidirectional_stream_carries_a_sequence(self, server, inference):
        config = {"sequenceBatching": True, "sequenceMaxIdleMSec": 60_000}
        server.deploy("stateful", HANDLER, config=config)
        outgoing = queue.SimpleQueue()
        replies = inference.call("StreamPredictions2", iter(outgoing.get, None), "stream_stream")
        try:
            for word in ("one", "two"):
                outgoing.put({**prediction("stateful", {"data": word}), 4: "s1"})
                reply = json.loads(next(replies))
                assert (reply["inputs"], reply["sequence"]) == ({"data": word}, "s1")
        finally:
            outgoing.put(None)
        assert list(replies) == []

    def test_list_and_describe_return_the_rest_documents(self, server, management):
        assert json.loads(management.call("ListModels", {1: 100})) == (
            server.management.get("/models").json()
        )
        (description,) = json.loads(management.call("DescribeModel", {1: "m"}))
        assert description.keys() == server.describe("m").keys()
        assert management.error("DescribeModel", {1: "absent"}).code().name == "NOT_FOUND"

    def test_model_lifecycle(self, server, inference, management):
        def served_version(version=""):
            return json.loads(inference.call("Predictions", prediction("m", {}, version)))["version"]

        write_mar(server.store / "m2.mar", {"handler.py": HANDLER}, name="m", version="2.0")
        management.call("RegisterModel", {9: "m2.mar", 1: 3, 4: 7, 8: True})
        management.call("ScaleWorker", {1: "m", 2: "2.0", 4: 1, 6: True})
        description = server.wait_ready("m/2.0")
        assert (description["batchSize"], description["maxBatchDelay"]) == (3, 7)
        assert (served_version(), served_version("2.0")) == ("1.0", "2.0")

        management.call("SetDefault", {1: "m", 2: "2.0"})
        assert served_version() == "2.0"
        management.call("SetDefault", {1: "m", 2: "1.0"})
        management.call("UnregisterModel", {1: "m", 2: "2.0"})
        assert server.management.get("/models/m/2.0").status_code == 404


class TestLockedDown:
    """Token authorization on, model API off, TLS on both inference listeners."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        server = Server({"enable_grpc_ssl": True}, token_auth=True, model_api=False)
        key, certificate = server.root / "key.pem", server.root / "certificate.pem"
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
        command += ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
        subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        address = server.url("inference").replace("http:", "https:")
        server.properties.update(
            inference_address=address, private_key_file=key, certificate_file=certificate
        )
        server.inference.close()
        trust = ssl.create_default_context(cafile=certificate)
        server.inference = httpx.Client(base_url=address, verify=trust, trust_env=False)
        with server:
            wait_for((server.home / "key_file.json").exists, "the key file")
            yield server

    @staticmethod
    def bearer(server, role):
        keys = json.loads((server.home / "key_file.json").read_text())
        return [("authorization", f"Bearer {keys[role]['key']}")]

    @staticmethod
    def client(server, listener):
        certificate = (server.root / "certificate.pem").read_bytes()
        return Client(server, listener, grpc.ssl_channel_credentials(certificate))

    def test_https_listener_uses_the_configured_certificate(self, server):
        response = server.inference.get("/ping", headers=self.bearer(server, "inference"))
        assert response.json() == {"status": "Healthy"}

    def test_each_service_wants_its_own_token(self, server):
        refused = ("PERMISSION_DENIED", "UNAUTHENTICATED")
        for role, other, method in (
            ("inference", "management", "Ping"),
            ("management", "inference", "ListModels"),
        ):
            with self.client(server, f"grpc_{role}") as client:
                assert client.call(method, {}, metadata=self.bearer(server, role))
                assert client.error(method, {}).code().name in refused
                wrong = self.bearer(server, other)
                assert client.error(method, {}, metadata=wrong).code().name in refused

    def test_registration_needs_the_model_api(self, server):
        write_mar(server.store / "m.mar", {"handler.py": HANDLER})
        with self.client(server, "grpc_management") as client:
            token = self.bearer(server, "management")
            error = client.error("RegisterModel", {9: "m.mar"}, metadata=token)
        assert error.code().name == "PERMISSION_DENIED"
