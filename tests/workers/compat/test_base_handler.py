import argparse
import json
import sys

import onnx
import pytest
import safetensors.torch
import torch

from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException

# TorchScript is deprecated, and still served.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

NET = """
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
"""
WEIGHTS = {"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([1.0])}
ROWS, ANSWERS = [[1.0, 1.0], [0.0, 2.0]], [[6.0], [7.0]]


def linear():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict(WEIGHTS)
    return model


def exported():
    return torch.export.export(linear(), (torch.tensor(ROWS),))


def save_onnx(path):
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    graph = make.make_graph(
        [make.make_node("Gemm", ["x", "weight", "bias"], ["y"], transB=1)],
        "linear",
        [make.make_tensor_value_info("x", floats, [None, 2])],
        [make.make_tensor_value_info("y", floats, [None, 1])],
        [onnx.numpy_helper.from_array(value.numpy(), name) for name, value in WEIGHTS.items()],
    )
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 13)]), path)


FORMATS = {
    "state.pth": (NET, lambda path: torch.save(WEIGHTS, path)),
    "legacy.pth": (NET, lambda path: torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False)),
    "training.ckpt": (NET, lambda path: torch.save({"epoch": 3, "state_dict": WEIGHTS}, path)),
    "model.safetensors": (NET, lambda path: safetensors.torch.save_file(WEIGHTS, path)),
    "script.pt": (None, lambda path: torch.jit.script(linear()).save(path)),
    "script_beside_a_model_file.pt": (NET, lambda path: torch.jit.script(linear()).save(path)),
    "program.pt2": (None, lambda path: torch.export.save(exported(), path)),
    "graph.onnx": (None, save_onnx),
}


@pytest.mark.parametrize("file", FORMATS)
def test_every_format_gives_the_same_answers(load, tmp_path, file):
    source, save = FORMATS[file]
    save(str(tmp_path / file))
    handler, context = load(BaseHandler, source, file)
    assert handler.initialized
    assert handler.handle(ROWS, context) == ANSWERS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["package", "library"])
def test_a_model_compiled_ahead_of_time_loads(load, tmp_path, kind):
    if kind == "package":
        file = torch._inductor.aoti_compile_and_package(exported(), package_path=str(tmp_path / "aot.pt2"))
    else:
        options = {"aot_inductor.output_path": str(tmp_path / "aot.so")}
        file = torch._inductor.aot_compile(exported().module(), (torch.tensor(ROWS),), options=options)
    handler, context = load(BaseHandler, None, file, {"pt2": {"export": {"aot_compile": True}}})
    assert handler.handle(ROWS, context) == ANSWERS


@pytest.mark.parametrize(
    ("pt2", "is_compiled"),
    [
        ({"compile": {"enable": True, "backend": "eager", "dynamic": False}}, True),
        ("eager", True),
        ({"backend": "eager"}, True),
        ({"compile": {"enable": False, "backend": "eager"}}, False),
        ("nvfuser", False),
    ],
)
def test_pt2_options_in_each_spelling(load, tmp_path, pt2, is_compiled):
    torch.save(WEIGHTS, tmp_path / "w.pt")
    handler, context = load(BaseHandler, NET, "w.pt", {"pt2": pt2})
    assert hasattr(handler.model, "_orig_mod") == is_compiled
    assert handler.handle(ROWS, context) == ANSWERS


def test_ipex_is_refused_by_name(load, monkeypatch):
    with pytest.raises(ImportError, match="IPEX"):
        load(BaseHandler, NET, config={"pt2": "ipex"})
    monkeypatch.setenv("TS_IPEX_ENABLE", "true")
    with pytest.raises(ImportError, match="IPEX"):
        load(BaseHandler, NET)


@pytest.mark.parametrize("opt_in", [{"trust_pickle": True}, {"config": {"trustPickle": True}}])
def test_a_refused_checkpoint_is_explained_and_loads_once_trusted(load, tmp_path, opt_in):
    torch.save({"state_dict": WEIGHTS, "args": argparse.Namespace()}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=r"w.pt holds more.*argparse.Namespace.*trustPickle.*trust_pickle"):
        load(BaseHandler, NET, "w.pt")
    handler, context = load(BaseHandler, NET, "w.pt", **opt_in)
    assert handler.handle(ROWS, context) == ANSWERS


