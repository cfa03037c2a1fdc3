"""What every task is: prepare each request, run the batch, and answer each request."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from ts.context import Context
from workers.hub import FinishReason
from workers.hub.loading import Loader

Input = TypeVar("Input")
Output = TypeVar("Output")


class Task(abc.ABC, Generic[Input, Output]):
    """Creating one loads the model."""

    @abc.abstractmethod
    def __init__(self, loader: Loader) -> None: ...

    @abc.abstractmethod
    def prepare(self, row: Any) -> Input:
        """Check and decode one request, or raise its refusal.

        This may run in another process, so it uses no device and its result can be pickled.
        """

    @abc.abstractmethod
    def run(self, inputs: list[Input], context: Context) -> Sequence[Output]:
        """Run the model on a batch, and return each request's output on the CPU."""

    @abc.abstractmethod
    def answer(self, prepared: Input, output: Output) -> Any:
        """One request's answer: a value that JSON can hold, or a float32 array."""

    def about(self) -> dict[str, Any]:
        """What the model's description says of it, beyond its task and its schemas."""
        return {}

    def headers(self, prepared: Input) -> dict[str, str]:
        """What the reply says about how much was read."""
        return {}

    def finish_reason(self, prepared: Input, output: Output) -> FinishReason | None:
        """How the answer's text ended, for a task in which a limit can end it."""
        return None

    def most_reply_bytes(self, prepared: Input, number_bytes: int) -> int:
        """An upper bound, for a task whose answers can be large. A vector's number takes `number_bytes`."""
        return 0


def report_progress(context: Context) -> None:
    """Start `response_timeout` again, as a streamed piece does, so that only a real hang runs out of time."""
    if context.cl_socket is not None:
        context.cl_socket.send({})


def in_groups(
    items: Sequence[Input], key: Callable[[Input], Hashable], run: Callable[[list[Input]], Sequence[Output]]
) -> list[Output]:
    """Run the items that share a key together, and return their outputs in the items' order."""
    groups: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(key(item), []).append(index)
    outputs: dict[int, Output] = {}
    for indices in groups.values():
        outputs.update(zip(indices, run([items[index] for index in indices]), strict=True))
    return [outputs[index] for index in range(len(items))]
