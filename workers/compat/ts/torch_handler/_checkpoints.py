"""Reading the kinds of file that a model is saved as."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ts._libraries import require


def _members(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def is_torchscript(path: Path) -> bool:
    return any(name.endswith("/constants.pkl") for name in _members(path))


def load_checkpoint(path: Path, device: Any, *, trust_pickle: bool) -> Any:
    """What `torch.save` or safetensors wrote."""
    if path.suffix == ".safetensors":
        return require("safetensors.torch", path.name).load_file(path, device=str(device or "cpu"))
    try:
        # None is torch's default, weights only, which its own environment variables can change.
        return torch.load(path, map_location=device, weights_only=False if trust_pickle else None)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError(_why_unreadable(path, error)) from error


def _why_unreadable(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return f"{path.name} is a Git LFS pointer, not the weights. Run `git lfs pull` and pack it again."
    if "weights_only" not in str(error) or not start.startswith((b"PK", b"\x80")):
        return f"{path.name} is damaged, or is not a file that torch.save wrote ({type(error).__name__})."
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return (
        f"{path.name} holds more than weights{f' ({found[1]})' if found else ''}, and since version 2.6 "
        "torch.load refuses such a file, because reading it can run any code. Save the state_dict() alone; "
        "or, if you trust the file, set `trustPickle: true` in model-config.yaml or `trust_pickle = true` "
        "for this model in config.toml."
    )


def state_dict_in(checkpoint: Any) -> Any:
    """Training scripts often save the weights under a key, beside the optimizer's state."""
    if isinstance(checkpoint, dict):
        for key in "state_dict", "model_state_dict", "model":
            if isinstance(checkpoint.get(key), dict):
                return checkpoint[key]
    return checkpoint


def load_exported(path: Path, device: torch.device) -> Any:
    """A `torch.export` program, or what AOTInductor compiled from one: a package or a shared library."""
    if path.suffix == ".so":
        from torch._export import aot_load

        return aot_load(str(path), str(device))
    if any("/aotinductor/" in name for name in _members(path)):
        from torch._inductor import aoti_load_package

        return aoti_load_package(str(path), device_index=-1 if device.index is None else device.index)
    from torch.export.passes import move_to_device_pass

    return move_to_device_pass(torch.export.load(path), device).module()


def setup_ort_session(model_pt_path: str, map_location: Any) -> Any:
    """An ONNX Runtime session that keeps to this worker's device and share of the CPU."""
    onnxruntime = require("onnxruntime", "an ONNX model")
    device = torch.device(map_location or "cpu")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model_pt_path, sess_options=options, providers=providers)


def run_ort_session(session: Any, *inputs: Any, **named: Any) -> Any:
    """Call a session as one would a module: tensors in, and a tensor or a tuple of them out."""
    feed = dict(zip((expected.name for expected in session.get_inputs()), inputs, strict=False)) | named
    arrays = {name: torch.as_tensor(value).numpy(force=True) for name, value in feed.items()}
    outputs = tuple(torch.as_tensor(output) for output in session.run(None, arrays))
    return outputs[0] if len(outputs) == 1 else outputs
