"""How handlers are found, what their Context holds, and which archive forms load."""

import functools
import http.server
import io
import tarfile
import threading
from pathlib import Path

import pytest

from tests.conformance.harness import HOST, archive_entries, wait_for, write_mar

HELLO = "def handle(data, context): return data and ['hello']"

INSPECTOR = """
    import importlib.util, logging, os, sys
    import sibling
    from package import inner
    from ts.context import Context

    class Inspector:
        def initialize(self, context):
            self.loaded_with = context

        def handle(self, data, context):
            print("printed by the handler")
            logging.getLogger(__name__).info("logged by the handler")
            return [{
                "same_context": context is self.loaded_with and isinstance(context, Context),
                "model_name": context.model_name,
                "system_properties": context.system_properties,
                "manifest": context.manifest,
                "model_yaml_config": context.model_yaml_config,
                "request_ids": repr(context.request_ids),
                "all_headers": context.get_all_request_header(0),
                "processor_header": context.request_processor[0].get_request_property("X-Probe"),
                "cwd": os.getcwd(),
                "sys_path": sys.path,
                "module": __name__,
                "imports": [sibling.VALUE, inner.VALUE],
                "weights": open("weights.bin").read(),
                "has_torch": importlib.util.find_spec("torch") is not None,
            }]
"""


@pytest.fixture(autouse=True)
def free_the_workers(server):
    yield
    server.management.delete("/models/subject")


@pytest.fixture(scope="module")
def inspected(server):
    """The inspector's response. Its archive is named "packed" and served as "inspector"."""
    files = {
        "inspector.py": INSPECTOR,
        "sibling.py": "VALUE = 'sibling'",
        "package/__init__.py": "",
        "package/inner.py": "VALUE = 'inner'",
        "weights.bin": "123",
    }
    config = "batchSize: 2\nmaxBatchDelay: 10\nhandler:\n  threshold: 0.5\n  labels: [a, b]\n"
    server.deploy(
        "packed",
        files,
        {"model_name": "inspector", "batch_size": 4},
        handler="inspector.py",
        version="3.1",
        config=config,
        serializedFile="weights.bin",
    )
    response = server.predict("inspector", headers={"X-Probe": "yes"})
    assert response.status_code == 200, response.text
    return response


def test_system_properties(inspected):
    properties = inspected.json()["system_properties"]
    assert (properties["batch_size"], properties["limit_max_image_pixels"]) == (4, True)
    assert properties["gpu_id"] is None or isinstance(properties["gpu_id"], int)
    assert isinstance(properties["server_name"], str) and isinstance(properties["server_version"], str)
    assert (Path(properties["model_dir"]) / "MAR-INF" / "MANIFEST.json").is_file()


def test_model_name_is_the_registered_one_and_the_manifest_is_as_packed(inspected):
    assert inspected.json()["model_name"] == "inspector"
    assert inspected.json()["manifest"]["model"] == {
        "modelName": "packed",
        "modelVersion": "3.1",
        "handler": "inspector.py",
        "serializedFile": "weights.bin",
        "configFile": "model-config.yaml",
    }


def test_model_yaml_config_is_the_whole_file_as_written(inspected):
    expected = {"batchSize": 2, "maxBatchDelay": 10, "handler": {"threshold": 0.5, "labels": ["a", "b"]}}
    assert inspected.json()["model_yaml_config"] == expected


def test_the_context_from_initialize_carries_each_request(inspected):
    facts = inspected.json()
    assert facts["same_context"]
    assert facts["request_ids"] == repr({0: inspected.headers["x-request-id"]})
    assert facts["all_headers"]["X-Probe"] == facts["processor_header"] == "yes"


def test_the_model_directory_is_the_working_directory_and_importable(inspected):
    facts = inspected.json()
    model_dir = Path(facts["system_properties"]["model_dir"]).resolve()
    assert Path(facts["cwd"]) == model_dir
    search_path = [Path(entry).resolve() for entry in facts["sys_path"]]
    assert not any(entry.name == "site-packages" for entry in search_path[: search_path.index(model_dir)])
    assert (facts["module"], facts["imports"], facts["weights"]) == ("inspector", ["sibling", "inner"], "123")


def test_prints_and_info_logs_reach_the_server_output(server, inspected):
    wait_for(lambda: "logged by the handler" in server.log, "the log record", 20)
    wait_for(lambda: "printed by the handler" in server.log, "the printed line", 20)


def test_a_module_function_is_first_called_once_with_none(server):
    source = """
        calls = []

        def handle(data, context):
            calls.append(None if data is None else len(data))
            return [{"calls": calls, "yaml": context.model_yaml_config}]
    """
    server.deploy("subject", source)
    assert server.predict("subject").json() == {"calls": [None, 1], "yaml": {}}


