"""Models that map tensors to tensors, which the Open Inference Protocol calls with no rows in between."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from ts.context import Context
from workers.errors import BadRequest
from workers.formats.oip import Message
from workers.handling import plain
from workers.handling.entry import Entry
from workers.handling.envelopes import arrays
from workers.handling.envelopes.opened import WrongResults, split
from workers.handling.envelopes.signature import CONFIG_KEY, Signature, discover
from workers.handling.envelopes.v2 import V2Request
from workers.handling.native.returns import Filter

# What torch says of an input with the wrong shape or type. Only that line is the client's to see.
_MISFIT = re.compile(
    r"^(?:\w+Error: )?(mat1 and mat2 |The size of tensor \w |Sizes of tensors must |Given groups=|"
    r"Input type \(|[Ee]xpected (?:\dD|m1 and m2|scalar type|tensor for argument)|"
    r"index out of range in self|Given normalized_shape=|shape '\[.*' is invalid|Guard failed: ).*",
    re.MULTILINE,
)
_STEPS = ("preprocess", "postprocess", "handle")
_WITHOUT_STEPS = ("ts.torch_handler.base_handler", "ts.torch_handler.array_handler")


class TensorModel:
    """A plain `predict`, or the `inference` step of a BaseHandler."""

    def __init__(self, target: Any, declared: Signature) -> None:
        self.is_plain = plain.is_plain(target)
        self._target = target
        self._own = Signature("python") if self.is_plain else discover(target.model)
        # Raw tensors pass these by, which only the handler's author can know to be right.
        self.skipped_steps = [] if declared.inputs or declared.outputs else self._own_steps(*_STEPS)
        self.signature = Signature(
            self._own.platform, declared.inputs or self._own.inputs, declared.outputs or self._own.outputs
        )

    @classmethod
    def of(cls, target: Any, declared: Signature) -> "TensorModel | None":
        """None for a handler with no model, and for one that reads the protocol's JSON itself."""
        if plain.is_plain(target):
            return cls(target, declared)
        base = getattr(sys.modules.get("ts.torch_handler.base_handler"), "BaseHandler", None)
        if base is None or not isinstance(target, base) or target.model is None:
            return None
        says_so = declared.inputs or declared.outputs
        return cls(target, declared) if says_so or not _reads_inputs(type(target)) else None

    @property
    def takes_rows(self) -> bool:
        """Whether the handler has code of its own for a request's row."""
        return bool(self._own_steps("preprocess", "handle"))

    def _own_steps(self, *names: str) -> list[str]:
        if self.is_plain:
            return []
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

    def run(
        self, inputs: dict[str, Any], datatypes: list[str], entry: Entry, context: Context, explain: bool
    ) -> Any:
        try:
            if self.is_plain:
                return self._predict(inputs, entry.narrow)
            return self._infer(inputs, datatypes, context, explain)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if found := _MISFIT.search(str(error)):
                problem = str(error)[found.start(1) : found.end()]
                raise BadRequest(f"The inputs do not fit the model: {problem}") from None
            raise

    def _predict(self, inputs: dict[str, Any], narrow: Filter | None) -> Any:
        """One input is the batch. Several make a batch of dicts, as forms with several fields do."""
        columns = [array.tolist() if array.dtype == object else array for array in inputs.values()]
        batch = columns[0]
        if len(columns) > 1:
            batch = [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]
        return plain.call(self._target, batch, narrow)

    def _infer(self, inputs: dict[str, Any], datatypes: list[str], context: Context, explain: bool) -> Any:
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

    def name_outputs(self, result: Any) -> dict[str, Any]:
        if self.is_plain and isinstance(result, list):  # A result for each row.
            keys = result[0].keys() if result and isinstance(result[0], dict) else ()
            if keys and all(_has_arrays(row, keys) for row in result):
                return {str(key): [row[key] for row in result] for key in keys}
            leaves: list[tuple[str, Any]] = [("", result)]
        else:
            leaves = list(_leaves("", result))
        names = [port.name for port in self.signature.outputs]
        names += [f"output_{index}" for index in range(len(names), len(leaves))]
        outputs = {key or name: value for (key, value), name in zip(leaves, names, strict=False)}
        if len(outputs) < len(leaves):
            raise ValueError("two of the model's outputs have the same name")
        return outputs


