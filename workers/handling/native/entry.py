"""The entry for a native handler: read and prepare each request alone, call or stream, and encode."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any

import relight
from ts.context import Context
from workers import clock
from workers.description import Description
from workers.errors import BadRequest
from workers.failures import Failure
from workers.formats import codec
from workers.handling import diagnosis
from workers.handling.entry import Diagnose, Found
from workers.handling.envelopes.opened import Groups, Opened
from workers.handling.envelopes.v2 import JoinedTensors, V2Request
from workers.handling.headers import RequestHeaders, checked, combined
from workers.handling.loop import run_now
from workers.handling.native.annotations import is_response
from workers.handling.native.functions import Parts, cannot_call
from workers.handling.native.protocols import Reader
from workers.handling.native.results import BINARY, EVENTS, NPY, TEXT, encode, frame
from workers.handling.native.returns import Filter, piece_of, result_filter
from workers.messages import Reply, Request
from workers.outcome import ENDS_WORKER, Channel, Fault, Remedy
from workers.spec import ModelSpec

_FRAMING_BYTES = 256  # Room for a NumPy file's header, or an envelope's own fields.
_NO_BUFFERING = (("cache-control", "no-cache"), ("x-accel-buffering", "no"))  # Proxies must not hold events.
_END = object()


@dataclass(slots=True)
class Pending:
    """One request on its way through the handler: what the handler sees of it, and its reply's form."""

    request: Request
    opened: Opened
    max_size: int  # Of the reply.
    position: int = 0  # In its batch.
    result: Any = None
    stream_type: str | None = None  # The Content-Type of the stream so far, once the handler has begun one.
    reserved_bytes: int = _FRAMING_BYTES
    kept_bytes: int = 0
    totals: dict[str, float] = field(default_factory=dict)  # The calls for all of its instances share them.

    @property
    def is_bare(self) -> bool:
        """Whether its one result is the whole reply. Only such a request can get a stream or a NumPy file."""
        return type(self.opened) is Opened

    @property
    def accept(self) -> str:
        found = (value for name, value in self.request.headers if name == b"accept")
        return next(found, b"").decode("latin-1").lower()

    def for_handler(self, channel: Channel | None = None) -> relight.Request:
        """`prepare` has no channel, since it may run in another process."""
        request = self.request
        return relight.Request(
            id=request.id,
            headers=RequestHeaders(combined(request.headers)),
            deadline=clock.to_monotonic(request.deadline),
            reply_headers=self.opened.reply_headers,
            has_left=lambda: channel is not None and self.position in channel.departed(),
            report_progress=partial(channel.send, {}) if channel else bool,
            reserve=self._reserve,
            _totals=self.totals,
        )

    def reply(self) -> Reply:
        """The whole reply, or the end of its stream. Raises if the result cannot be sent."""
        result, headers = self.result, self.opened.reply_headers.items()
        if self.stream_type is not None:
            return self._piece(b"", self.stream_type or TEXT, more=False)
        if not is_response(result):
            body, content_type = encode(result, self.accept if hasattr(result, "dtype") else "")
            return checked(Reply(body, content_type), headers, self.max_size)
        if not hasattr(result, "body"):
            raise TypeError(f"in place of a {type(result).__name__}, return a path, or yield the pieces")
        reply = Reply(bytes(result.body), BINARY, int(result.status_code))
        return checked(reply, [*headers, *result.headers.items()], self.max_size)

    def piece(self, value: Any) -> Reply:
        body, content_type = frame(value, self.accept, self.stream_type or "")
        self.stream_type = self.stream_type or content_type
        return self._piece(body, content_type, more=True)

    def count_kept(self, piece: Any) -> None:
        """Raises if the pieces that wait to be joined are too large already, as an endless stream's get."""
        self.kept_bytes += len(encode(piece)[0]) or 1
        if self.kept_bytes > self.max_size:
            raise OverflowError(f"the reply's pieces are more than max_response_size ({self.max_size} bytes)")

    def _piece(self, body: bytes, content_type: str, *, more: bool) -> Reply:
        headers = list(self.opened.reply_headers.items())
        if EVENTS in self.accept:
            content_type, headers = EVENTS, [*_NO_BUFFERING, *headers]
        return checked(Reply(body, content_type, more=more), headers, self.max_size)

    def _reserve(self, numbers: int = 0, size: int = 0) -> None:
        # The longest float32 with its comma. KServe v2 writes a float64's digits.
        as_text = 25 if isinstance(self.opened, V2Request) else 17
        width = 4 if self.is_bare and NPY in self.accept else as_text
        self.reserved_bytes += numbers * width + size
        if self.reserved_bytes > self.max_size:
            raise relight.HTTPError(
                400,
                f"The answer could take {self.reserved_bytes} bytes, and max_response_size is "
                f"{self.max_size}; send less in one request",
            )


