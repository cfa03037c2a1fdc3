"""From what a handler raised or returned to a fault: what to do, and who is told what."""

import inspect
import re
from typing import Any

from ts.utils.util import PredictionException
from workers.failures import Failure, clip
from workers.runners.base import Fault, Remedy
from workers.spec import ModelSpec

# TorchServe answers 503 when a handler raises, and clients' retry rules are written to match.
_HANDLER_FAILED = 503
_OUT_OF_MEMORY = 507

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|_STATUS_ALLOC_FAILED", re.IGNORECASE)
# After one of these, every later CUDA call in the process may fail too.
_SPOILED_CUDA = re.compile(r"(CUDA|HIP) (driver )?error|CUDNN_STATUS_EXECUTION_FAILED|device-side assert")


def from_exception(error: BaseException, spec: ModelSpec, device: str) -> Fault:
    name = type(error).__name__
    if isinstance(error, PredictionException):
        code = error.error_code
        status = int(code) if isinstance(code, int) and 400 <= code <= 599 else 500
        # TorchServe's quirk: clients take 413 to mean that the server refused the body unread.
        return Fault(
            Remedy.SPLIT, clip(str(error.message)), status=_OUT_OF_MEMORY if status == 413 else status
        )
    if not isinstance(error, Exception):
        how = "called sys.exit" if isinstance(error, SystemExit) else f"raised {name}"
        failure = Failure.from_exception("death", error, spec.model_dir)
        return Fault(Remedy.REPLACE, f"Worker died: the handler {how}", failure)
    failure = Failure.from_exception("handler", error, spec.model_dir)
    from_torch = failure.message if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or name == "OutOfMemoryError" or _NO_MEMORY.search(from_torch):
        return Fault(Remedy.HALVE, "Prediction failed: out of memory", failure, _OUT_OF_MEMORY)
    if device.startswith("cuda") and _SPOILED_CUDA.search(from_torch):
        return Fault(Remedy.REPLACE, "Worker died: a CUDA error spoiled its context", failure)
    return Fault(Remedy.SPLIT, f"Prediction failed: the handler raised {name}", failure, _HANDLER_FAILED)


def from_wrong_results(results: Any, expected: int, spec: ModelSpec) -> Fault:
    """Not split: that would hide, at several times the cost, a handler that cannot batch."""
    actual = f"a list of {len(results)}" if isinstance(results, list) else f"a {type(results).__name__}"
    cause = f"a handler not written for its batch size ({spec.batch_size})"
    if inspect.iscoroutine(results):
        results.close()
        cause = "an async handler without `asyncCommunication: true` in its model-config.yaml"
    text = (
        f"expected a list of {expected} (one result for each request in the batch), but the handler "
        f"returned {actual}. The likely cause is {cause}"
    )
    failure = Failure(kind="handler", type="WrongResults", message=text)
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, _HANDLER_FAILED)


def from_unsendable(error: Exception) -> Fault:
    text = clip(f"the handler's result cannot be sent: {error}")
    failure = Failure(kind="handler", type=type(error).__name__, message=text)
    status = 500 if isinstance(error, OverflowError) else _HANDLER_FAILED
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, status)
