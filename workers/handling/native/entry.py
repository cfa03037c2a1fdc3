"""The entry for a typed handler: validate each request alone, call or stream, and encode each result."""

import inspect
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import relight
from ts.context import Context
from workers.errors import BadRequest
from workers.failures import Failure, clip
from workers.handling import diagnosis, plain
from workers.handling.entry import Entry
from workers.handling.envelopes import METADATA
from workers.handling.exchange import Exchange, RequestHeaders, combined
from workers.handling.native import protocols, results, schemas
from workers.handling.native.annotations import is_response
from workers.handling.native.forms import Form, Shape
from workers.handling.native.inputs import Arguments, Inputs
from workers.handling.native.protocols import Asked, Protocols
from workers.handling.native.refusals import refusal_of
from workers.handling.native.returns import piece_of, result_filter
from workers.messages import Reply, Request
from workers.outcome import BLOCKED_AFTER_S, MAX_ASYNC_CALLS, Fault, Pace, Remedy
from workers.spec import ModelSpec

_END = object()


@dataclass(slots=True)
class Ticket:
    """One request on its way through a call."""

    request: Request
    asked: Asked
    fault: Fault | None = None
    answers: list[Any] = field(default_factory=list)  # One for each call, or its pieces.
    stream_type: str | None = None  # The Content-Type of the stream, once the handler has begun one.

    @property
    def accept(self) -> str:
        return (
            next((v for name, v in self.request.headers if name == b"accept"), b"").decode("latin-1").lower()
        )


Slot = tuple[int, Ticket, Arguments]  # A position in the batch, its request, and one call's arguments.


