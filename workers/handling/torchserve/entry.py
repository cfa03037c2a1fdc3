"""The entry for a handler in TorchServe's form. It is given rows, and reaches its requests by its context."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from ts.context import Context, RequestProcessor
from workers.description import Description
from workers.errors import BadRequest
from workers.formats import codec
from workers.handling import diagnosis
from workers.handling.entry import Diagnose, Found
from workers.handling.envelopes.opened import Groups, Opened
from workers.handling.envelopes.v2 import JoinedTensors
from workers.handling.headers import RequestHeaders, checked, combined
from workers.handling.loop import event_loop, run_now
from workers.handling.torchserve.rows import Rows
from workers.logs import log
from workers.messages import Reply, Request
from workers.outcome import Channel, Fault
from workers.spec import ModelSpec

Handle = Callable[[Any, Context], Any]

_RELOADS = "%s.initialize never sets self.initialized = True, so the model is loaded again for every request"


class Exchange(RequestProcessor):
    """One request as a handler sees it through its context, and the reply made from what the handler did."""

    # One of these is made for every request, so what is rarely set lives on the class.
    row: Any = None  # What the handler is given, unless the request has an envelope.
    opened: Opened | None = None
    result: Any = None
    should_stop: Callable[[Any], bool | None] | None = None  # With continuousBatching, asked of the result.
    _headers: RequestHeaders | None = None

    def __init__(self, request: Request, spec: ModelSpec, keeps_nan: bool) -> None:
        super().__init__({})
        self.request = request
        self._sequence_headers = spec.sequence_headers
        self._max_size = spec.max_response_size
        self._keeps_nan = keeps_nan

    def get_request_properties(self) -> RequestHeaders:
        # Built on first use: most handlers never look.
        if self._headers is None:
            self._headers = headers = RequestHeaders()
            ours = self._made_up_headers()
            for name, value in combined(self.request.headers).items():
                if name not in ours:
                    headers[name if "_" in name else name.title()] = value
            headers.update({name: value for name, value in ours.items() if value is not None})
            for field in self.request.fields:
                headers.setdefault(field.name, {"content-type": field.content_type})
        return self._headers

    def _made_up_headers(self) -> dict[str, str | None]:
        """TorchServe's handlers read these as headers. A client's own header of such a name is dropped."""
        request = self.request
        ours = {
            "explain": str(request.operation == "explain"),
            "describe": "True" if request.operation == "describe" else None,
            "url_path": request.path,
        }
        if sequence := request.sequence:
            values = sequence.id.decode("latin-1"), sequence.start and "true", sequence.end and "true"
            ours |= {
                n.lower(): value for n, value in zip(self._sequence_headers, values, strict=True) if value
            }
        return ours

    def reply(self, result: Any, *, more: bool) -> Reply | Fault:
        """Raises if the result, or the status or a header that the handler set, cannot be sent."""
        if isinstance(result, Fault):
            return result
        if isinstance(result, Exception) and (refusal := diagnosis.refusal_of(result)):
            return refusal
        body, content_type = codec.encode(result, keep_nan=self._keeps_nan)
        reply = Reply(body, content_type, int(self._status_code or 200), [], more)
        if more and content_type == codec.JSON:  # Several documents in a row are not JSON.
            reply.content_type = codec.LOOSE_JSON
        checked(reply, self._response_header.items(), self._max_size)
        if content_type == codec.LOOSE_JSON and "json" in reply.content_type.lower():
            reply.content_type = codec.LOOSE_JSON  # It holds NaN, whatever the handler calls it.
        return reply


class TorchServeEntry:
    """Its items and its results are `Exchange`s."""

    def __init__(self, spec: ModelSpec, found: Found, context: Context, diagnose: Diagnose) -> None:
        module, target, self._known = found
        self._spec = spec
        self.target: Any = target
        if inspect.isclass(target):
            self.target = target()
            if hasattr(self.target, "initialize"):
                self.target.initialize(context)
            self._handle: Handle = self.target.handle
        else:
            if inspect.iscoroutine(loading := target(None, context)):
                event_loop().run_until_complete(loading)
            self._handle = _warn_if_reloading(module, target)
        # TorchServe's clients get its bytes, though a bare NaN is not JSON. It has no array handler.
        self._keeps_nan = type(self.target).__module__ != "ts.torch_handler.array_handler"
        # Such a handler keeps state for each request, so it must see each as one row, as the client sent it.
        self._takes_one_row = not spec.async_batching if spec.async_handler else spec.continuous_batching
        self._rows = Rows(spec, self.target)
        self._groups = Groups(spec, diagnose)

    def describe(self) -> Description:
        steps = filter(None, (getattr(self.target, name, None) for name in ("handle", "preprocess")))
        modules = [getattr(inspect.unwrap(step), "__module__", None) or "" for step in steps]
        is_built_in = modules and all(module.startswith("ts.") for module in modules)
        tensors = self._rows.signature().document()
        return replace(self._known, reader="relight" if is_built_in else "handler", tensors=tensors)

    def decode(self, request: Request) -> Exchange | Fault:
        exchange = Exchange(request, self._spec, self._keeps_nan)
        if not (request.envelope or self._spec.envelope):
            exchange.row = self._rows.row(request)
            return exchange
        try:
            if self._takes_one_row:
                exchange.row = self._rows.row(self._rows.without_raw_tensors(request))
                return exchange
            exchange.opened = self._rows.open(request)
        except BadRequest as error:
            return diagnosis.refusal_by(error)
        if exchange.opened.parameters is not None:
            exchange.get_request_properties()["parameters"] = exchange.opened.parameters
        return exchange

    def prepare(self, item: Any) -> Any:
        return item

    def run(self, items: list[Any], context: Context, channel: Channel) -> Any:
        rows = [item.row for item in items if type(item) is Exchange and item.opened is None]
        if self._spec.async_handler:
            return self._run_in_groups(items, context, channel)
        if len(rows) < len(items) or self._takes_one_row:
            return run_now(self._run_in_groups(items, context, channel))
        # The usual batch is spared the work of grouping.
        self._show(items, range(len(items)), context, channel)
        try:
            results = self._handle(rows, context)
        finally:
            context.cl_socket = None
        if not (isinstance(results, list) and len(results) == len(items)):
            return diagnosis.from_wrong_results(results, len(items), self._spec)
        for exchange, result in zip(items, results, strict=False):
            exchange.result = result
        return items

    def encode(self, result: Any) -> Reply | Fault:
        if type(result) is not Exchange:
            return result  # type: ignore[no-any-return]
        try:
            reply = result.reply(result.result, more=False)
            if result.should_stop and isinstance(reply, Reply):
                verdict = result.should_stop(result.result)
                reply.more = verdict is not None and not verdict
        except Exception as error:
            return diagnosis.from_unsendable(error)
        return reply

    async def _run_in_groups(self, items: list[Any], context: Context, channel: Channel) -> list[Any]:
        for item in items:
            if type(item) is Exchange and item.opened is None:
                item.opened = Opened(item.request.id, [item.row])
        batch = [getattr(item, "opened", item) for item in items]
        results = await self._groups.run(batch, partial(self._call, items, context, channel))
        for item, opened, result in zip(items, batch, results, strict=True):
            if type(item) is Exchange:
                item.result = result
                item.get_response_headers().update(opened.reply_headers)
        return items

    async def _call(
        self, items: list[Any], context: Context, channel: Channel, rows: Any, positions: list[int]
    ) -> Any:
        exchanges = [items[position] for position in positions]
        opened, explain = exchanges[0].opened, exchanges[0].request.operation == "explain"
        self._show(exchanges, positions, context, channel)
        try:
            if isinstance(opened, JoinedTensors) and (model := self._rows.model):
                return model.infer(rows, opened.datatypes, context, explain)
            results = self._handle(rows, context)
            if self._spec.async_handler:
                return await results if inspect.isawaitable(results) else results
        finally:
            context.cl_socket = None
        if self._spec.continuous_batching and (criteria := context.stopping_criteria):
            if len(criteria) < len(rows):
                raise ValueError(f"context.stopping_criteria has {len(criteria)} items for {len(rows)} rows")
            for exchange, should_stop in zip(exchanges, criteria, strict=False):
                exchange.should_stop = should_stop
        return results

    def _show(
        self, exchanges: list[Exchange], positions: Sequence[int], context: Context, channel: Channel
    ) -> None:
        """Let the handler find each row's request in the context, under the row's index."""
        context.request_ids = {row: exchange.request.id for row, exchange in enumerate(exchanges)}
        context.request_processor = list(exchanges)
        context.cl_socket = _RowsToRequests(channel, exchanges, positions)


@dataclass
class _RowsToRequests:
    """The context's `cl_socket`, through which `ts` streams pieces and asks after clients."""

    _channel: Channel
    _exchanges: list[Exchange]
    _positions: Sequence[int]

    def send(self, results: dict[int, Any]) -> None:
        """Pieces have no envelope. Those for the rows of one request follow each other."""
        pieces: dict[int, Reply | Fault] = {}
        for row, result in results.items():
            if (position := self._positions[row]) in pieces:
                self._channel.send(pieces)
                pieces = {}
            pieces[position] = self._exchanges[row].reply(result, more=True)
            if opened := self._exchanges[row].opened:
                opened.streamed = True
        self._channel.send(pieces)

    def client_left(self, idx: int) -> bool:
        return self._positions[idx] in self._channel.departed()


def _warn_if_reloading(module: ModuleType, function: Handle) -> Handle:
    """A function over a singleton runs `initialize` until that sets `initialized`. Some never do."""
    singletons = [value for value in vars(module).values() if hasattr(type(value), "initialize")]
    singletons = [value for value in singletons if hasattr(value, "initialized") and not value.initialized]
    if not singletons:
        return function

    def call(data: Any, context: Context) -> Any:
        results = function(data, context)
        while singletons:
            if not (singleton := singletons.pop()).initialized:
                log.warning(_RELOADS, type(singleton).__name__)
        return results

    return call