@pytest.mark.parametrize("handler", ["service.py:predict", "service:predict"])
def test_a_named_function(server, handler):
    source = f"{HELLO}\ndef predict(data, context): return data and ['named']"
    server.deploy("subject", {"service.py": source}, handler=handler)
    assert server.predict("subject").text == "named"


def test_the_only_class_defined_in_the_module_is_initialized_once(server):
    source = """
        from collections import Counter  # an imported class is not a candidate

        class Service:
            def __init__(self):
                self.calls = Counter()

            def initialize(self, context):
                self.calls["initialize"] += 1

            def handle(self, data, context):
                self.calls["handle"] += 1
                return [self.calls]
    """
    server.deploy("subject", source)
    server.predict("subject")
    assert server.predict("subject").json() == {"initialize": 1, "handle": 2}


def test_a_module_level_handle_wins_over_classes(server):
    source = """
        class Unrelated:
            pass

        class Service:
            initialized = False

            def initialize(self, context):
                self.initialized, self.name = True, context.model_name

            def handle(self, data, context):
                return ["class"]

        _service = Service()

        def handle(data, context):
            if not _service.initialized:
                _service.initialize(context)
            return None if data is None else [f"function of {_service.name}"]
    """
    server.deploy("subject", source)
    assert server.predict("subject").text == "function of subject"


def test_the_handler_parameter_overrides_the_manifest(server):
    files = {"handler.py": HELLO, "other.py": HELLO.replace("hello", "other")}
    server.deploy("subject", files, {"handler": "other"})
    assert server.predict("subject").text == "other"


def test_a_base_handler_subclass_loads_an_eager_model(server, inspected):
    if not inspected.json()["has_torch"]:
        pytest.skip("the server's Python has no torch")
    model = """
        import torch

        class Doubler(torch.nn.Module):
            def forward(self, x):
                return x * 2
    """
    handler = """
        from ts.torch_handler.base_handler import BaseHandler

        class Handler(BaseHandler):
            def preprocess(self, data):
                return super().preprocess([row["body"] for row in data])

            def postprocess(self, data):
                labels = self.mapping.values()
                return [dict(zip(labels, row)) for row in super().postprocess(data)]

            def describe_handle(self):
                return {"training": self.model.training, "initialized": self.initialized}
    """
    labels = '{"0": "cat", "1": ["n02084071", "dog"]}'
    files = {"handler.py": handler, "model.py": model, "index_to_name.json": labels}
    server.deploy("subject", files, modelFile="model.py")
    assert server.predict("subject", json=[1, 2]).json() == {"cat": 2, "dog": 4}
    metadata = server.describe("subject?customized=true")["customizedMetadata"]
    assert metadata == {"training": False, "initialized": True}


def assert_serves(server, url):
    response = server.register(url, initial_workers=1)
    assert response.status_code == 200, response.text
    assert server.predict("subject").text == "hello"
    assert server.describe("subject")["modelUrl"] == url.partition("?")[0]  # TorchServe shows the signature.


def test_tar_gz_with_a_top_level_folder(server):
    with tarfile.open(server.store / "subject.tar.gz", "w:gz") as archive:
        for path, content in archive_entries({"handler.py": HELLO}, name="subject").items():
            member = tarfile.TarInfo(f"subject/{path}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert_serves(server, "subject.tar.gz")


def test_an_unpacked_folder_is_served_and_survives_unregistering(server):
    folder = server.store / "unpacked"
    for path, content in archive_entries({"handler.py": HELLO}, name="subject").items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    assert_serves(server, "unpacked")
    assert server.management.delete("/models/subject").status_code == 200
    assert (folder / "handler.py").exists()


def test_a_file_url(server, tmp_path):
    original = write_mar(tmp_path / "local.mar", {"handler.py": HELLO}, name="subject")
    assert_serves(server, original.as_uri())
    assert server.management.delete("/models/subject").status_code == 200
    assert original.exists()


@pytest.fixture
def web_folder(tmp_path):
    """The base URL of a loopback web server for tmp_path."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer((HOST, 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield f"http://{HOST}:{web.server_port}"
        web.shutdown()


def test_an_http_url_is_kept_in_the_store_while_registered(server, tmp_path, web_folder):
    assert server.register(f"{web_folder}/remote.mar").is_client_error
    write_mar(tmp_path / "remote.mar", {"handler.py": HELLO}, name="subject")
    assert_serves(server, f"{web_folder}/remote.mar?signature=abc")
    assert (server.store / "remote.mar").exists()
    assert server.management.delete("/models/subject").status_code == 200
    assert not (server.store / "remote.mar").exists()
