"""Timing a handler's methods."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def timed(func: Method) -> Method:
    """Record each call as `ts_handler_<method>`, when model-config.yaml sets `handler: {profile: true}`."""
    name = f"ts_handler_{func.__name__}"

    @functools.wraps(func)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        context: Any = getattr(self, "context", None)
        config = getattr(context, "model_yaml_config", None)
        section = config.get("handler") if config else None
        if not (isinstance(section, dict) and section.get("profile")):
            return func(self, *args, **kwargs)
        started = _now()
        result = func(self, *args, **kwargs)
        context.metrics.add_time(name, (_now() - started) * 1000)
        return result

    return cast(Method, method)


def _now() -> float:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Otherwise only the launch of the kernels is timed.
    return time.perf_counter()