class TypedEntry(Entry):
    opens_envelopes = True

    def __init__(
        self, spec: ModelSpec, predict: Callable[..., Any], form: Form, about: dict[str, Any]
    ) -> None:
        super().__init__(spec, self._answer if form.is_async else self._answer_now, about, predict)
        about["reader"] = "plain" if form.shape is Shape.PLAIN else "typed"
        self._form = form
        is_stream = form.streams and form.shape is Shape.SINGLE  # It may still return its pieces as a list.
        self._narrow = result_filter(list[form.returns] if is_stream else form.returns)  # type: ignore[name-defined]
        self._narrow_piece = result_filter(form.returns if form.streams else piece_of(form.returns))
        self._inputs = Inputs(form, upright=spec.exif_orientation)
        self._protocols = Protocols(spec, self._inputs, spec.task or about.get("task"))
        self._metadata = protocols.metadata(spec, form, self._inputs)
        if form.shape is not Shape.PLAIN:
            about |= schemas.describe(form, self._inputs)
        about["batches"] = form.shape is not Shape.SINGLE
        call_size = 1 if form.shape is Shape.SINGLE else spec.batch_size
        depth = MAX_ASYNC_CALLS if form.shape is Shape.SINGLE else max(MAX_ASYNC_CALLS // call_size, 1)
        self.pace = Pace(call_size, depth, BLOCKED_AFTER_S) if form.is_async else Pace(call_size)

    def decode(self, request: Request) -> Ticket:
        try:
            if request.operation == "describe":
                return Ticket(
                    request, Asked([]), answers=[self._metadata if request.envelope == METADATA else {}]
                )
            if request.operation == "explain":
                raise BadRequest("This model gives no explanations: it is a plain function", status=501)
            if self._form.shape is Shape.PLAIN and not (request.envelope or self.spec.envelope):
                return Ticket(request, Asked([{self._inputs.first: plain.payload(self.row(request))}]))
            return Ticket(request, self._protocols.open(request))
        except Exception as error:  # The handler's own validators run here, and may raise anything.
            return Ticket(request, Asked([]), self._fault(error))

    def encode(self, exchange: Exchange, value: Any, more: bool = False) -> Reply | Fault:
        """`value` is a ticket with its answers, or a piece that is ready to go."""
        if not isinstance(value, Ticket):
            return value  # type: ignore[no-any-return]
        if value.fault is not None:
            return value.fault
        if value.stream_type is not None:
            return self._piece(value, b"", value.stream_type or results.TEXT, more=False)
        for answer in value.answers:
            if isinstance(answer, Exception):
                return self._fault(answer)
        try:
            result = value.asked.wrap(value.answers, exchange)
        except BadRequest as error:
            return self._fault(error)
        if is_response(result):
            return self._reply_of(result, exchange)
        is_array = hasattr(result, "dtype")
        body, content_type = results.encode(result, value.accept if is_array else "")
        if exchange.get_response_headers():
            return exchange.reply(body, max_size=self.spec.max_response_size)
        return Reply(self._within_limit(body), content_type)

    def _reply_of(self, response: Any, exchange: Exchange) -> Reply:
        """Starlette's response has its own status and headers. It may repeat a header, as for cookies."""
        if not hasattr(response, "body"):
            raise TypeError(f"in place of a {type(response).__name__}, return a path, or yield the pieces")
        exchange.report_status(response.status_code)
        headers = [("content-type", results.BINARY), *response.headers.items()]
        limit = self.spec.max_response_size
        return exchange.reply(bytes(response.body), max_size=limit, more_headers=headers)

    def _answer_now(self, tickets: list[Ticket], context: Context) -> Any:
        """With a handler that is not async nothing is ever awaited, so one step runs the coroutine."""
        try:
            self._answer(tickets, context).send(None)
        except StopIteration as done:
            return done.value
        raise AssertionError("a handler that is not async was awaited")

    async def _answer(self, tickets: list[Ticket], context: Context) -> Any:
        slots = [(index, ticket, call) for index, ticket in enumerate(tickets) for call in ticket.asked.calls]
        if slots and (refusals := {index: each.fault for index, each in enumerate(tickets) if each.fault}):
            _channel(context).send(refusals)  # These need not wait for the rest of their batch.
        if (torch := sys.modules.get("torch")) and hasattr(torch, "no_grad") and torch.is_grad_enabled():
            torch.set_grad_enabled(False)  # It is left off for the thread, where calls may overlap.
        if self._form.shape is Shape.SINGLE:
            for slot in slots:
                await self._call_one(slot, context)
        elif slots and (wrong := await self._call_batch(slots, context)):
            for _, ticket, _ in slots:
                ticket.fault = ticket.fault or wrong
        return tickets

    async def _call_one(self, slot: Slot, context: Context) -> None:
        _, ticket, arguments = slot
        if self._form.request:
            arguments[self._form.request] = _request_of(slot, context)
        result = self.target(**arguments)
        if self._form.is_async and inspect.isawaitable(result):
            result = await result
        if hasattr(result, "__next__") or (self._form.is_async and hasattr(result, "__anext__")):
            await self._stream(result, [slot], context)
        else:
            self._keep(ticket, result)

    async def _call_batch(self, slots: list[Slot], context: Context) -> Fault | None:
        name, first = self._form.request, self._inputs.first
        more = {name: [_request_of(slot, context) for slot in slots]} if name else {}
        result = self.target([arguments[first] for _, _, arguments in slots], **more)
        if self._form.is_async and inspect.isawaitable(result):
            result = await result
        if self._form.streams:
            return await self._stream(result, slots, context)
        if not _is_batch(result, len(slots)):
            return diagnosis.from_wrong_results(result, len(slots), self.spec)
        for (_, ticket, _), answer in zip(slots, result, strict=True):
            self._keep(ticket, answer)
        return None

    def _keep(self, ticket: Ticket, answer: Any) -> None:
        try:
            ticket.answers.append(self._narrow(answer) if self._narrow else answer)
        except Exception as error:  # The validators of the declared type run here.
            ticket.fault = ticket.fault or diagnosis.from_unsendable(error)

    async def _stream(self, source: Any, slots: list[Slot], context: Context) -> Fault | None:
        """A batch's generator yields a list, with a piece or None for each request."""
        channel, is_async = _channel(context), isinstance(source, AsyncIterator)
        kept: list[list[Any]] = [[] for _ in slots]  # For the formats that cannot stream.
        for _, ticket, _ in slots:
            ticket.stream_type = "" if ticket.asked.may_stream else None
        try:
            while not all(ticket.fault or channel.client_left(index) for index, ticket, _ in slots):
                step: Any = await anext(source, _END) if is_async else next(source, _END)
                if step is _END:
                    break
                if self._form.shape is Shape.SINGLE:
                    step = [step]
                elif not _is_batch(step, len(slots)):
                    return _not_a_batch(step, len(slots), self._form)
                pieces = {}
                for (index, ticket, _), piece, own in zip(slots, step, kept, strict=True):
                    if (
                        piece is not None
                        and ticket.fault is None
                        and (ready := self._take(ticket, piece, own))
                    ):
                        pieces[index] = ready
                if pieces:
                    channel.send(pieces)
        finally:
            if is_async and hasattr(source, "aclose"):
                await source.aclose()
            elif hasattr(source, "close"):
                source.close()
        for (_, ticket, _), own in zip(slots, kept, strict=True):
            ticket.answers.append("".join(own) if all(isinstance(each, str) for each in own) else own)
        return None

    def _take(self, ticket: Ticket, piece: Any, kept: list[Any]) -> Reply | Fault | None:
        """What to send for one piece, if anything goes now."""
        if isinstance(piece, Exception):
            ticket.fault = self._fault(piece)
            return ticket.fault
        try:
            piece = self._narrow_piece(piece) if self._narrow_piece else piece
            if ticket.stream_type is None:
                kept.append(piece)
                return None
            body, content_type = results.frame(piece, ticket.accept, ticket.stream_type)
            ticket.stream_type = ticket.stream_type or content_type
            return self._piece(ticket, self._within_limit(body), content_type, more=True)
        except Exception as error:
            ticket.fault = diagnosis.from_unsendable(error)
            return ticket.fault

    def _piece(self, ticket: Ticket, body: bytes, content_type: str, *, more: bool) -> Reply:
        if results.EVENTS in ticket.accept:  # A proxy must not hold these back.
            headers = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            return Reply(body, results.EVENTS, headers=headers, more=more)
        return Reply(body, content_type, more=more)

    def _within_limit(self, body: bytes) -> bytes:
        if len(body) > (limit := self.spec.max_response_size):
            raise OverflowError(f"the reply is {len(body)} bytes, and max_response_size is {limit}")
        return body

    def _fault(self, error: Exception) -> Fault:
        """For an error that concerns one request alone."""
        if isinstance(error, BadRequest):
            return Fault(Remedy.NONE, clip(error.message), status=error.status)
        return refusal_of(error) or replace(
            diagnosis.from_exception(error, self.spec, ""), remedy=Remedy.NONE
        )


def _channel(context: Context) -> Any:
    return context.cl_socket


def _request_of(slot: Slot, context: Context) -> relight.Request:
    index, ticket, _ = slot
    request = ticket.request
    headers = combined(request.headers)
    has_left = partial(_channel(context).client_left, index)
    return relight.Request(
        id=request.id, headers=RequestHeaders(headers), deadline=request.deadline, has_left=has_left
    )


def _is_batch(result: Any, size: int) -> bool:
    return (isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0) and len(result) == size


def _not_a_batch(step: Any, size: int, form: Form) -> Fault:
    text = (
        f"{form.written} is given a batch, so it must yield a list of {size}, with a piece for each "
        f"request, not a {type(step).__name__}. To take one request, annotate it, as in `prompt: str`"
    )
    failure = Failure(kind="handler", type="WrongResults", message=text)
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, 503)
