"""What comes of calling a handler, and how the handler reaches its clients meanwhile."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from workers.description import Description
from workers.errors import Header, ServingError, TimedOut, WorkerDied
from workers.failures import Failure
from workers.messages import Reply, Request, Sample

# The parts of a call, such as "inference", in the order in which they ran and each with its seconds.
Stages = Sequence[tuple[str, float]]


class Interrupted(BaseException):
    """Raised inside a thread whose time is up. Not an Exception, so that most handlers let it pass."""


class Remedy(enum.Enum):
    NONE = enum.auto()  # Answer with the error and carry on.
    SPLIT = enum.auto()  # One request, or the size of the batch, may be to blame: run the halves, if allowed.
    REPLACE = enum.auto()  # The worker is dead or cannot be trusted.
    REQUEUE = enum.auto()  # The worker had died before it saw the batch.
    MOVE = enum.auto()  # Only a thread fails this way: go to a process, and stay there.
    MOVE_ONCE = enum.auto()  # This one worker cannot load in a thread now.


ENDS_WORKER = frozenset({Remedy.REPLACE, Remedy.REQUEUE, Remedy.MOVE})
_ERRORS: dict[str, type[ServingError]] = {"timeout": TimedOut, "death": WorkerDied}  # By the failure's kind.


@dataclass(frozen=True)
class Fault:
    """A failure, with what to do about it and what a prediction client may hear of it."""

    remedy: Remedy
    message: str  # No traceback or path. For MOVE and MOVE_ONCE, the reason for the process.
    failure: Failure | None = None  # None if the handler refused the request on purpose.
    status: int = 500
    headers: Sequence[Header] = ()
    wire_type: str = ""  # Set where TorchServe's name for the error must be kept.
    withheld: bool = False  # It stands for a refusal whose own words went only to the log.

    def to_error(self, request_id: str) -> ServingError:
        # A handler's own refusal goes out word for word, since clients parse those.
        message = f"{self.message} (request {request_id})" if self.failure or self.withheld else self.message
        kind = _ERRORS.get(self.failure.kind, ServingError) if self.failure else ServingError
        error = kind(message, status=self.status, headers=self.headers)
        error.wire_type = self.wire_type or error.wire_type
        if self.failure:  # No client is sent a note. `relight run` gives it to the model's owner.
            error.add_note(self.failure.summary)
        return error


@dataclass(slots=True)
class Outcome:
    """What came of one load or one call: a result for each request, or one fault for them all."""

    results: list[Reply | Fault] = field(default_factory=list)
    fault: Fault | None = None
    samples: Sequence[Sample] = ()
    handler_s: float = 0.0
    description: Description | None = None  # A load has one, and a call only if it has changed.
    stages: Stages = ()


class Channel(Protocol):
    """How a handler reaches the clients of its batch before it returns. Keys are indices into the batch."""

    def send(self, pieces: Mapping[int, Reply | Fault]) -> None:
        """A reply without `more`, or a fault, ends that request ahead of its batch.

        No pieces at all say that the handler is making progress, and renew its deadline as a piece does.
        """

    def departed(self) -> list[int]: ...


class Call(Channel, Protocol):
    """One of several batches that a worker has in flight."""

    key: int
    requests: list[Request]

    def finish(self, outcome: Outcome) -> None:
        """Call it once, from any thread."""

    def watch(self, on_departure: Callable[[], object]) -> None:
        """Ask to be told, from another thread, whenever `departed` grows."""
