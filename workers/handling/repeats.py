"""Whether a handler may see one request twice, and what the clients of a failed batch hear if it may not."""

from collections.abc import Sequence
from dataclasses import replace

from ts._optimize.optimizer import OUR_HANDLERS
from workers.handling.discovery import handler_module
from workers.handling.modules import own_module_file
from workers.logs import log
from workers.outcome import Fault
from workers.spec import ModelSpec

REMEDY = "If the handler can safely run a request twice, set `splitFailedBatches: true` in model-config.yaml"
_WITHHELD = "The handler refused a batch that held this request and others; the server's log has the reason"


def runs_our_handler(spec: ModelSpec) -> bool:
    """Whether it is a built-in or a hub handler itself. A file that extends or imports one is the user's."""
    name = handler_module(spec)
    return name.startswith(OUR_HANDLERS) and own_module_file(spec.model_dir, name) is None


def may_repeat(spec: ModelSpec) -> bool:
    """Our own handlers have no side effects. Of any other, only its author can say so."""
    return runs_our_handler(spec) if spec.split_failed_batches is None else spec.split_failed_batches


def fail_together(fault: Fault, request_ids: Sequence[str], spec: ModelSpec, *, splittable: bool) -> Fault:
    """Log that several requests share `fault`, and return what each of their clients may hear of it.

    `splittable` says whether running them again apart could have spared some.
    """
    cause = fault.failure.type if fault.failure else repr(fault.message)
    advise = splittable and spec.split_failed_batches is None and not runs_our_handler(spec)
    log.warning(
        "The requests %s failed together with status %d (%s), and are not run again%s",
        ", ".join(request_ids),
        fault.status,
        cause,
        f". {REMEDY}" if advise else "",
        extra={"model": spec.label},
    )
    # We word a failure's message. A refusal's message and headers are the handler's, and may quote any row.
    return fault if fault.failure else replace(fault, message=_WITHHELD, headers=(), withheld=True)
