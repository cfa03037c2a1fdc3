"""The parts of `ts` that need no model."""

import importlib
import json
import subprocess
import sys
from collections import OrderedDict

import pytest

from ts.context import Context, RequestProcessor
from ts.handler_utils.utils import import_class, send_intermediate_predict_response
from ts.metrics.dimension import Dimension
from ts.metrics.metric_cache_errors import MetricsCacheKeyError, MetricsCacheValueError
from ts.metrics.metric_type_enum import MetricTypes
from ts.metrics.recorder import MAX_WAITING_SAMPLES, MetricsRecorder
from ts.torch_handler.request_envelope.base import BaseEnvelope
from ts.utils.util import PredictionException, load_label_mapping, map_class_to_label


class Clients(list):
    send = list.append

    def client_left(self, idx):
        return idx == 1


@pytest.fixture
def context():
    context = Context("m", ".", None, 2, None, "0")
    context.request_ids = {0: "a", 1: "b"}
    context.request_processor = [RequestProcessor({}), RequestProcessor({"ts_request_sequence_id": "s"})]
    return context


def test_what_every_worker_imports_brings_no_heavy_library():
    code = (
        "import sys, ts.context, ts.metrics.recorder, ts.protocol.otf_message_handler, "
        "ts.handler_utils.micro_batching, ts.handler_utils.timer\n"
        "print(*{'torch', 'numpy', 'yaml', 'workers', 'app'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_each_request_has_its_own_headers_and_status(context):
    context.set_response_status(418, "teapot", 1)
    context.set_response_content_type(0, "image/png")
    assert [context.get_response_status(idx) for idx in (0, 1)] == [(200, None), (418, "teapot")]
    assert [context.get_response_headers(idx) for idx in (0, 1)] == [{"content-type": "image/png"}, {}]
    assert [context.get_sequence_id(idx) for idx in (0, 1)] == [None, "s"]


def test_a_piece_goes_to_the_request_that_its_id_names(context):
    send_intermediate_predict_response(["with no server"], {0: "a"}, "", 200, context)
    assert not context.client_disconnected(1)
    context.cl_socket = Clients()
    send_intermediate_predict_response(["x", "y"], context.request_ids, "", 200, context)
    send_intermediate_predict_response(["x", "y"], {1: "b"}, "", 200, context)
    send_intermediate_predict_response(["z"], {0: "b"}, "", 200, context)
    assert context.cl_socket == [{0: "x", 1: "y"}, {1: "y"}, {1: "z"}]
    assert (context.client_disconnected(), context.client_disconnected(1)) == (False, True)
    with pytest.raises(PredictionException, match="too long : 422"):
        send_intermediate_predict_response([], {}, "too long", 422, context)


def test_a_late_piece_reaches_nobody_and_rows_may_share_an_id(context):
    context.cl_socket = Clients()
    send_intermediate_predict_response(["late"], {0: "over"}, "", 200, context)
    context.request_ids = {0: "a", 1: "a"}
    send_intermediate_predict_response(["x", "y"], context.request_ids, "", 200, context)
    assert context.cl_socket == [{0: "x", 1: "y"}]


def test_metrics_get_default_labels_and_are_drained_once():
    metrics = MetricsRecorder("m")
    metrics.add_counter("Images", 2, dimensions=[Dimension("Level", "Host"), Dimension("Camera", 1)])
    metrics.add_size("Input", 3, unit="kB")
    metrics.add_error("Broken", 1)
    metrics.add_metric_to_cache("Tokens", "count", ["Stage"], MetricTypes.HISTOGRAM).add_or_update(5, ["a"])
    assert metrics.drain() == [
        ("Images", "counter", "Count", (("Level", "Host"), ("Camera", "1"), ("ModelName", "m")), 2),
        ("Input", "gauge", "Kilobytes", (("ModelName", "m"), ("Level", "Model")), 3),
        ("Broken", "counter", "unit", (("Level", "Error"),), 1),
        ("Tokens", "histogram", "Count", (("Stage", "a"),), 5),
    ]
    assert metrics.drain() == []


def test_a_bad_metric_value_is_logged_and_fails_no_prediction(caplog):
    metrics = MetricsRecorder("m")
    for value in -1, float("nan"), "many":
        metrics.add_counter("Images", value)
    metrics.get_metric("Images").add_or_update(1, ["too few"])
    assert metrics.drain() == []
    assert caplog.text.count("metric Images was dropped") == 4
    with pytest.raises(MetricsCacheValueError, match="ms, s"):
        metrics.add_time("Wait", 1, unit="h")


def test_uncollected_metrics_are_bounded():
    metrics = MetricsRecorder("m")
    for value in range(MAX_WAITING_SAMPLES + 1):
        metrics.add_percent("Load", value)
    assert [sample[-1] for sample in metrics.drain()] == list(range(1, MAX_WAITING_SAMPLES + 1))


def test_a_metric_declared_in_a_file_can_be_fetched(tmp_path):
    (tmp_path / "m.yaml").write_text("model_metrics:\n  gauge:\n  - {name: Depth, unit: ms, dimensions: [A]}")
    metrics = MetricsRecorder("m", tmp_path / "m.yaml")
    metrics.get_metric("Depth", MetricTypes.GAUGE).update(4, dimensions=[Dimension("A", "b")])
    assert metrics.drain() == [("Depth", "gauge", "Milliseconds", (("A", "b"),), 4)]
    with pytest.raises(MetricsCacheKeyError):
        metrics.get_metric("Depth")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "labels",
    [{"0": "cat", " 1": ["n02", "émeu"]}, {"object_type_names": ["cat", "émeu"]}, ["cat", "émeu"]],
)
def test_label_files_read_alike_however_they_were_saved(tmp_path, labels, encoding):
    text = json.dumps(labels, indent=1, ensure_ascii=False)
    (tmp_path / "labels.json").write_text(text, encoding, newline="\r\n")
    assert load_label_mapping(tmp_path / "labels.json") == {"0": "cat", "1": "émeu"}


