"""A server with gRPC ports, and clients that grpcio-tools generates from the shipped .proto files."""

import contextlib
import functools
import importlib
import queue
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import grpc
import pytest

from tests.support.server import KEY, ROOT, TIMEOUT_S, Server, free_port

PROTO_DIR = ROOT / "app" / "api" / "grpc" / "proto"
NO_PROXY = [("grpc.enable_http_proxy", 0)]
ADMIN = [("authorization", f"Bearer {KEY}")]

# Each input is an order. `hold` names a file: the handler makes FILE.held, and goes on once FILE exists.
HANDLER = """
    import pathlib, time
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(data, context):
        return data and [answer(row, index, context) for index, row in enumerate(data)]

    def answer(row, index, context):
        def send(piece):
            send_intermediate_predict_response([piece], context.request_ids, "", 200, context)

        for piece in row.get("pieces", b"").split():
            send(piece)
        for _ in range(int(row.get("kibibytes", 0))):
            send(bytes(1024))
        if "hold" in row:
            gate = pathlib.Path(row["hold"].decode())
            gate.with_suffix(".held").touch()
            while not gate.exists():
                if context.client_disconnected(index):
                    gate.with_suffix(".left").touch()
                    break
                time.sleep(0.01)
        if "refuse" in row:
            raise PredictionException(row.get("saying", b"refused").decode(), int(row["refuse"]))
        if "crash" in row:
            raise ValueError("a secret of the handler's")
        if "status" in row:
            context.set_response_status(int(row["status"]), "", index)
        if "header" in row:
            return str(context.get_request_header(index, row["header"].decode()))
        return row.get("echo", b"done")
"""


@functools.cache
def generated():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        options = [f"-I{PROTO_DIR}", f"--python_out={folder}", f"--grpc_python_out={folder}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        subprocess.run([*protoc, *options, "inference.proto", "management.proto"], check=True)
        patch.syspath_prepend(folder)
        names = [f"{name}_pb2{kind}" for name in ("inference", "management") for kind in ("", "_grpc")]
        return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def prediction(model="m", *, version="", sequence=None, **inputs):
    row = {name: value if isinstance(value, bytes) else str(value).encode() for name, value in inputs.items()}
    return generated().inference_pb2.PredictionsRequest(
        model_name=model, model_version=version, sequence_id=sequence, input=row
    )


def failure(call, *args, **options):
    """The code's name and the details of a call that must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value.code().name, caught.value.details()


@contextlib.contextmanager
def duplex(method, **options):
    """Yield `send` and the replies of a call on which both sides stream. Sending None half-closes it."""
    outgoing = queue.SimpleQueue()
    replies = method(iter(outgoing.get, None), **{"timeout": TIMEOUT_S, **options})
    try:
        yield outgoing.put, replies
    finally:
        outgoing.put(None)
        replies.cancel()


class GrpcServer(Server):
    """`channel` and `inference` reach the inference port, and `manage` the management port."""

    def __init__(self, settings=None, *, credentials=None, **options):
        addresses = {
            f"grpc_{role}_address": f"127.0.0.1:{free_port()}" for role in ("inference", "management")
        }
        super().__init__({**addresses, **(settings or {})}, **options)
        self.target = self.settings["grpc_inference_address"]
        self.channel, self.management_channel = (
            grpc.secure_channel(self.settings[name], credentials, NO_PROXY)
            if credentials
            else grpc.insecure_channel(self.settings[name], NO_PROXY)
            for name in addresses
        )
        self.inference = generated().inference_pb2_grpc.InferenceAPIsServiceStub(self.channel)
        self._management = generated().management_pb2_grpc.ManagementAPIsServiceStub(self.management_channel)

    def manage(self, method, metadata=ADMIN, **fields):
        request = getattr(generated().management_pb2, f"{method}Request")(**fields)
        return getattr(self._management, method)(request, metadata=metadata, timeout=TIMEOUT_S).msg

    def ask(self, model="m", *, metadata=None, timeout=TIMEOUT_S, **inputs):
        request = prediction(model, **inputs)
        return self.inference.Predictions(request, metadata=metadata, timeout=timeout).prediction

    def close(self):
        self.channel.close()
        self.management_channel.close()
        super().close()
