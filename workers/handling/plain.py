"""Plain handlers: `predict(batch)` and an optional `load`, with nothing from `ts`."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

from ts.context import Context


def is_plain(target: Any) -> bool:
    """TorchServe's functions take data and a context; a plain one takes only the batch."""
    if not inspect.isfunction(target):
        return False
    kinds = [parameter.kind for parameter in inspect.signature(target).parameters.values()]
    return [kind for kind in kinds if kind is not Parameter.KEYWORD_ONLY] == [Parameter.POSITIONAL_OR_KEYWORD]


def adapt(module: ModuleType, predict: Callable[..., Any], context: Context) -> Callable[[Any, Context], Any]:
    """Run `load`, then return `predict` as a TorchServe function."""
    load = getattr(module, "load", None)
    if inspect.isfunction(load) and load.__module__ == module.__name__:
        offered = {
            "model_dir": Path(context.system_properties["model_dir"]),
            "device": context.system_properties["device"],
            "config": context.model_yaml_config,
        }
        wanted = inspect.signature(load).parameters
        load(**{name: value for name, value in offered.items() if name in wanted})

    def call(rows: list[Any], context: Context) -> Any:
        with getattr(sys.modules.get("torch"), "no_grad", contextlib.nullcontext)():
            results = predict([_payload(row) for row in rows])
        if hasattr(results, "tolist"):
            return results.tolist()
        if isinstance(results, list | tuple):
            return [result.tolist() if hasattr(result, "tolist") else result for result in results]
        return results

    return call


def _payload(row: Any) -> Any:
    """The body, or the only upload under its customary name; a form with other fields stays a dict."""
    if isinstance(row, dict) and ("body" in row or row.keys() == {"data"}):
        row = row["body"] if "body" in row else row["data"]
    return bytes(row) if isinstance(row, bytearray) else row
