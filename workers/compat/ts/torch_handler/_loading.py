"""Load an archive's model: the kinds of file that it is saved as, and its class in `--model-file`."""

import importlib.util
import inspect
import logging
import pickle
import re
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from ts._libraries import require
from ts.utils.util import list_classes_from_module

logger = logging.getLogger(__name__)


def _members(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def is_torchscript(path: Path) -> bool:
    return any(name.endswith("/constants.pkl") for name in _members(path))


def load_checkpoint(path: Path, device: Any, *, trust_pickle: bool, homes: Sequence[Any] = ()) -> Any:
    """What `torch.save` or safetensors wrote. A trusted pickle's classes may be in the modules `homes`."""
    if path.suffix == ".safetensors":
        return require("safetensors.torch", path.name).load_file(path, device=str(device or "cpu"))
    try:
        if trust_pickle:
            return torch.load(path, device, _pickle_with(homes), weights_only=False)
        return torch.load(path, device)  # Weights only, unless torch's environment variables say otherwise.
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError(_why_unreadable(path, error)) from error


def _pickle_with(homes: Sequence[Any]) -> ModuleType:
    """A pickle names the module that its class had in training, such as `__main__`, which is not here."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            own = [getattr(home, name) for home in homes if hasattr(home, name)]
            if own and module == "__main__":
                return own[0]
            try:
                return super().find_class(module, name)
            except (ModuleNotFoundError, AttributeError):
                if not own:
                    raise
                return own[0]

    changed = ModuleType(pickle.__name__)
    vars(changed).update(vars(pickle), Unpickler=Unpickler)
    return changed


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

        if device.index is not None and "device_index" in inspect.signature(aoti_load_package).parameters:
            return aoti_load_package(str(path), device_index=device.index)
        if device.type == "cuda" and device.index is not None:  # Before torch 2.8 it takes the current GPU.
            torch.cuda.set_device(device)
        return aoti_load_package(str(path))
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(path), device)
    module = program.module()
    vars(module)["exported_program"] = program  # The module cannot be pickled for an engine's converter.
    return module


def setup_ort_session(model_pt_path: str, map_location: Any) -> Any:
    """An ONNX Runtime session that keeps to this worker's device and share of the CPU."""
    onnxruntime = require("onnxruntime", "an ONNX model")
    device = torch.device(map_location or "cpu")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model_pt_path, sess_options=options, providers=providers)
    if reason := why_on_the_cpu(session, device):
        logger.warning("The ONNX model runs on the CPU, and not on %s: %s", device, reason)
    return session


def why_on_the_cpu(session: Any, device: torch.device) -> str:
    """Empty if it runs where it was asked to. ONNX Runtime itself falls back with hardly a word."""
    if device.type == "cpu" or "CUDAExecutionProvider" in session.get_providers():
        return ""
    if device.type != "cuda":
        return f"ONNX Runtime has no provider for {device.type}"
    if "CUDAExecutionProvider" in require("onnxruntime", "an ONNX model").get_available_providers():
        return "ONNX Runtime could not start CUDA; it needs the CUDA and cuDNN versions that it was built for"
    return "this build of ONNX Runtime has no CUDA; install onnxruntime-gpu in place of onnxruntime"


def run_ort_session(session: Any, *inputs: Any, **named: Any) -> Any:
    """Call a session as one would a module: tensors in, and a tensor or a tuple of them out."""
    feed = dict(zip((expected.name for expected in session.get_inputs()), inputs, strict=False)) | named
    arrays = {name: torch.as_tensor(value).numpy(force=True) for name, value in feed.items()}
    outputs = tuple(torch.as_tensor(output) for output in session.run(None, arrays))
    return outputs[0] if len(outputs) == 1 else outputs


def import_model_file(model_dir: str, model_file: str) -> ModuleType:
    """Import it under its own name, which is the one that pickles and TorchScript look for."""
    path = Path(model_dir, model_file)
    if not path.is_file():
        raise FileNotFoundError(f"The manifest names the model file {model_file}, which the archive lacks")
    name = ".".join(Path(model_file).with_suffix("").parts)
    return importlib.import_module(name) if _is_importable(name, path) else _run_file(name, path, model_dir)


def _is_importable(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and Path(spec.origin or "").resolve() == path.resolve()


def _run_file(name: str, path: Path, model_dir: str) -> ModuleType:
    """With no server, as in a handler's own tests, nothing has made the folder importable."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ValueError(f"The model file {path.name} is not Python source")
    module = importlib.util.module_from_spec(spec)
    if name not in sys.stdlib_module_names:
        sys.modules[name] = module
    sys.path.append(model_dir)
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(model_dir)
    return module


def choose_model_class(module: ModuleType, named: str | None) -> type:
    """The class called `named`, or the only one, or the only network that is not a part of another."""
    file = Path(module.__file__ or module.__name__).name
    if named is not None:
        chosen = getattr(module, named, None)
        if not isinstance(chosen, type):
            raise ValueError(f"modelClass is {named}, but {file} has no such class")
        return chosen
    classes = list(dict.fromkeys(list_classes_from_module(module)))  # An alias is not a second class.
    if not classes:
        raise ValueError(f"{file} defines no class. It must define the model's, built with no arguments.")
    if len(classes) == 1:
        return classes[0]
    networks = [cls for cls in classes if issubclass(cls, torch.nn.Module)]
    usable = [cls for cls in networks if _needs_no_arguments(cls)]
    whole = [cls for cls in usable if not any(_builds_on(other, cls) for other in networks)]
    if len(whole) != 1:
        names = ", ".join(cls.__name__ for cls in whole or classes)
        raise ValueError(
            f"It is not clear which class in {file} is the model: {names}. "
            "Name one that needs no arguments in model-config.yaml, as `modelClass: Name`."
        )
    logger.info("%s defines several classes; the model is %s", file, whole[0].__name__)
    return whole[0]


def _needs_no_arguments(cls: type) -> bool:
    try:
        inspect.signature(cls).bind()
    except TypeError:
        return False
    return True


def _builds_on(cls: type, part: type) -> bool:
    if cls is part or issubclass(part, cls):
        return False
    methods = (member.__code__ for member in vars(cls).values() if inspect.isfunction(member))
    return issubclass(cls, part) or any(_mentions(code, part.__name__) for code in methods)


def _mentions(code: CodeType, name: str) -> bool:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in code.co_names or any(_mentions(inner, name) for inner in nested)
