import json

import pytest

from tests.app.api.grpc.support import ADMIN, HANDLER, failure, generated
from tests.support.server import write_mar


def test_listing_needs_no_limit_and_pages_with_one(server):
    server.deploy("listed", HANDLER)
    everything = server.admin.get("/models").json()
    assert json.loads(server.manage("ListModels")) == everything
    second = json.loads(server.manage("ListModels", limit=1, next_page_token=1))
    assert second["models"] == everything["models"][1:2]


def test_unset_fields_leave_the_models_own_settings(server):
    config = {"batchSize": 4, "maxBatchDelay": 9, "responseTimeout": 33, "minWorkers": 2}
    write_mar(server.store / "own.mar", HANDLER, config=config)
    assert server.manage("RegisterModel", url="own.mar") == "Processing worker updates..."
    found = server.wait_ready("own", workers=2)
    assert (found["batchSize"], found["maxBatchDelay"], found["responseTimeout"]) == (4, 9, 33)
    assert server.manage("UnregisterModel", model_name="own") == 'Model "own" unregistered'


def test_scaling_reaches_zero_and_comes_back(server):
    def scale(**fields):
        server.manage("ScaleWorker", model_name="scaled", synchronous=True, **fields)
        found = server.describe("scaled")
        return found["minWorkers"], found["maxWorkers"], len(found["workers"])

    server.deploy("scaled", HANDLER)
    assert scale(min_worker=0) == (0, 0, 0)
    assert failure(server.ask, "scaled")[0] == "UNAVAILABLE"
    assert scale(max_worker=3) == (1, 3, 1)
    assert scale(min_worker=2) == (2, 2, 2)


@pytest.mark.parametrize(
    ("method", "fields", "code", "cause"),
    [
        ("RegisterModel", {}, "INVALID_ARGUMENT", "url"),
        ("RegisterModel", {"url": "absent.mar"}, "NOT_FOUND", "absent.mar"),
        ("RegisterModel", {"url": "m.mar"}, "ABORTED", "already registered"),
        ("RegisterModel", {"url": "m.mar", "batch_size": -1}, "INVALID_ARGUMENT", "batch_size"),
        ("ScaleWorker", {"model_name": "m", "min_worker": 2, "max_worker": 1}, "INVALID_ARGUMENT", "worker"),
        ("ScaleWorker", {}, "INVALID_ARGUMENT", "names no model"),
        ("SetDefault", {"model_name": "m"}, "INVALID_ARGUMENT", "model_version"),
        ("SetDefault", {"model_name": "m", "model_version": "9"}, "NOT_FOUND", "no version 9"),
        ("UnregisterModel", {"model_name": "absent"}, "NOT_FOUND", "absent"),
    ],
)
def test_a_mistake_is_named(server, method, fields, code, cause):
    found, details = failure(server.manage, method, **fields)
    assert found == code and cause in details


def test_a_failed_load_says_why(server):
    write_mar(server.store / "broken.mar", "raise KeyError('no weights')")
    code, details = failure(server.manage, "RegisterModel", url="broken.mar", synchronous=True)
    assert code == "INTERNAL" and "no weights" in details


@pytest.mark.parametrize("method", ["RegisterModel", "ScaleWorker", "SetDefault", "UnregisterModel"])
@pytest.mark.parametrize("metadata", [None, [("authorization", "Bearer wrong")]])
def test_a_change_needs_the_management_key(server, method, metadata):
    code, details = failure(server.manage, method, metadata)
    assert code == "UNAUTHENTICATED" and "management key" in details


def test_tracebacks_need_the_management_key(server):
    failure(server.ask, crash=1)
    assert "traceback" in server.manage("DescribeModel", model_name="m")
    assert "traceback" not in server.manage("DescribeModel", None, model_name="m")


def test_management_is_not_on_the_inference_port(server):
    method = server.channel.unary_unary("/org.pytorch.serve.grpc.management.ManagementAPIsService/ListModels")
    assert failure(method, b"")[0] == "UNIMPLEMENTED"


def test_a_change_with_a_field_that_is_not_in_the_schema_is_refused(server):
    request = generated().management_pb2.ScaleWorkerRequest(model_name="m")
    request.MergeFromString(b"\x78\x04")  # Field 15, with the value 4.
    code, details = failure(server._management.ScaleWorker, request, metadata=ADMIN)[:2]
    assert code == "INVALID_ARGUMENT" and "no field number 15" in details
    assert server.describe("m")["minWorkers"] == 1