class TensorCall(V2Request):
    """Requests whose tensors differ only in their first size are joined along it."""

    def __init__(self, message: Message, model: TensorModel, *, explain: bool) -> None:
        super().__init__(message, [None])  # To the context it is one row.
        model.check_takes_tensors()
        given = model.signature.match(message.tensors)
        self._model = model
        self._explain = explain
        self._inputs = {name: arrays.to_numpy(tensor) for name, tensor in given.items()}
        self._datatypes = [tensor.datatype for tensor in given.values()]
        sizes = {tensor.shape[0] if tensor.shape else None for tensor in given.values()}
        self._size = sizes.pop() if len(sizes) == 1 else None
        if model.is_plain and self._size is None:
            raise BadRequest("This model takes a batch, so every input needs the same first size")
        if model.is_plain and len(given) > 1:  # Each row becomes a dict of arrays, which are large objects.
            each_row = 2 + sum(1 + (len(tensor.shape) + 2) // 4 for tensor in given.values())
            arrays.check_objects(given.values(), (self._size or 0) * each_row)
        arrays.check_objects(
            given.values(), sum(arrays.count_lists(t) for t in given.values() if t.datatype == "BYTES")
        )
        if not model.is_plain and "BYTES" in self._datatypes:
            raise BadRequest("This model takes tensors of numbers, not BYTES")
        # A lone vector may be one example rather than a batch of numbers.
        is_batch = any(len(tensor.shape) > 1 or tensor.datatype == "BYTES" for tensor in given.values())
        layout = [(name, tensor.datatype, *tensor.shape[1:]) for name, tensor in given.items()]
        self.key = tuple(layout) if is_batch and self._size else object()

    def run(self, group: Sequence["TensorCall"], entry: Entry, context: Context) -> list[Any]:
        import numpy as np

        if len(group) == 1:
            return [self._call(self._inputs, entry, context)]
        sizes = [opened._size or 0 for opened in group]
        joined = {name: np.concatenate([opened._inputs[name] for opened in group]) for name in self._inputs}
        try:
            outputs = self._call(joined, entry, context)
        except Exception as error:  # As from a model exported for one batch size. Each may work alone.
            raise WrongResults(None, len(group)) from error
        if any(_first_size(value) != sum(sizes) for value in outputs.values()):
            raise WrongResults(outputs, len(group))
        parts = zip(*(split(value, sizes) for value in outputs.values()), strict=True)
        return [dict(zip(outputs, part, strict=True)) for part in parts]

    def _call(self, inputs: dict[str, Any], entry: Entry, context: Context) -> dict[str, Any]:
        result = self._model.run(inputs, self._datatypes, entry, context, self._explain)
        if not (outputs := self._model.name_outputs(result)):
            raise WrongResults(None, 1)
        return outputs

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        return dict(results)


def _home_of(step: Any) -> str:
    """The module that a step's code is in. A decorator copies `__module__`, so its own code is asked."""
    while (home := getattr(step, "__globals__", {}).get("__name__", "")) == "ts.handler_utils.timer":
        step = step.__wrapped__
    return str(home)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors in a model's result, each with the keys that lead to it."""
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for name, item in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _leaves(f"{key}.{name}" if key else str(name), item)
    elif isinstance(value, tuple) or (isinstance(value, list) and value and _holds_arrays(value[0])):
        for index, item in enumerate(value):
            named = key or isinstance(item, Mapping)
            yield from _leaves(f"{key or 'output'}_{index}" if named else "", item)
    elif value is not None:
        yield key, value


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(arrays.is_array, value.values()))
    return arrays.is_array(value)


def _has_arrays(row: Any, keys: Any) -> bool:
    return isinstance(row, dict) and row.keys() == keys and all(map(arrays.is_array, row.values()))


def _first_size(value: Any) -> int | None:
    if arrays.is_array(value):
        return value.shape[0] if len(value.shape) else None
    return len(value) if isinstance(value, list) else None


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
