"""Keep transformers from fetching compiled kernels from the hub, unless the model's options ask for them.

It does so for flash attention, for quantized weights and for some architectures, with no time limit and no
switch that covers them all. Each of those downloads passes through the one function that is wrapped here.
"""

import contextvars
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from transformers import utils
from transformers.integrations import hub_kernels

DOWNLOAD_TIMEOUT_S = 60  # For all of one worker's kernels together.


@dataclass
class _Allowance:
    allowed: bool
    seconds_left: float


# It is unset outside a hub model's worker, where the library does what the user's handler asks of it.
_allowance = contextvars.ContextVar[_Allowance | None]("kernel_downloads", default=None)
_download = hub_kernels.get_kernel_hub


def allow_downloads(allowed: bool) -> None:
    """This holds for the rest of the worker's life, since some kernels are fetched on their first use."""
    _allowance.set(_Allowance(allowed, DOWNLOAD_TIMEOUT_S))


def flash_attentions(model: Any) -> list[str]:
    """The kinds of flash attention to try for this model, best first."""
    if model.dtype not in (torch.float16, torch.bfloat16) or not model._supports_flash_attn:
        return []
    checks = {3: utils.is_flash_attn_3_available, 2: utils.is_flash_attn_2_available}
    versions = [
        each for each, is_installed in checks.items() if model.device.type == "cuda" and is_installed()
    ]
    if not versions and (allowance := _allowance.get()) and allowance.allowed:
        versions = list(checks)
    return [f"flash_attention_{version}" for version in versions]


def _get_kernel(name: str, **arguments: Any) -> Any:
    """Raises FileNotFoundError, on which the library takes its plain PyTorch path wherever it has one."""
    if (allowance := _allowance.get()) is None:
        return _download(name, **arguments)
    if not allowance.allowed:
        raise FileNotFoundError(
            f"the kernel {name} is code from the hub, which is fetched only with config.hub.download_kernels"
        )
    kernel: Future[Any] = Future()

    def fetch() -> None:
        try:
            kernel.set_result(_download(name, **arguments))
        except Exception as error:
            kernel.set_exception(error)

    if allowance.seconds_left > 0:
        started = time.monotonic()
        thread = threading.Thread(target=fetch, name="fetch kernel", daemon=True)
        thread.start()
        thread.join(allowance.seconds_left)
        allowance.seconds_left -= time.monotonic() - started
    if not kernel.done():
        raise FileNotFoundError(f"the hub did not send the kernel {name} within {DOWNLOAD_TIMEOUT_S} s")
    return kernel.result()


hub_kernels.get_kernel_hub = _get_kernel