class NativeEntry:
    """Its items and its results are `Pending` requests."""

    def __init__(self, spec: ModelSpec, found: Found, context: Context, diagnose: Diagnose) -> None:
        """The signatures are read first, so that a mistake in one does not wait for the weights."""
        self._spec, self._diagnose = spec, diagnose
        self._groups = Groups(spec, diagnose)
        parts = Parts(spec, found, context)
        self._predict, self._prepare = predict, prepare = parts.predict, parts.prepare
        self.target: Any = predict.target
        # Whether one request's items may run at once. Each of these settings asks for calls in order.
        self._overlaps = predict.is_async and not (spec.sequence_batching or spec.async_batching)
        if (first := prepare or predict).untyped:
            self._reader = Reader(spec, first)
        else:
            from workers.handling.native.typed import TypedReader

            self._reader = TypedReader(spec, first, has_task=bool(found.description.task))
        returns = predict.returns
        try:
            may_list = predict.streams and not predict.batches  # It may still return its pieces as a list.
            self._narrow = result_filter(list[returns] if may_list else returns)  # type: ignore[valid-type]
            self._narrow_piece = result_filter(returns if predict.streams else piece_of(returns))
        except NameError as error:
            raise cannot_call(self.target, f"the annotation of the result is needed, but {error}") from None
        told = self._reader.describe(predict)
        facts = {name: value for name, value in vars(parts.load()).items() if value is not None}
        if "example" in facts:
            told |= {"example_is_made_up": False, "template": None}
        told |= {"batches": predict.batches, "is_async": predict.is_async, "prepares": bool(prepare)}
        self._description = replace(found.description, **told | facts)

    def describe(self) -> Description:
        return self._description

    def decode(self, request: Request) -> Pending | Reply | Fault:
        if request.operation == "describe":
            return Reply(b"{}", codec.JSON)
        if request.operation == "explain":
            return Fault(Remedy.NONE, "This model gives no explanations", status=501)
        try:
            return Pending(request, self._reader.open(request), self._spec.max_response_size)
        except Exception as error:  # The handler's own validators run here, and may raise anything.
            return self._fault(error)

    def prepare(self, item: Any) -> Any:
        if (prepare := self._prepare) is None or type(item) is not Pending:
            return item
        _stop_gradients()
        item.request = replace(item.request, fields=[])  # A helper need not send the body back.
        more = {prepare.request: item.for_handler()} if prepare.request else {}
        prepared, size_bytes = [], 0
        try:
            for arguments in item.opened.items:
                if isinstance(value := prepare.target(**arguments, **more), Exception):
                    return self._fault(value)
                if len(item.opened.items) > 1:
                    self._reader.check_prepared(size_bytes := size_bytes + getattr(value, "nbytes", 0))
                prepared.append(self._predict.item(value))
        except Exception as error:
            return self._fault(error)
        item.opened.items = prepared
        return item

    def run(self, items: list[Any], context: Context, channel: Channel) -> Any:
        running = self._run(items, channel)
        return running if self._predict.is_async else run_now(running)

    def encode(self, result: Any) -> Reply | Fault:
        if type(result) is not Pending:
            return result  # type: ignore[no-any-return]
        if type(result.result) is Fault:
            return result.result
        try:
            return result.reply()
        except Exception as error:
            return diagnosis.from_unsendable(error)

    async def _run(self, batch: list[Any], channel: Channel) -> list[Any] | Fault:
        _stop_gradients()
        pending = []
        for position, each in enumerate(batch):
            if type(each) is Pending:
                each.position = position
                pending.append(each)
        if not pending:
            return batch
        if len(pending) < len(batch):  # These need not wait for the rest of their batch.
            channel.send({position: each for position, each in enumerate(batch) if type(each) is not Pending})
        items = [each.opened.items[0] for each in pending if each.is_bare]
        if len(items) == len(pending):  # The usual batch is spared the work of grouping.
            results = await self._call(items, pending, channel)
            if type(results) is not list or len(results) != len(pending):
                return diagnosis.from_wrong_results(results, len(pending), self._spec)
        else:
            results = await self._groups.run(
                [each.opened for each in pending],
                lambda items, indices: self._call(items, [pending[index] for index in indices], channel),
            )
        for each, result in zip(pending, results, strict=True):
            each.result = result
        return batch

    async def _call(self, items: Any, owners: list[Pending], channel: Channel) -> Any:
        """Return a result for each item, if the handler does. `owners` has each item's request."""
        predict, name = self._predict, self._predict.request
        if not predict.batches:
            calls = map(self._call_one, items, owners, repeat(channel))
            if self._overlaps and len(owners) > 1:
                return await _together(calls)
            return [await call for call in calls]
        more = {name: [owner.for_handler(channel) for owner in owners]} if name else {}
        results = predict.target(items, **more)
        if predict.is_async and inspect.isawaitable(results):
            results = await results
        if predict.streams:
            return await self._stream(results, owners, channel)
        if type(results) is not list:
            is_joined = owners and isinstance(owners[0].opened, JoinedTensors)
            if is_joined and not (self._narrow and isinstance(results, tuple)):
                return self._checked(results, self._narrow)  # Its tensors go out whole.
            if not _is_sequence(results):
                return results
            results = results.cpu() if hasattr(results, "cpu") else results  # One copy, not one for each row.
        return list(map(self._checked, results, repeat(self._narrow)))

    async def _call_one(self, arguments: dict[str, Any], owner: Pending, channel: Channel) -> Any:
        predict = self._predict
        if predict.request:
            arguments[predict.request] = owner.for_handler(channel)
        result = predict.target(**arguments)
        if predict.is_async and inspect.isawaitable(result):
            result = await result
        if hasattr(result, "__next__") or (predict.is_async and hasattr(result, "__anext__")):
            return (await self._stream(result, [owner], channel))[0]
        return self._checked(result, self._narrow)

    async def _stream(self, source: Any, owners: list[Pending], channel: Channel) -> list[Any]:
        """A batch's generator yields a list, with a piece or None for each item."""
        is_async = isinstance(source, AsyncIterator)
        kept: list[Any] = [[] for _ in owners]  # The pieces for a format that cannot stream, or a Fault.
        for owner in owners:
            owner.stream_type = "" if owner.is_bare else None
        ended: set[int] = set()
        try:
            while {owner.position for owner in owners}.difference(ended, channel.departed()):
                step: Any = await anext(source, _END) if is_async else next(source, _END)
                if step is _END:
                    break
                if not self._predict.batches:
                    step = [step]
                elif not (_is_sequence(step) and len(step) == len(owners)):
                    return [_not_a_batch(step, len(owners))] * len(owners)
                pieces = {}
                for index, (owner, piece) in enumerate(zip(owners, step, strict=True)):
                    if piece is None or owner.position in ended:
                        continue
                    if ready := self._take(owner, piece, kept[index]):
                        pieces[owner.position] = ready
                    if isinstance(ready, Fault):
                        kept[index] = ready
                        ended.add(owner.position)
                if any(piece is not None for piece in step):
                    channel.send(pieces)  # A piece that is kept for later still renews the deadline.
        finally:
            if is_async and hasattr(source, "aclose"):
                await source.aclose()
            elif hasattr(source, "close"):
                source.close()
        return list(map(_whole, kept))

    def _take(self, owner: Pending, piece: Any, kept: list[Any]) -> Reply | Fault | None:
        """What to send for one piece, if anything goes now."""
        if isinstance(piece := self._checked(piece, self._narrow_piece), Fault):
            return piece
        try:
            if owner.stream_type is not None:
                return owner.piece(piece)
            owner.count_kept(piece)
            kept.append(piece)
            return None
        except Exception as error:
            return diagnosis.from_unsendable(error)

    def _checked(self, result: Any, narrow: Filter | None) -> Any:
        """The result as its annotation declares it, or the Fault that it stands for."""
        if isinstance(result, Exception):
            return self._fault(result)
        try:
            return narrow(result) if narrow else result
        except Exception as error:  # The validators of the declared type run here.
            return diagnosis.from_unsendable(error)

    def _fault(self, error: Exception) -> Fault:
        """For an error that concerns one request alone. One that has spoiled the worker is raised."""
        if isinstance(error, BadRequest):
            return diagnosis.refusal_by(error)
        if (fault := diagnosis.refusal_of(error) or self._diagnose(error)).remedy in ENDS_WORKER:
            raise error
        return replace(fault, remedy=Remedy.NONE)


async def _together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """If one raises, the others are cancelled. A TaskGroup would hide its error in a group."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _stop_gradients() -> None:
    """They are left off for the thread, since calls on it may overlap."""
    if (torch := sys.modules.get("torch")) and hasattr(torch, "no_grad") and torch.is_grad_enabled():
        torch.set_grad_enabled(False)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0)


def _whole(pieces: Any) -> Any:
    is_text = isinstance(pieces, list) and all(isinstance(each, str) for each in pieces)
    return "".join(pieces) if is_text else pieces


def _not_a_batch(step: Any, size: int) -> Fault:
    text = (
        f"predict is given a batch, so it must yield a list of {size}, with a piece for each request, "
        f"not a {type(step).__name__}. To take one request, annotate it, as in `prompt: str`"
    )
    failure = Failure(kind="handler", type="WrongResults", message=text)
    return Fault(Remedy.NONE, f"Prediction failed: {text}", failure, diagnosis.HANDLER_FAILED)
