"""The `pt2` options of model-config.yaml, for `torch.compile`."""

import logging
from typing import Any

import torch

from ts._libraries import unsupported
from ts.utils.util import check_valid_pt2_backend

logger = logging.getLogger(__name__)


def compile_options(pt2: Any) -> dict[str, Any] | None:
    """The arguments for `torch.compile` in model-config.yaml's `pt2`, or None for no compiling."""
    if not pt2:
        return None
    if isinstance(pt2, str):
        return {"backend": pt2}
    if not isinstance(pt2, dict) or not isinstance(pt2.get("compile", {}), dict):
        raise ValueError(f"pt2 in model-config.yaml must look like `compile: {{enable: true}}`, not {pt2!r}")
    if "compile" in pt2:
        options = dict(pt2["compile"])
        return options if options.pop("enable", False) else None
    return None if "export" in pt2 else dict(pt2)


def compiled(model: Any, options: dict[str, Any]) -> Any:
    backend = options.get("backend", "inductor")
    if backend == "ipex":
        raise unsupported("IPEX", "The pt2 backend ipex")
    if not check_valid_pt2_backend(backend):
        # Archives name backends that torch has since dropped, and TorchServe still serves them.
        logger.warning("The model runs without torch.compile")
        return model
    return torch.compile(model, **options)
