"""A request as the items that its handler is called with, and one call for those that can be joined."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from workers.errors import BadRequest
from workers.handling import diagnosis
from workers.handling.entry import Diagnose
from workers.handling.repeats import fail_together, may_repeat
from workers.outcome import ENDS_WORKER, Fault
from workers.spec import ModelSpec

# Calls the handler with joined items. Its second argument has the position of each item's request.
CallHandler = Callable[[Any, list[int]], Awaitable[Any]]
Group = dict[int, "Opened"]  # By position in the batch.


class WrongResults(Exception):
    """What the handler returned cannot be matched to what it was given. If it raised, that is the cause."""

    def __init__(self, results: Any, expected: int) -> None:
        self.results = results
        self.expected = expected


class Opened:
    """A request with no envelope is one item, whose result is its reply. Envelopes extend this."""

    key: Hashable = "items"  # Requests with equal keys go to the handler in one call.
    any_count = False  # Whether, if it runs alone, it may have more or fewer results than items.
    parameters: Any = None  # Those that its envelope holds.
    streamed = False  # A piece of its reply has been sent, so it cannot run again.

    def __init__(self, request_id: str, items: Any) -> None:
        self.request_id = request_id
        self.items = items
        self.reply_headers: dict[str, str] = {}

    async def run(self, group: Sequence[Any], call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        """Call the handler once for `group`, which this request leads, and return each member's results."""
        items = [item for opened in group for item in opened.items]
        results = await call(items)
        if isinstance(results, list) and len(results) == len(items):
            return split(results, [len(opened.items) for opened in group])
        if isinstance(results, list) and len(group) == 1 and self.any_count:
            return [results]
        raise WrongResults(results, len(items))

    def wrap(self, results: Any) -> Any:
        """Return the reply's value, or a Fault. This may set `reply_headers`."""
        return results[0]


def split(values: Any, counts: Sequence[int]) -> list[Any]:
    return [values[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


class Groups:
    """Runs a batch in which some requests have envelopes. There is one for each loaded handler."""

    def __init__(self, spec: ModelSpec, diagnose: Diagnose) -> None:
        self._spec = spec
        self._diagnose = diagnose
        self._may_repeat = may_repeat(spec) and not spec.sequence_batching

    async def run(self, batch: Sequence[Any], call: CallHandler) -> list[Any]:
        """Return the batch with a value or a Fault in the place of each `Opened`.

        An error that concerns the whole batch passes through.
        """
        results = list(batch)
        groups: dict[Hashable, Group] = {}
        for position, opened in enumerate(batch):
            if isinstance(opened, Opened):
                # If joining failed, a second try would advance the request's sequence twice.
                alone = self._spec.sequence_batching and opened.any_count
                groups.setdefault(position if alone else opened.key, {})[position] = opened
        for group in groups.values():
            try:
                answers = await self._run(group, call)
            except Exception as error:
                # Unless the batch can be split, the other groups must keep their own answers.
                whole = self._may_repeat or len(group) == len(batch)
                if whole or (fault := self._diagnose(error)).remedy in ENDS_WORKER:
                    raise
                answers = self._fail(group, fault, splittable=True)
            for position, answer in zip(group, answers, strict=True):
                results[position] = answer
        return results

    async def _run(self, group: Group, call: CallHandler) -> list[Any]:
        """One call for the group, or one for each member if their results cannot be told apart."""
        members = list(group.values())
        positions = [position for position, opened in group.items() for _ in range(len(opened.items))]
        try:
            parts = await members[0].run(members, lambda items: call(items, positions))
        except (BadRequest, WrongResults) as error:
            failure = error
        else:
            return list(map(_wrapped, members, parts))
        splittable = all(opened.any_count and not opened.streamed for opened in members)
        if self._may_repeat and splittable and len(group) > 1:
            return [(await self._run({position: group[position]}, call))[0] for position in group]
        if isinstance(cause := failure.__cause__ or failure, BadRequest):
            return self._fail(group, diagnosis.refusal_by(cause), splittable=splittable)
        if isinstance(cause, WrongResults):
            fault = diagnosis.from_wrong_results(cause.results, cause.expected, self._spec)
            return self._fail(group, fault, splittable=splittable)
        raise cause

    def _fail(self, group: Group, fault: Fault, *, splittable: bool) -> list[Fault]:
        if len(group) > 1:
            ids = [opened.request_id for opened in group.values()]
            fault = fail_together(fault, ids, self._spec, splittable=splittable)
        return [fault] * len(group)


def _wrapped(opened: Opened, results: Any) -> Any:
    try:
        return opened.wrap(results)
    except BadRequest as error:
        return diagnosis.refusal_by(error)
    except Exception as error:  # Converting a result runs the code of whatever the handler returned.
        return diagnosis.from_unsendable(error)
