"""Models that map tensors to tensors, which the Open Inference Protocol calls with no rows in between."""

import inspect
import sys
from types import CodeType
from typing import Any

from ts.context import Context
from workers.errors import BadRequest
from workers.handling.envelopes import arrays
from workers.handling.envelopes.signature import CONFIG_KEY, Signature, discover

_STEPS = ("preprocess", "postprocess", "handle")
_WITHOUT_STEPS = ("ts.torch_handler.base_handler", "ts.torch_handler.array_handler")


class TensorModel:
    """The `inference` step of a BaseHandler."""

    def __init__(self, target: Any, declared: Signature) -> None:
        self._target = target
        self._own = discover(target.model)
        # Raw tensors pass these by, which only the handler's author can know to be right.
        self.skipped_steps = [] if declared.inputs or declared.outputs else self._own_steps(*_STEPS)
        self.signature = Signature(
            self._own.platform, declared.inputs or self._own.inputs, declared.outputs or self._own.outputs
        )

    @classmethod
    def of(cls, target: Any, declared: Signature) -> "TensorModel | None":
        """None for a handler with no model, and for one that reads the protocol's JSON itself."""
        base = getattr(sys.modules.get("ts.torch_handler.base_handler"), "BaseHandler", None)
        if base is None or not isinstance(target, base) or getattr(target, "model", None) is None:
            return None
        says_so = declared.inputs or declared.outputs
        return cls(target, declared) if says_so or not _reads_inputs(type(target)) else None

    @property
    def takes_rows(self) -> bool:
        """Whether the handler has code of its own for a request's row."""
        return bool(self._own_steps("preprocess", "handle"))

    def _own_steps(self, *names: str) -> list[str]:
        steps = {name: getattr(self._target, name) for name in names}
        return [name for name, step in steps.items() if _home_of(step) not in _WITHOUT_STEPS]

    def check_takes_tensors(self) -> None:
        """Raises BadRequest if raw tensors would skip code that the handler's author counts on."""
        if self.skipped_steps:
            as_bytes = ", or send each request's body as an element of one BYTES input" * self.takes_rows
            raise BadRequest(
                f"Raw tensors would skip this handler's own {' and '.join(self.skipped_steps)}. To give them "
                f"straight to its model, declare {CONFIG_KEY} in its model-config.yaml. Otherwise use "
                f"/predictions{as_bytes}"
            )

    def infer(self, inputs: dict[str, Any], datatypes: list[str], context: Context, explain: bool) -> Any:
        handler = self._target
        handler.context = context
        values = {
            name: arrays.to_torch(array, datatype, handler.device)
            for (name, array), datatype in zip(inputs.items(), datatypes, strict=True)
        }
        first, *others = values.values()
        if explain:
            if others:
                raise BadRequest(f"An explanation takes one input, and the request has {len(values)}")
            target = context.get_request_header(0, "parameters").get("target")
            return handler.explain_handle(first, [{"target": target}])
        own = [port.name for port in self._own.inputs]
        if values.keys() <= set(own) and list(values) != own[: len(values)] and own[0] in values:
            return handler.inference(values.pop(own[0]), **values)  # Out of order, or skipping an optional.
        return handler.inference(first, *others)


def _home_of(step: Any) -> str:
    """The module that a step's code is in. A decorator copies `__module__`, so its own code is asked."""
    while (home := getattr(step, "__globals__", {}).get("__name__", "")) == "ts.handler_utils.timer":
        step = step.__wrapped__
    return str(home)


def _reads_inputs(cls: type) -> bool:
    """TorchServe passes the body through, so a handler written for it there has the string "inputs"."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("ts.")]
    # Unwrapping also opens static and class methods.
    members = [inspect.unwrap(member) for base in own for member in vars(base).values()]
    functions = [member for member in members if inspect.isfunction(member)]
    functions += [
        helper
        for function in functions
        for helper in function.__globals__.values()
        if inspect.isfunction(helper) and helper.__globals__ is function.__globals__
    ]
    return any(_has_constant(function.__code__, "inputs") for function in functions)


def _has_constant(code: CodeType, text: str) -> bool:
    return any(
        _has_constant(constant, text) if isinstance(constant, CodeType) else constant == text
        for constant in code.co_consts
    )
