"""The entry for a handler in TorchServe's form. It is given rows, and reaches its requests by its context."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from ts.context import Context
from workers.description import Description
from workers.errors import BadRequest
from workers.formats import codec
from workers.handling import diagnosis
from workers.handling.entry import Diagnose
from workers.handling.envelopes import METADATA
from workers.handling.envelopes.groups import Groups
from workers.handling.envelopes.joined import JoinedTensors
from workers.handling.envelopes.opened import Opened
from workers.handling.loop import event_loop, run_now
from workers.handling.refusals import refusal_by, refusal_of
from workers.handling.torchserve.exchange import Exchange
from workers.handling.torchserve.rows import Rows
from workers.logs import log
from workers.messages import Reply, Request
from workers.outcome import Channel, Fault
from workers.spec import ModelSpec

Handle = Callable[[Any, Context], Any]

_RELOADS = "%s.initialize never sets self.initialized = True, so the model is loaded again for every request"


class TorchServeEntry:
    """Its items and its results are `Exchange`s."""

    def __init__(
        self,
        spec: ModelSpec,
        module: ModuleType,
        target: Any,
        known: Description,
        context: Context,
        diagnose: Diagnose,
    ) -> None:
        self._spec, self._known = spec, known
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
        if type(self.target).__module__.startswith("workers."):
            self._known, self._keeps_nan = replace(known, **self.target.about), False
        # Such a handler keeps state for each request, so it must see each as one row, as the client sent it.
        self._takes_one_row = not spec.async_batching if spec.async_handler else spec.continuous_batching
        self._rows = Rows(spec, self.target)
        self._groups = Groups(spec, diagnose)

    def describe(self) -> Description:
        steps = [
            getattr(self.target, name) for name in ("handle", "preprocess") if hasattr(self.target, name)
        ]
        modules = [getattr(inspect.unwrap(step), "__module__", None) or "" for step in steps]
        is_built_in = modules and all(module.startswith(("ts.", "workers.")) for module in modules)
        tensors = self._rows.signature().document()
        return replace(self._known, reader="relight" if is_built_in else "handler", tensors=tensors)

    def decode(self, request: Request) -> Exchange | Reply | Fault:
        exchange = Exchange(request, self._spec.sequence_headers)
        if not (request.envelope or self._spec.envelope):
            exchange.row = self._rows.row(request)
            return exchange
        if request.envelope == METADATA:
            return Reply(codec.compact(self.describe().tensors), codec.JSON)
        try:
            if self._takes_one_row:
                exchange.row = self._rows.row(self._rows.without_raw_tensors(request))
                return exchange
            exchange.opened = self._rows.open(request)
        except BadRequest as error:
            return refusal_by(error)
        if exchange.opened.parameters is not None:
            exchange.get_request_properties()["parameters"] = exchange.opened.parameters
        return exchange

    def prepare(self, item: Any) -> Any:
        return item

    def run(self, items: list[Any], context: Context, channel: Channel) -> Any:
        if self._spec.async_handler or any(getattr(item, "opened", None) for item in items):
            running = self._run_opened(items, context, channel)
            return running if self._spec.async_handler else run_now(running)
        positions = [position for position, item in enumerate(items) if type(item) is Exchange]
        exchanges = [items[position] for position in positions]
        if not exchanges:
            return items
        self._show(exchanges, positions, context, channel)
        try:
            results = self._handle([exchange.row for exchange in exchanges], context)
        finally:
            context.cl_socket = None
        return self._keep(exchanges, results, context) or items

    def encode(self, result: Any) -> Reply | Fault:
        if type(result) is not Exchange:
            return result  # type: ignore[no-any-return]
        try:
            reply = self._reply(result, result.result, more=False)
            if result.should_stop and isinstance(reply, Reply):
                verdict = result.should_stop(result.result)
                reply.more = verdict is not None and not verdict
        except Exception as error:
            return diagnosis.from_unsendable(error)
        return reply

    async def _run_opened(self, items: list[Any], context: Context, channel: Channel) -> list[Any]:
        """Run a batch that has envelopes, or that must be awaited."""
        for item in items:
            if isinstance(item, Exchange) and item.opened is None:
                item.opened = Opened(item.request.id, [item.row])
        batch = [getattr(item, "opened", item) for item in items]
        results = await self._groups.run(batch, partial(self._call, items, context, channel))
        for item, result in zip(items, results, strict=True):
            if isinstance(item, Exchange) and item.opened:
                item.result = result
                item.get_response_headers().update(item.opened.reply_headers)
        return items

    async def _call(
        self, items: list[Any], context: Context, channel: Channel, rows: Any, positions: list[int]
    ) -> Any:
        first = items[positions[0]]
        self._show([items[position] for position in positions], positions, context, channel)
        try:
            if isinstance(first.opened, JoinedTensors) and (model := self._rows.model):
                return model.infer(
                    rows, first.opened.datatypes, context, first.request.operation == "explain"
                )
            results = self._handle(rows, context)
            if self._spec.async_handler and inspect.isawaitable(results):
                return await results
            return results
        finally:
            context.cl_socket = None

    def _show(
        self, exchanges: list[Exchange], positions: Sequence[int], context: Context, channel: Channel
    ) -> None:
        """Let the handler find each row's request in the context, under the row's index."""
        context.request_ids = {row: exchange.request.id for row, exchange in enumerate(exchanges)}
        context.request_processor = list(exchanges)
        context.cl_socket = _Stream(channel, exchanges, positions, self._reply)

    def _keep(self, exchanges: list[Exchange], results: Any, context: Context) -> Fault | None:
        """Give each exchange its result, or return why that cannot be done."""
        if not (isinstance(results, list) and len(results) == len(exchanges)):
            return diagnosis.from_wrong_results(results, len(exchanges), self._spec)
        for exchange, result in zip(exchanges, results, strict=False):
            exchange.result = result
        if self._spec.continuous_batching and (criteria := context.stopping_criteria):
            if len(criteria) < len(results):
                raise ValueError(
                    f"context.stopping_criteria has {len(criteria)} items for {len(results)} rows"
                )
            for exchange, should_stop in zip(exchanges, criteria, strict=False):
                exchange.should_stop = should_stop
        return None

    def _reply(self, exchange: Exchange, value: Any, more: bool) -> Reply | Fault:
        if isinstance(value, Fault):
            return value
        if isinstance(value, Exception) and (refusal := refusal_of(value)):
            return refusal
        return exchange.reply(
            value, max_size=self._spec.max_response_size, more=more, keep_nan=self._keeps_nan
        )


class _Stream:
    """The context's `cl_socket`, through which `ts` streams pieces and asks after clients."""

    def __init__(
        self,
        channel: Channel,
        exchanges: list[Exchange],
        positions: Sequence[int],
        reply: Callable[[Exchange, Any, bool], Reply | Fault],
    ) -> None:
        self._channel, self._exchanges, self._positions, self._reply = channel, exchanges, positions, reply

    def send(self, results: dict[int, Any]) -> None:
        """Pieces have no envelope. Those for the rows of one request follow each other."""
        pieces: dict[int, Reply | Fault] = {}
        for row, result in results.items():
            if (position := self._positions[row]) in pieces:
                self._channel.send(pieces)
                pieces = {}
            pieces[position] = self._reply(self._exchanges[row], result, True)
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
