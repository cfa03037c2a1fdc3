"""Load a handler, in whichever form it has, into the one form that a worker calls."""

import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from relight.models import current_caller
from relight.tasks import TASK_ATTRIBUTE
from ts.context import Context
from workers.formats import codec
from workers.handling import discovery, plain
from workers.handling.discovery import handler_module as handler_module
from workers.handling.envelopes.readers import reader_of
from workers.handling.exchange import Exchange
from workers.handling.native import forms
from workers.handling.native.calls import Caller, Line
from workers.handling.native.forms import EntryPointError, Shape
from workers.handling.native.refusals import refusal_of
from workers.handling.native.returns import Filter, result_filter
from workers.logs import log
from workers.messages import Reply, Request
from workers.outcome import Fault, OpenLine, Pace
from workers.spec import ModelSpec

Call = Callable[[Any, Context], Any]

_RELOADS = "%s.initialize never sets self.initialized = True, so the model is loaded again for every request"


@dataclass
class Entry:
    """Each request is decoded alone, a batch is run in one call, and each result is encoded alone."""

    spec: ModelSpec
    run: Call
    about: dict[str, Any]  # What the load reports. Its "entry" is such as "class Handler in handler.py".
    target: Any  # The handler's instance, or its function as written.
    from_row: Callable[[Any], Any] | None = None  # From TorchServe's row to an item, if they differ.
    pace: Pace | None = None  # With a depth, `run` returns an awaitable, and calls overlap on one loop.
    keeps_nan: bool = False  # TorchServe's clients get its bytes, though a bare NaN is not JSON.
    narrow: Filter | None = None  # Applies a plain function's return annotation to one result.
    opens_envelopes = False

    def decode(self, request: Request) -> Any:
        return self.from_row(self.row(request)) if self.from_row else self.row(request)

    def encode(self, exchange: Exchange, value: Any, more: bool = False) -> Reply | Fault:
        if isinstance(value, Exception) and (refusal := refusal_of(value)):
            return refusal
        return exchange.reply(value, max_size=self.spec.max_response_size, more=more, keep_nan=self.keeps_nan)

    def row(self, request: Request) -> dict[str, Any]:
        if self.spec.decode_input:
            return {field.name: codec.decode(field) for field in request.fields}
        return {field.name: bytearray(field.data) for field in request.fields}

    def call(self, rows: list[Any], context: Context) -> Any:
        """Run a batch that is in TorchServe's form, as envelopes make it."""
        return self.run(list(map(self.from_row, rows)) if self.from_row else rows, context)


class _PlainEntry(Entry):
    """`predict(batch)` is answered as TorchServe's form is, and may also give what a typed handler may."""

    def encode(self, exchange: Exchange, value: Any, more: bool = False) -> Reply | Fault:
        try:
            reply = super().encode(exchange, value, more)
        except TypeError:
            from workers.handling.native import results

            body, content_type = results.encode(value)
            exchange.add_response_property("content-type", content_type)
            return super().encode(exchange, body, more)
        if isinstance(value, str) and isinstance(reply, Reply):
            reply.content_type = reply.content_type or "text/plain; charset=utf-8"
        return reply


def load_entry(spec: ModelSpec, context: Context, open_line: OpenLine) -> Entry:
    current_caller.set(Caller(line := Line(open_line), context))
    if importlib.util.find_spec(name := handler_module(spec)) is None:
        raise EntryPointError(f"the handler {spec.handler!r} is not in the archive, and is not a built-in")
    module = importlib.import_module(name)
    file, wanted = Path(module.__file__ or module.__name__).name, spec.handler.partition(":")[2]
    target = discovery.find_target(module, file, wanted)
    is_torchserves = discovery.is_torchserves(module, target, wanted)
    kind = "class" if inspect.isclass(target) else "function" if is_torchserves else "plain function"
    about = {"entry": f"{kind} {getattr(target, '__name__', 'handle')} in {file}", **_task_of(target)}
    entry = (_load_torchserves if is_torchserves else _load_plain)(spec, module, target, about, context)
    about.setdefault("reader", reader_of(entry.target))
    if spec.async_handler or (entry.pace and entry.pace.depth):
        entry.run = partial(_run_for_own_requests, entry.run, line)
    return entry


def _load_torchserves(
    spec: ModelSpec, module: ModuleType, target: Any, about: dict[str, Any], context: Context
) -> Entry:
    if inspect.isclass(target):
        instance: Any = target()
        if hasattr(instance, "initialize"):
            instance.initialize(context)
        # On a user's class, an attribute named `about` could be anything.
        if is_hubs := type(instance).__module__.startswith("workers."):
            about |= getattr(instance, "about", {})
        is_native = is_hubs or type(instance).__module__ == "ts.torch_handler.array_handler"
        return Entry(spec, instance.handle, about, instance, keeps_nan=not is_native)
    if inspect.iscoroutine(loading := target(None, context)):
        plain.event_loop().run_until_complete(loading)
    return Entry(spec, _warn_if_reloading(module, target), about, target, keeps_nan=True)


def _load_plain(
    spec: ModelSpec, module: ModuleType, target: Any, about: dict[str, Any], context: Context
) -> Entry:
    """The signature is read first, so that a mistake in it does not wait for the weights."""
    owner = plain.call_with_offered(target, context) if inspect.isclass(target) else None
    predict = target if owner is None else owner.predict
    about |= _task_of(predict)
    form = forms.read_form(predict, declares_task="task" in about, has_task=bool(spec.task))
    needs_loop = form.is_async and not spec.async_handler  # That setting has its own way of awaiting.
    if form.shape is Shape.PLAIN and not (form.streams or form.request or needs_loop):
        narrow = result_filter(form.returns)
        entry: Entry = _PlainEntry(
            spec, lambda batch, _: plain.run(predict, batch, narrow), about, predict, plain.payload
        )
        entry.narrow = narrow
    else:
        from workers.handling.native.entry import TypedEntry  # It brings pydantic, and builds on this module.

        entry = TypedEntry(spec, predict, form, about)
    if owner is None:
        plain.load_module(module, context)
    elif hasattr(owner, "load"):
        plain.call_with_offered(owner.load, context)
    return entry


def _task_of(target: Any) -> dict[str, Any]:
    """What `relight.task` has declared."""
    if not isinstance(task := getattr(target, TASK_ATTRIBUTE, None), str):
        return {}
    from workers.hub.options import TaskName

    if task not in get_args(TaskName):
        raise EntryPointError(f"relight.task takes one of {', '.join(get_args(TaskName))}, not {task!r}")
    return {"task": task}


def _run_for_own_requests(run: Call, line: Line, items: Any, context: Context) -> Any:
    """Where calls overlap each has a task and a context of its own, for which it calls other models."""
    current_caller.set(Caller(line, context))
    return run(items, context)


def _warn_if_reloading(module: ModuleType, function: Call) -> Call:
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
