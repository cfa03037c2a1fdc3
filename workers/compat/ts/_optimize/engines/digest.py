"""Name a model by everything that its Python can read, so that its engine can be found in the cache."""

import collections
import hashlib
import re
import sys
import types
from typing import Any

import numpy as np
import torch

from ts._optimize.optimizer import Unsafe
from ts._optimize.state import CONSTANTS, PURE_MODULES, ModelState, is_dense, package_of, set_order

_COMPOUND = (types.CodeType, frozenset)  # Constants of a function whose repr differs between processes.
_LOCATIONS = ("name_or_path", "_name_or_path")  # Where a library's model was loaded from.
_SALTED = "GenerationConfig._original_object_hash"  # A string's hash, which differs between processes.


def digest(state: ModelState) -> str:
    """The same for two models, in any process, only if they compute the same. It reads every tensor."""
    hashed = hashlib.sha256()
    places: dict[int, int] = {}
    for place, (value, name) in enumerate(state.visited):
        if isinstance(value, CONSTANTS):
            is_location = not state.own_modules and name.endswith(_LOCATIONS)
            hashed.update(repr((name, is_location or name == _SALTED or value)).encode())
        elif (first := places.setdefault(id(value), place)) < place:
            hashed.update(repr((name, first)).encode())
        else:
            hashed.update(repr((name, _outline(value))).encode())
            if isinstance(value, torch.Tensor | np.ndarray | bytearray):
                hashed.update(_contents_of(value))
    return hashed.hexdigest()


def _outline(value: Any) -> Any:
    """What tells this object from others, apart from its tensors and the values that it holds."""
    if isinstance(value, torch.Tensor):
        return type(value).__name__, value.dtype, value.shape
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    if isinstance(value, torch.jit.ScriptModule):
        return _script_outline(value)
    if isinstance(value, types.CodeType):
        constants = [_outline(each) if isinstance(each, _COMPOUND) else each for each in value.co_consts]
        return value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable, constants
    if isinstance(value, frozenset):
        return sorted(map(set_order, value))
    if isinstance(value, torch.dtype | torch.device | torch.memory_format | torch.layout | np.dtype):
        return str(value)
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    named = value if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) else type(value)
    library = sys.modules.get(home) if (home := package_of(named.__module__)) in PURE_MODULES else None
    code = _outline(value.__code__) if isinstance(value, types.FunctionType) else None
    size = len(value) if isinstance(value, dict | list | tuple | set | collections.deque) else None
    return named.__module__, named.__qualname__, getattr(library, "__version__", None), code, size


def _script_outline(module: Any) -> Any:
    """Its methods as text, and the tensors that tracing has made constants in them."""
    methods = [module._c._get_method(name).code_with_constants for name in module._c._method_names()]
    tensors = [each for _, constants in methods for each in constants.values()]
    digests = [(_outline(each), hashlib.sha256(_contents_of(each)).digest()) for each in tensors]
    return [re.sub(r"___torch_mangle_\d+\.", "", code) for code, _ in methods], digests


def _contents_of(value: torch.Tensor | np.ndarray | bytearray) -> memoryview:
    if not isinstance(value, torch.Tensor):
        return memoryview(np.asarray(value).tobytes())
    if not is_dense(value):
        raise Unsafe("it holds a sparse or quantized tensor")
    # A copy, since handing a tensor's own memory to NumPy counts as a write to it.
    return value.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data
