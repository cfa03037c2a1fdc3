"""What a load in a thread can change for every other model in the server: notice it, and put it back.

Placement reads a handler's source for such changes. This catches those that the source does not show.
"""

import contextlib
import importlib
import inspect
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from workers.handling.modules import imported
from workers.placement import allowed
from workers.placement.scan import ScannedCode
from workers.spec import ModelSpec

# Unseeded, torch's generator has 64 random bits. A seed that a person chose is far smaller.
_LARGEST_CHOSEN_SEED = 2**40
_MAX_BLOCKS_DRAWN = 1000  # Of 624 words, from Python's generator. A state that is further off was seeded.
# Libraries set these on first use.
_LIBRARY_VARIABLES = ("TORCH", "PYTORCH", "TRITON", "CUDA_MODULE", "KMP_", "ORT_")
_PLAIN = (bool, int, float, str, type(None))
_ABSENT = object()

Change = tuple[str, Callable[[], object]]  # What has changed, and how to put it back.


class _Switch(NamedTuple):
    """One setting of a library. `get` and `put` are given the library."""

    name: str  # It begins with the library's.
    get: Callable[[Any], object]
    put: Callable[[Any, Any], object]
    default: object = False  # For a library that the load is the first to import.

    @property
    def library(self) -> Any:
        return imported(self.name.partition(".")[0])

    def read(self) -> object:
        # It is not imported, this version has no such setting, or a later switch here has overruled it.
        with contextlib.suppress(AttributeError, RuntimeError):
            return self.get(self.library)
        return self.default


def _functions(setter: str, getter: str, default: object) -> _Switch:
    get, put = attrgetter(getter), attrgetter(setter.partition(".")[2])
    return _Switch(setter, lambda root: get(root)(), lambda root, value: put(root)(value), default)


def _attribute(name: str, default: object) -> _Switch:
    path = name.partition(".")[2]
    owner, _, last = path.rpartition(".")
    owner_in = attrgetter(owner)
    return _Switch(name, attrgetter(path), lambda root, value: setattr(owner_in(root), last, value), default)


