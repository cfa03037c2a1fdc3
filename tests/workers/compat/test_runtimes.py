"""What BaseHandler assumes of torch, TensorRT and ONNX Runtime, and of where a pickle was made."""

import sys
import types
import zipfile

import pytest
import torch
import torch._inductor

from tests.workers.compat.test_base_handler import ANSWERS, NET, ROWS, WEIGHTS, save_onnx
from ts._optimize import Optimizer
from ts.torch_handler import _loading, _runtimes
from ts.torch_handler.base_handler import BaseHandler


@pytest.mark.parametrize(
    ("source", "logged"), [("", ""), ("raise OSError('libnvinfer.so is missing')", "libnvinfer.so")]
)
def test_tensorrt_is_imported_and_a_broken_one_only_warns(tmp_path, monkeypatch, caplog, source, logged):
    (tmp_path / "torch_tensorrt.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    _runtimes.register_tensorrt()
    assert bool(sys.modules.pop("torch_tensorrt", None)) == (not logged)
    assert logged in caplog.text


@pytest.mark.parametrize(("capability", "settings"), [((7, 5), []), ((8, 0), ["high"]), ((9, 0), ["high"])])
def test_tf32_is_allowed_from_ampere_on(monkeypatch, capability, settings):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", (found := []).append)
    _runtimes.allow_tf32()
    assert found == settings


@pytest.mark.parametrize(("device", "current"), [("cpu", []), ("cuda:1", [torch.device("cuda:1")])])
def test_a_compiled_package_loads_with_the_signature_of_torch_2_6(tmp_path, monkeypatch, device, current):
    with zipfile.ZipFile(path := tmp_path / "m.pt2", "w") as package:
        package.writestr("m/data/aotinductor/model/model.so", "")
    monkeypatch.setattr(torch._inductor, "aoti_load_package", lambda path: f"loaded {path}")
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    assert _loading.load_exported(path, torch.device(device)) == f"loaded {path}"
    assert chosen == current


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(torch.cuda.is_available(), reason="ONNX Runtime may really get the GPU")
def test_an_onnx_model_that_fell_back_to_the_cpu_says_so(load, tmp_path, caplog):
    save_onnx(tmp_path / "m.onnx")
    _, context = load(BaseHandler, None, "m.onnx", device="cuda:0")
    assert "runs on the CPU, and not on cuda:0" in caplog.text
    assert "onnxruntime-gpu" in Optimizer.of(context).news()["optimizations"]["notInUse"]["the GPU"]


@pytest.mark.parametrize("module", ["__main__", "training_project"])
def test_a_pickle_from_a_training_script_finds_its_class_in_the_model_file(load, tmp_path, module):
    with pytest.MonkeyPatch.context() as training:
        training.setitem(sys.modules, module, home := types.ModuleType(module))
        home.Net = type("Net", (torch.nn.Linear,), {"__module__": module})
        (model := home.Net(2, 1)).load_state_dict(WEIGHTS)
        torch.save(model, tmp_path / "whole.pt")
    handler, context = load(BaseHandler, NET, "whole.pt", trust_pickle=True)
    assert handler.handle(ROWS, context) == ANSWERS
