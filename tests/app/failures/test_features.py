"""A request is kept in the same form, whatever brought it to the model."""

import grpc
import httpx
import pytest

from app.failures.crashes import open_store
from tests.app.api.grpc.support import GrpcServer
from tests.app.workflows import support as workflows
from tests.support.faulty import FAULTY, Model
from tests.support.server import ECHO, Server, wait_for, write_mar

RAISES = "def handle(data, context):\n    return data and 1 / 0"


@pytest.fixture(scope="module")
def server():
    with GrpcServer({"keep_failed_requests": True}) as running:
        yield running


def stored(server, name):
    """The failure that this id finds, and the requests that it keeps."""
    wait_for(lambda: server.admin.get(f"/failures/{name}").status_code == 200, "the failure")
    store = open_store(server.state)
    return store.get(name), store.kept(name).requests


def test_grpc(server):
    model = Model(server, RAISES)
    metadata = [
        ("x-request-id", "by-grpc"),
        ("authorization", "Bearer theirs"),
        ("token-bin", b"\0"),
        ("a", "b"),
    ]
    with pytest.raises(grpc.RpcError):
        server.ask(model.name, metadata=metadata, data=b"bytes")
    failure, (request,) = stored(server, "by-grpc")
    assert (failure.type, request.fields[0][:2]) == ("ZeroDivisionError", ("data", b"bytes"))
    assert dict(request.headers).keys() - {b"user-agent"} == {b"x-request-id", b"a"}


def test_a_job(server):
    model = Model(server, RAISES)
    job = server.predict(model.name, content=b"later", headers={"Prefer": "respond-async"}).json()
    assert stored(server, job["request_id"])[1][0].fields[0].data == b"later"


def test_a_shadows_copy(server):
    server.deploy("both", ECHO, version="1")
    server.deploy("both", RAISES, version="2", config={"isolation": "process"})
    server.admin.put("/traffic/both", json={"shadow": "2"}).raise_for_status()
    response = server.predict("both", content=b"copied")
    failure, (request,) = stored(server, response.headers["x-request-id"])
    assert (response.content, request.fields[0].data) == (b"copied", b"copied")
    assert (failure.label, failure.role) == ("both/2", "shadow")


def test_a_workflows_node(server):
    write_mar(server.store / "model.mar", workflows.NODES, config={"isolation": "thread"})
    workflows.deploy(server, "chain", workflows.CHAIN)
    response = workflows.run(server, "chain", model={"raise": True})
    failure, (request,) = stored(server, response.headers["x-request-id"])
    assert failure.model == "chain__model" and b'"first"' in request.fields[0].data


def test_a_stall(server):
    model = Model(server)
    failure, (request,) = stored(server, model.ask("hold_gil", seconds=2).headers["x-request-id"])
    assert failure.kind == "stall" and b"hold_gil" in request.fields[0].data


def test_a_child_that_dies_of_a_request_whose_client_has_left(server, tmp_path):
    source = FAULTY.replace(
        "def sleep(self, job):", "    self.segfault(job)\n\n        def sleep(self, job):"
    )
    model, gate = Model(server, source, isolation="process"), tmp_path / "gate"
    with pytest.raises(httpx.TimeoutException):
        job = {"do": "gate", "gate": str(gate)}
        server.predict(model.name, json=job, headers={"X-Request-ID": "left"}, timeout=0.5)
    wait_for(gate.exists)
    gate.unlink()
    failure, (request,) = stored(server, "left")
    assert failure.type == "SIGSEGV" and b"gate" in request.fields[0].data


def test_an_async_handler_that_takes_the_server_down():
    source = """
        import ctypes
        async def predict(text: str):
            return text if text == "ok" else ctypes.string_at(0)
    """
    with Server({"keep_failed_requests": True, "isolation": "thread"}) as server:
        model = Model(server, source)
        assert server.predict(model.name, content=b"ok").status_code == 200
        with pytest.raises(httpx.TransportError):
            server.predict(model.name, content=b"bad")
        server.process.wait()
        (failure,) = (store := open_store(server.state)).search().failures
        assert [request.fields[0].data for request in store.kept(failure.id).requests] == [b"bad"]