# A generator is seeded anew from the system, since its old state would give other models some numbers twice.
_SWITCHES = [
    _Switch(
        "torch.manual_seed",
        lambda torch: (seed := torch.initial_seed()) <= _LARGEST_CHOSEN_SEED and str(seed),
        lambda torch, _: torch.default_generator.seed(),
    ),
    _Switch(
        "numpy.random.seed",
        lambda numpy: "numpy.random" in sys.modules and numpy.random.get_bit_generator().seed_seq is None,
        lambda numpy, _: numpy.random.set_bit_generator(numpy.random.MT19937()),
    ),
    _Switch(
        "torch.set_default_dtype",
        lambda torch: str(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
        "torch.float32",
    ),
    _functions("torch.set_float32_matmul_precision", "get_float32_matmul_precision", "highest"),
    _attribute("torch.backends.fp32_precision", "none"),
    _attribute("torch.backends.mkldnn.matmul.fp32_precision", "none"),
    _attribute("torch.backends.mkldnn.conv.fp32_precision", "none"),
    _attribute("torch.backends.mkldnn.enabled", True),
    _attribute("torch.backends.mkldnn.deterministic", False),
    _attribute("torch.backends.cudnn.enabled", True),
    _attribute("torch.backends.cudnn.benchmark", False),
    _attribute("torch.backends.cudnn.deterministic", False),
    _functions("torch.set_deterministic_debug_mode", "get_deterministic_debug_mode", 0),
    _functions("torch.set_anomaly_enabled", "is_anomaly_enabled", False),
    _functions("torch.set_warn_always", "is_warn_always_enabled", False),
    _functions("torch.backends.cuda.enable_flash_sdp", "backends.cuda.flash_sdp_enabled", True),
    _functions("torch.backends.cuda.enable_math_sdp", "backends.cuda.math_sdp_enabled", True),
    _functions("torch.backends.mha.set_fastpath_enabled", "backends.mha.get_fastpath_enabled", True),
    _functions("torch.jit.enable_onednn_fusion", "jit.onednn_fusion_enabled", False),
    _attribute("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", False),
    _functions("sys.setrecursionlimit", "getrecursionlimit", 1000),
]


class SharedState:
    """The state as it was when this was made. Make it and use it while the worker has the load lock."""

    def __init__(self, spec: ModelSpec, source: ScannedCode) -> None:
        _import_libraries(source)
        self._spec = spec
        self._switches = [(switch, switch.read()) for switch in _SWITCHES]
        self._random = random.getstate()
        # This very list is watched. Another thread's `catch_warnings` works on a copy.
        self._filters: Any = warnings.filters
        self._filters_before = list(self._filters)
        # Our own handlers are trusted with these: the libraries of hub models patch each other on import.
        self._environment = dict(os.environ) if source.files else None
        self._attributes = [(name, owner, dict(vars(owner))) for name, owner in _owners(source).items()]

    def put_back(self) -> str:
        """Undo what has changed since, and name the first change. Empty if there was none."""
        changes = [*self._changed_settings(), *self._changed_variables(), *self._changed_attributes()]
        for _, undo in changes:
            undo()
        return changes[0][0] if changes else ""

    def _changed_settings(self) -> Iterator[Change]:
        for switch, before in self._switches:
            if switch.read() != before:
                yield switch.name, partial(switch.put, switch.library, before)
        if not _follows(random.getstate(), self._random):
            yield "random.seed", random.seed
        if _broad(self._filters) != _broad(self._filters_before):
            yield "warnings.filters", self._put_filters_back

    def _put_filters_back(self) -> None:
        self._filters[:] = self._filters_before
        with warnings.catch_warnings():  # This makes Python forget what the other filters decided.
            pass

    def _changed_variables(self) -> Iterator[Change]:
        if (before := self._environment) is None:
            return
        for name, _ in before.items() ^ dict(os.environ).items():
            if name in before:
                yield f"os.environ[{name!r}]", partial(os.environ.__setitem__, name, before[name])
            elif not name.startswith(_LIBRARY_VARIABLES):
                yield f"os.environ[{name!r}]", partial(os.environ.pop, name, None)

    def _changed_attributes(self) -> Iterator[Change]:
        for label, owner, before in self._attributes:
            now = dict(vars(owner))
            for name in before | now:
                old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
                if new is old or self._is_expected(f"{label}.{name}", old, new):
                    continue
                undo = partial(delattr, owner, name) if old is _ABSENT else partial(setattr, owner, name, old)
                yield f"{label}.{name}", undo

    def _is_expected(self, name: str, old: object, new: object) -> bool:
        """Whether the change is a library's own doing, as when it fills a cache or imports a part late."""
        if inspect.isfunction(new) and Path(new.__code__.co_filename).is_relative_to(self._spec.model_dir):
            return False
        if name == "PIL.Image.MAX_IMAGE_PIXELS":  # Our vision handlers lift it for the server's setting.
            return new is None and not self._spec.limit_max_image_pixels
        if "._" in name or inspect.ismodule(new):
            return True
        if isinstance(new, _PLAIN):
            return new == old
        # Importing torch's compiler, or making an optimizer, wraps some of torch's functions.
        if inspect.isfunction(new) and inspect.isfunction(old):
            return inspect.unwrap(new) is inspect.unwrap(old)
        return old is _ABSENT


def _import_libraries(source: ScannedCode) -> None:
    """What a library does to the process on import is the same for everyone, and not the handler's doing."""
    for name in sorted(source.imports):
        if name.partition(".")[0] in source.libraries:
            with contextlib.suppress(Exception):  # It names a function, or the load will report the error.
                importlib.import_module(name)


def _owners(source: ScannedCode) -> dict[str, Any]:
    """The shared modules and classes that the handler's own code has within reach, by name."""
    if not source.files:
        return {}
    owners = {}
    for name in {*allowed.WHOLE, "torch.nn.functional", *source.imports, *(use.name for use in source.uses)}:
        label, *parts = name.split(".")
        owner = sys.modules.get(label) if label in allowed.WHOLE else None
        while inspect.ismodule(owner) or inspect.isclass(owner):
            if getattr(vars(owner).get("__spec__"), "_initializing", False):  # In another worker's thread.
                break
            owners[label] = owner
            if not parts:
                break
            label, owner = f"{label}.{parts[0]}", vars(owner).get(parts.pop(0))
    return owners


def _follows(state: tuple[Any, ...], earlier: tuple[Any, ...]) -> bool:
    """Whether drawing numbers, which any model may do, leads from one state of `random` to the other."""
    replay = random.Random()
    replay.setstate(earlier)
    for _ in range(_MAX_BLOCKS_DRAWN):
        if replay.getstate()[1][:-1] == state[1][:-1]:  # The last item is the position in the block.
            return True
        replay.getrandbits(624 * 32)
    return False


def _broad(filters: Any) -> list[Any]:
    """Leaves out those with which a library, as it is imported, shows or hides particular warnings."""
    return [
        (action, message, category, module)
        for action, message, category, module, _ in filters
        if action == "error" or (message is None and module is None and category.__module__ == "builtins")
    ]
