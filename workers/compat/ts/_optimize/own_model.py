"""With `fast`, a handler's own `self.model` gets the fast paths too, wherever the handler calls it."""

import functools
import inspect
import sys
import threading
import types
from typing import Any

from ts._optimize.optimizer import MODEL_PATHS, Optimizer, is_ours


def find_model(handler: Any) -> Any:
    """A class keeps it in `self.model`. A function has a global `model`, or a global object that has one."""
    if not inspect.isfunction(handler):
        return getattr(handler, "model", None)
    names = inspect.unwrap(handler).__globals__
    owners = (each for each in names.values() if hasattr(type(each), "initialize"))
    found = (*(getattr(owner, "model", None) for owner in owners), names.get("model"))
    return next((each for each in found if each is not None), None)


def speed_up_own_model(optimizer: Optimizer, handler: Any) -> None:
    """Replace the model's `forward`. It stays the same object, so the handler's other uses work as before."""
    if optimizer.level != "fast" or is_ours(type(handler)):
        return None
    torch, model = sys.modules.get("torch"), find_model(handler)
    if torch is None or not isinstance(model, torch.nn.Module):
        return optimizer.drop(MODEL_PATHS, "neither self.model nor a global `model` is a torch module")
    if hasattr(model, "_orig_mod"):
        return optimizer.drop(MODEL_PATHS, "it is compiled with torch.compile")
    if "forward" in vars(model) and not isinstance(model, torch.jit.ScriptModule):
        return optimizer.drop(MODEL_PATHS, "something else has replaced its forward method")
    from ts._optimize.checks import tensors_in  # These import torch.
    from ts._optimize.engines.compiled import OPENVINO
    from ts._optimize.model import FastModel

    if optimizer.can_convert(OPENVINO, "openvino"):
        _own_the_weights(model, optimizer)
    plain = model.forward
    fast = FastModel(optimizer, model, _own_forward)
    parts = [part for part in model.modules() if part is not model]
    busy = threading.Lock()  # For a model that calls itself, or that several threads call.
    used = False

    def obstacle(inputs: Any) -> str:
        if torch.is_grad_enabled():
            return "the handler calls it with gradients on; call it under torch.inference_mode()"
        if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
            return "its layers have hooks, which a copy or a graph would not serve"
        if any(each.device.type != optimizer.device.partition(":")[0] for each in tensors_in(inputs)):
            return f"the handler gives it tensors that are not on {optimizer.device}"
        return ""

    @functools.wraps(getattr(plain, "__func__", plain))
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal used
        if self is not model:  # A deep copy, ours or the handler's, answers for itself.
            return _own_forward(self, *args, **kwargs)
        if reason := obstacle((args, kwargs)):
            if not used:  # Otherwise this is the odd call, such as an explanation.
                optimizer.drop(MODEL_PATHS, reason)
        elif busy.acquire(blocking=False):
            try:
                used = True
                return fast(*args, **kwargs)
            finally:
                busy.release()
        return plain(*args, **kwargs)

    vars(forward)["is_fast_path"] = True  # So that it stays behind when the model goes to the converter.
    vars(model)["forward"] = types.MethodType(forward, model)
    return None


def _own_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` that the model had before ours."""
    if isinstance(model, sys.modules["torch"].jit.ScriptModule):
        return model._c.forward(*args, **kwargs)
    return type(model).forward(model, *args, **kwargs)


def _own_the_weights(model: Any, optimizer: Optimizer) -> None:
    """A write to weights that came straight from a file is noticed only by reading them all each time."""
    is_script, mapped = isinstance(model, sys.modules["torch"].jit.ScriptModule), optimizer.mapped_files()
    for weight in model.parameters():
        if is_script or any(weight.data_ptr() in span for span in mapped):
            weight.data = weight.data.clone()
