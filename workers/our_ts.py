"""The `ts` package that TorchServe handlers import.

It lives in `workers/compat/`, is only ever imported under that name, and imports nothing else of ours.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_COMPAT = Path(__file__).resolve().parent / "compat"


def install() -> None:
    """Make `import ts` find our package, even when the real torchserve is installed."""
    current = sys.modules.get("ts")
    if current is not None and Path(current.__file__ or "").resolve().is_relative_to(_COMPAT):
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == "ts"]:
        del sys.modules[name]
    spec = PathFinder.find_spec("ts", [str(_COMPAT)])
    assert spec is not None and spec.loader is not None
    sys.modules["ts"] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
