"""From what a handler raised or returned to a fault: what to do, and who is told what."""

import inspect
import json
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from relight import HTTPError
from ts.utils.util import PredictionException
from workers.errors import BadRequest, ServingError, TimedOut
from workers.failures import Failure, clip
from workers.handling.headers import FRAMING, is_valid
from workers.messages import Headers
from workers.outcome import Fault, Remedy
from workers.spec import ModelSpec

# TorchServe answers 503 when a handler raises, and clients' retry rules are written to match.
HANDLER_FAILED = 503
_OUT_OF_MEMORY = 507

_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate memory"
    r"|_STATUS_ALLOC_FAILED|bad_alloc|ErrorMemoryAllocation",
    re.IGNORECASE,
)
# After one of these, every later CUDA call in the process may fail too.
_SPOILED_CUDA = re.compile(
    r"(CUDA|HIP) (driver |runtime |kernel )?(error|failure)|Error \[CUDA\]|cudaError|_STATUS_EXECUTION_FAILED"
    r"|device-side assert|illegal (memory access|instruction)|misaligned address|unspecified launch failure",
    re.IGNORECASE,
)
# Their errors are not RuntimeErrors. Any other exception's text may be a client's.
_RUNTIMES = ("onnxruntime", "tensorrt", "cupy", "triton", "pycuda")
_MAX_CAUSES = 20


class Diagnosed(PredictionException):
    """Raised in the worker for what went wrong in a helper or an engine."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message, fault.status)
        self.fault = fault


def from_exception(error: BaseException, spec: ModelSpec, device: str) -> Fault:
    if isinstance(error, Diagnosed):
        return error.fault
    name = type(error).__name__
    causes = [error]
    while len(causes) < _MAX_CAUSES and (cause := causes[-1].__cause__ or causes[-1].__context__) is not None:
        causes.append(cause)
    said = "\n".join(filter(None, map(_runtime_message, causes)))
    no_memory = _NO_MEMORY.search(said) or any(
        isinstance(cause, MemoryError) or type(cause).__name__ == "OutOfMemoryError" for cause in causes
    )
    if device.startswith("cuda") and ((_SPOILED_CUDA.search(said) and not no_memory) or _is_spoiled(device)):
        failure = Failure.from_exception("handler", error, spec.model_dir)
        return Fault(Remedy.REPLACE, "Worker died: a CUDA error spoiled its context", failure)
    if isinstance(error, PredictionException):
        return _refusal(error)
    if refusal := refusal_of(error, Remedy.SPLIT):
        return refusal
    if not isinstance(error, Exception):
        how = "called sys.exit" if isinstance(error, SystemExit) else f"raised {name}"
        failure = Failure.from_exception("death", error, spec.model_dir)
        return Fault(Remedy.REPLACE, f"Worker died: the handler {how}", failure)
    failure = Failure.from_exception("handler", error, spec.model_dir)
    if no_memory:
        return Fault(Remedy.SPLIT, "Prediction failed: out of memory", failure, _OUT_OF_MEMORY)
    return Fault(Remedy.SPLIT, f"Prediction failed: the handler raised {name}", failure, HANDLER_FAILED)


def _runtime_message(error: BaseException) -> str:
    from_runtime = isinstance(error, RuntimeError) or type(error).__module__.startswith(_RUNTIMES)
    return "".join(traceback.format_exception_only(error)) if from_runtime else ""


def _is_spoiled(device: str) -> bool:
    """Ask the context itself, since a library may word the error in any way, or swallow it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    try:
        if cuda is not None and cuda.is_initialized():
            cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _refusal(error: PredictionException) -> Fault:
    code = error.error_code
    status = int(code) if isinstance(code, int) and 400 <= code <= 599 else 500
    if status == 413:  # TorchServe's quirk: clients take 413 to mean that the server refused the body unread.
        status = _OUT_OF_MEMORY
    # Another quirk: whatever its status, a handler's own refusal is typed as the server's error.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = bool(modules) and modules[-1].startswith(("ts.", "workers.", "relight."))
    wire_type = "" if ours else ServingError.wire_type
    return Fault(Remedy.SPLIT, clip(str(error.message)), status=status, wire_type=wire_type)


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
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, HANDLER_FAILED)


def from_timeout(spec: ModelSpec, remedy: Remedy, what: str, location: str, stack: str) -> Fault:
    limit = f"responseTimeout ({spec.response_timeout_s:g} s)"
    message = f"{what} within {limit}"
    failure = Failure(kind="timeout", type="Timeout", message=message, location=location, traceback=stack)
    return Fault(remedy, f"Model {spec.label} did not answer within its {limit}", failure, TimedOut.status)


def from_unsendable(error: Exception) -> Fault:
    text = clip(f"the handler's result cannot be sent: {error}")
    failure = Failure(kind="handler", type=type(error).__name__, message=text)
    status = 500 if isinstance(error, OverflowError) else HANDLER_FAILED
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, status)


def refusal_of(error: Any, remedy: Remedy = Remedy.NONE) -> Fault | None:
    """The answer that our `HTTPError` or Starlette's `HTTPException` stands for. None for any other error."""
    if isinstance(error, HTTPError):
        return Fault(remedy, clip(error.message), status=error.status, headers=_headers(error.headers))
    # A handler that raises one has imported it.
    theirs: Any = getattr(sys.modules.get("starlette.exceptions"), "HTTPException", ())
    if isinstance(error, theirs) and error.status_code in range(300, 600) and error.status_code != 304:
        detail = error.detail if isinstance(error.detail, str) else json.dumps(error.detail, default=str)
        return Fault(remedy, clip(detail), status=int(error.status_code), headers=_headers(error.headers))
    return None


def refusal_by(error: BadRequest) -> Fault:
    """For a request that relight itself cannot read."""
    return Fault(Remedy.NONE, clip(error.message), status=error.status)


def first_refusal(results: Iterable[Any]) -> Fault | None:
    """A request with several items fails as a whole if one of them has failed."""
    for each in results:
        if isinstance(fault := refusal_of(each) if isinstance(each, Exception) else each, Fault):
            return fault
    return None


def _headers(given: Mapping[str, Any] | None) -> Headers:
    """The body is ours. A header that HTTP does not allow is left out, since the status matters more."""
    pairs = [(str(name).lower(), str(value).strip()) for name, value in (given or {}).items()]
    return [
        (name.encode(), value.encode(errors="replace"))
        for name, value in pairs
        if name not in FRAMING and name != "content-type" and is_valid(name, value)
    ]