def test_a_whole_pickled_model_finds_its_class_in_the_model_file(load, tmp_path):
    handler, _ = load(BaseHandler, NET)
    handler.model.load_state_dict(WEIGHTS)
    torch.save(handler.model, tmp_path / "whole.pt")
    del sys.modules["model"]
    handler, context = load(BaseHandler, NET, "whole.pt", trust_pickle=True)
    assert handler.handle(ROWS, context) == ANSWERS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "damaged"),
        (b"<html>Not found</html>", "damaged"),
        (b"PK\x03\x04 cut short", "damaged"),
    ],
)
def test_a_file_that_is_no_checkpoint_does_not_invite_trusting_it(load, tmp_path, content, cause):
    (tmp_path / "w.pt").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load(BaseHandler, NET, "w.pt")


def test_what_an_archive_lacks_is_named(load, tmp_path):
    with pytest.raises(ValueError, match="no model to load"):
        load(BaseHandler)
    with pytest.raises(FileNotFoundError, match=r"w\.pt"):
        load(BaseHandler, NET, "w.pt")
    torch.save(WEIGHTS, tmp_path / "w.pt")
    with pytest.raises(ValueError, match="--model-file"):
        load(BaseHandler, None, "w.pt")


def test_a_missing_library_is_named_with_its_install_command(load, tmp_path, monkeypatch):
    save_onnx(tmp_path / "graph.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModuleNotFoundError, match="pip install onnxruntime"):
        load(BaseHandler, None, "graph.onnx")


@pytest.mark.parametrize(
    "source",
    [
        "class Config: pass\nclass Net(nn.Module): pass\nAlias = Net",
        "class Block(nn.Module):\n def __init__(self, width): pass\nclass Net(nn.Module): pass",
        "class Base(nn.Module): pass\nclass Net(Base): pass",
        "class Part(nn.Module): pass\nclass Net(nn.Module):\n def grow(self): return [Part() for _ in 'ab']",
    ],
    ids=["helper", "needs arguments", "base class", "part"],
)
def test_the_model_is_picked_from_several_classes(load, source):
    assert type(load(BaseHandler, source)[0].model).__name__ == "Net"


def test_a_tie_between_classes_lists_them_and_can_be_settled(load):
    source = "class Small(nn.Module): pass\nclass Large(nn.Module): pass"
    with pytest.raises(ValueError, match=r"Large, Small.*modelClass"):
        load(BaseHandler, source)
    assert type(load(BaseHandler, source, config={"modelClass": "Small"})[0].model).__name__ == "Small"


def test_the_servers_choice_of_device_is_obeyed(load):
    handler, _ = load(BaseHandler, NET, device="meta")
    assert handler.model.weight.device.type == "meta"


def test_a_subclass_may_skip_both_initialisers(load):
    class Bare(BaseHandler):
        def __init__(self):
            pass

        def initialize(self, context):
            self.model = linear()

    handler, context = load(Bare)
    assert handler.handle(ROWS, context) == ANSWERS


def test_steps_are_timed_only_on_request(load):
    steps = ["ts_handler_preprocess", "ts_handler_inference", "ts_handler_postprocess"]
    for config, expected in ({"handler": None}, []), ({"handler": {"profile": True}}, steps):
        handler, context = load(BaseHandler, NET, config=config)
        handler.handle(ROWS, context)
        assert [metric.name for metric in context.metrics.store] == [*expected, "HandlerTime"]


def test_the_profiler_switch_writes_a_trace_of_the_steps(load, tmp_path, monkeypatch):
    torch.save(WEIGHTS, tmp_path / "w.pt")
    monkeypatch.setenv("ENABLE_TORCH_PROFILER", "true")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    handler, context = load(BaseHandler, NET, "w.pt")
    assert handler.handle(ROWS, context) == ANSWERS
    (trace,) = (tmp_path / "pytorch_profiler" / context.model_name).iterdir()
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"preprocess", "inference", "postprocess", "aten::linear"} <= names


def test_a_handler_without_explanations_says_so(load):
    handler, context = load(BaseHandler, NET)
    context.explain = True
    with pytest.raises(PredictionException, match="no get_insights : 501"):
        handler.handle(ROWS, context)
