"""Plain handlers: `predict` and an optional `load`, as functions or in a class, with nothing from `ts`."""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ts.context import Context
from workers.handling.native.forms import EntryPointError
from workers.handling.native.returns import Filter

_thread = threading.local()


def is_plain(target: Any) -> bool:
    """TorchServe's functions take data and a context; a plain one takes only the batch."""
    is_function = inspect.isfunction(target) or inspect.ismethod(target)
    parameters = inspect.signature(target).parameters.values() if is_function else ()
    return [p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters if p.kind is not p.KEYWORD_ONLY] == [True]


def event_loop() -> asyncio.AbstractEventLoop:
    """The worker's one loop, so that what an async load makes is still good when requests come."""
    if not hasattr(_thread, "loop"):
        _thread.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(_thread.loop)
    loop: asyncio.AbstractEventLoop = _thread.loop
    return loop


def load_module(module: ModuleType, context: Context) -> None:
    function = getattr(module, "load", None)
    if inspect.isfunction(function) and function.__module__ == module.__name__:
        call_with_offered(function, context)


def call_with_offered(function: Callable[..., Any], context: Context) -> Any:
    """Call a `load` or a class with whichever of the model's particulars it names."""
    folder, device = Path(context.system_properties["model_dir"]), context.system_properties["device"]
    offered = {"model_dir": folder, "device": device, "config": context.model_yaml_config}
    signature = inspect.signature(function)
    arguments = {name: offered[name] for name in offered.keys() & signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise EntryPointError(
            f"Cannot call {function.__name__}({', '.join(signature.parameters)}): {error}. "
            "It may ask for model_dir, device and config"
        ) from None
    result = function(**arguments)
    return event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result


def call(predict: Any, batch: Any, narrow: Filter | None) -> Any:
    """The function's results, each as its return annotation declares it."""
    with getattr(sys.modules.get("torch"), "no_grad", contextlib.nullcontext)():
        results = predict(batch)
    if narrow is None:
        return results
    return list(map(narrow, results)) if isinstance(results, list | tuple) else narrow(results)


def run(predict: Any, batch: list[Any], narrow: Filter | None) -> Any:
    results = call(predict, batch, narrow)
    if isinstance(results, list | tuple):
        return [result.tolist() if hasattr(result, "tolist") else result for result in results]
    return results.tolist() if hasattr(results, "tolist") else results


def payload(row: Any) -> Any:
    """The body, or the only upload under its customary name; a form with other fields stays a dict."""
    if isinstance(row, dict) and ("body" in row or row.keys() == {"data"}):
        row = row["body"] if "body" in row else row["data"]
    return bytes(row) if isinstance(row, bytearray) else row
