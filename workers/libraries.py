"""The versions of Python and the main libraries, found without importing any of them."""

import contextlib
import functools
import sys
from pathlib import Path

# Each module, and the package that it is installed as.
_MAIN = {
    **{name: name for name in ("torch", "torchvision", "torchaudio", "numpy", "pydantic", "safetensors")},
    **{name: name for name in ("transformers", "tokenizers", "diffusers", "peft", "timm", "pandas", "scipy")},
    **{name: name for name in ("onnxruntime", "openvino", "ctranslate2", "xgboost", "lightgbm")},
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "sentence_transformers": "sentence-transformers",
}
_ALWAYS = ("torch", "numpy", "pillow", "pydantic", "transformers")


def imported_versions() -> dict[str, str]:
    """Of those that this process has imported, which may be a model's own and not the installed ones."""
    modules = {package: getattr(sys.modules.get(name), "__dict__", {}) for name, package in _MAIN.items()}
    return {
        package: str(names["__version__"]) for package, names in modules.items() if "__version__" in names
    }


@functools.lru_cache(maxsize=64)
def installed_versions(site_dirs: tuple[Path, ...] = ()) -> dict[str, str]:
    """Of Python, and of the few that most models import, as a worker would find them. It reads the disk."""
    from importlib.metadata import distributions

    versions, path = {"python": sys.version.split()[0]}, [*map(str, site_dirs), *sys.path]
    for package in _ALWAYS:
        with contextlib.suppress(StopIteration, OSError):
            versions[package] = str(next(iter(distributions(name=package, path=path))).version)
    return versions
