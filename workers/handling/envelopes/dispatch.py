"""Run a batch in which some requests have envelopes: open each, call the handler, and wrap the results."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ts.context import Channel, Context, RequestProcessor
from workers.errors import BadRequest
from workers.failures import clip
from workers.handling import diagnosis
from workers.handling.entry import Entry
from workers.handling.envelopes.choice import Chooser
from workers.handling.envelopes.opened import OpenedRequest, WrongResults
from workers.handling.repeats import fail_together, may_repeat
from workers.messages import Request
from workers.outcome import ENDS_WORKER, Fault, Remedy
from workers.spec import ModelSpec


class _Member(NamedTuple):
    position: int  # In the batch.
    id: str
    exchange: RequestProcessor
    opened: OpenedRequest


class Envelopes:
    """One for each loaded handler. `diagnose` makes a fault of what the handler raises."""

    def __init__(self, spec: ModelSpec, entry: Entry, diagnose: Callable[[Exception], Fault]) -> None:
        self._spec = spec
        self._entry = entry
        self._diagnose = diagnose
        self._may_repeat = may_repeat(spec) and not spec.sequence_batching
        self._chooser = Chooser(spec, entry.target, entry.row)

    def call(self, requests: list[Request], context: Context) -> list[Any]:
        """Return a value or a Fault for each request. An error that concerns them all passes through."""
        results: list[Any] = [None] * len(requests)
        groups: dict[Hashable, list[_Member]] = {}
        for index, exchange in enumerate(context.request_processor or ()):
            try:
                opened = self.open(requests[index], exchange)
            except BadRequest as error:
                results[index] = _refusal(error)
                continue
            groups.setdefault(opened.key, []).append(_Member(index, requests[index].id, exchange, opened))
        for group in groups.values():
            try:
                answers = self._run(group, context)
            except Exception as error:
                # Unless the batch can be split, the other groups must keep their own answers.
                whole = self._may_repeat or len(group) == len(requests)
                if whole or (fault := self._diagnose(error)).remedy in ENDS_WORKER:
                    raise
                answers = self._fail(group, fault, splittable=True)
            for member, result in zip(group, answers, strict=True):
                results[member.position] = result
        return results

    def open(self, request: Request, exchange: RequestProcessor) -> OpenedRequest:
        """Raises BadRequest."""
        opened = self._chooser.open(request)
        if self._spec.sequence_batching and opened.takes_any_count():
            opened.key = object()  # A second try would advance its sequence twice.
        if opened.parameters is not None:
            exchange.get_request_properties()["parameters"] = opened.parameters
        return opened

    def _run(self, group: list[_Member], context: Context) -> list[Any]:
        """One call for the group, or one for each member if their results cannot be told apart."""
        requests = [member.opened for member in group]
        view = _RowView(group, context)
        try:
            with view:
                parts = requests[0].run(requests, self._entry, context)
        except (BadRequest, WrongResults) as error:
            failure = error
        else:
            return [_wrapped(member, part) for member, part in zip(group, parts, strict=True)]
        splittable = not view.streamed and all(opened.takes_any_count() for opened in requests)
        if self._may_repeat and splittable and len(group) > 1:
            return [self._run([member], context)[0] for member in group]
        if isinstance(cause := failure.__cause__ or failure, BadRequest):
            return self._fail(group, _refusal(cause), splittable=splittable)
        if isinstance(cause, WrongResults):
            fault = diagnosis.from_wrong_results(cause.results, cause.expected, self._spec)
            return self._fail(group, fault, splittable=splittable)
        raise cause

    def _fail(self, group: list[_Member], fault: Fault, *, splittable: bool) -> list[Fault]:
        if len(group) > 1:
            fault = fail_together(fault, [member.id for member in group], self._spec, splittable=splittable)
        return [fault] * len(group)


class _RowView:
    """While entered, an index into the context is a row's, and leads to the request that holds that row."""

    def __init__(self, group: Sequence[_Member], context: Context) -> None:
        self.streamed = False
        self._owners = [member for member in group for _ in member.opened.rows]
        self._context = context
        self._channel: Channel | None = context.cl_socket
        self._saved = context.request_ids, context.request_processor

    def __enter__(self) -> None:
        self._context.request_ids = {row: member.id for row, member in enumerate(self._owners)}
        self._context.request_processor = [member.exchange for member in self._owners]
        self._context.cl_socket = self

    def __exit__(self, *_: object) -> None:
        self._context.request_ids, self._context.request_processor = self._saved
        self._context.cl_socket = self._channel

    def send(self, results: dict[int, Any]) -> None:
        """Pieces have no envelope. Those for the rows of one request follow each other."""
        self.streamed = True
        for row, piece in results.items():
            if self._channel is not None:
                self._channel.send({self._owners[row].position: piece})

    def client_left(self, idx: int) -> bool:
        return self._channel is not None and self._channel.client_left(self._owners[idx].position)


def _wrapped(member: _Member, results: Any) -> Any:
    try:
        return member.opened.wrap(results, member.exchange)
    except BadRequest as error:
        return _refusal(error)
    except Exception as error:  # Converting a result runs the code of whatever the handler returned.
        return diagnosis.from_unsendable(error)


def _refusal(error: BadRequest) -> Fault:
    return Fault(Remedy.NONE, clip(error.message), status=error.status)