def test_label_problems_name_their_cause(tmp_path):
    assert load_label_mapping(tmp_path / "labels.json") is None
    (tmp_path / "labels.json").write_text('{"0": "cat",\n}')
    with pytest.raises(ValueError, match=r"labels\.json.*line"):
        load_label_mapping(tmp_path / "labels.json")
    (tmp_path / "labels.json").write_text('{"0": "cat", "1": null}')
    with pytest.raises(ValueError, match=r"labels\.json has no label for class 1"):
        load_label_mapping(tmp_path / "labels.json")
    with pytest.raises(KeyError, match="class 1"):
        map_class_to_label([[0.4, 0.6]], {"0": "cat"})


def test_an_envelope_wraps_requests_and_lets_the_load_call_through():
    class Wrapped(BaseEnvelope):
        def parse_input(self, data):
            return data[0]["items"]

        def format_output(self, data):
            return [{"items": data}]

    envelope = Wrapped(lambda data, context: data and data[::-1])
    assert envelope.handle(None, None) is None
    assert envelope.handle([{"items": [1, 2]}], None) == [{"items": [2, 1]}]


def test_import_class():
    assert (
        import_class("collections.OrderedDict") is import_class("OrderedDict", "collections") is OrderedDict
    )
    for name in "OrderedDict", "collections.Absent", "":
        with pytest.raises(ImportError):
            import_class(name)


@pytest.mark.parametrize(
    ("module", "vendor"),
    [
        ("torch_handler.dali_handler", "DALI"),
        ("torch_handler.dali_image_classifier", "DALI"),
        ("handler_utils.preprocess.dali", "DALI"),
        ("torch_handler.vllm_handler", "vLLM"),
        ("torch_handler.trt_llm_handler", "TensorRT-LLM"),
        ("torch_handler.distributed.base_deepspeed_handler", "DeepSpeed"),
        ("handler_utils.distributed.deepspeed", "DeepSpeed"),
        ("torch_handler.distributed.base_pippy_handler", "PiPPy"),
        ("handler_utils.distributed.pt_pippy", "PiPPy"),
    ],
)
def test_vendor_integrations_are_refused_by_name(module, vendor):
    with pytest.raises(ImportError, match=f"TorchServe's {vendor} integration"):
        importlib.import_module(f"ts.{module}")
