"""Ways of running the same model faster: `pt2` compile options, and the channels-last layout."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from ts._libraries import unsupported
from ts.utils.util import check_valid_pt2_backend

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4  # Absolute and relative. Another order of float32 sums moves an output by about 1e-6.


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


def adopt_channels_last(model: Any, run: Callable[[], Any]) -> None:
    """Store the convolutions' weights channels-last, unless `run` then fails or gives another result.

    The model stays the same object with the same values, so hooks and gradients work as before.
    """
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    originals = [(weight, weight.data) for weight in parameters if weight.dim() == 4]
    if not originals:
        return
    try:
        with torch.inference_mode():
            expected = run()
        with torch.inference_mode(False):  # Or explanations could not differentiate through the copies.
            for weight, original in originals:
                weight.data = original.to(memory_format=torch.channels_last)
        with torch.inference_mode():
            torch.testing.assert_close(run(), expected, rtol=TOLERANCE, atol=TOLERANCE)
    except Exception as error:  # The model's own code ran; `view`, for one, refuses this layout.
        for weight, original in originals:
            weight.data = original
        logger.info("The model keeps its memory layout: %s", str(error).strip().rpartition("\n")[2])
    else:
        logger.info("The model runs channels-last, with the same outputs to within %g", TOLERANCE)
