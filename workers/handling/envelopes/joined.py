"""Tensors that go to a model as they are. Those of several requests are joined along their first size."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from workers.errors import BadRequest
from workers.formats.oip import Message
from workers.handling.envelopes import arrays
from workers.handling.envelopes.opened import WrongResults, split
from workers.handling.envelopes.signature import Signature
from workers.handling.envelopes.v2 import V2Request

# What torch says of an input with the wrong shape or type. Only that line is the client's to see.
_MISFIT = re.compile(
    r"^(?:\w+Error: )?(mat1 and mat2 |The size of tensor \w |Sizes of tensors must |Given groups=|"
    r"Input type \(|[Ee]xpected (?:\dD|m1 and m2|scalar type|tensor for argument)|"
    r"index out of range in self|Given normalized_shape=|shape '\[.*' is invalid|Guard failed: ).*",
    re.MULTILINE,
)


class JoinedTensors(V2Request):
    """The handler is called with a dict of NumPy arrays, under the signature's names. Raises BadRequest."""

    any_count = True

    def __init__(self, request_id: str, message: Message, signature: Signature) -> None:
        super().__init__(request_id, [None], message)
        given = signature.match(message.tensors)
        texts = [tensor for tensor in given.values() if tensor.datatype == "BYTES"]
        arrays.check_objects(given.values(), sum(map(arrays.count_lists, texts)))
        self.inputs = {name: arrays.to_numpy(tensor) for name, tensor in given.items()}
        self.datatypes = [tensor.datatype for tensor in given.values()]
        self._output_names = [port.name for port in signature.outputs]
        sizes = {tensor.shape[0] if tensor.shape else None for tensor in given.values()}
        self.size = sizes.pop() if len(sizes) == 1 else None  # The first size, if all inputs have the same.
        # A lone vector may be one example rather than a batch of numbers.
        is_batch = texts or any(len(tensor.shape) > 1 for tensor in given.values())
        layout = [(name, tensor.datatype, *tensor.shape[1:]) for name, tensor in given.items()]
        self.key = tuple(layout) if is_batch and self.size else object()

    async def run(self, group: Sequence["JoinedTensors"], call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        import numpy as np

        if len(group) == 1:
            return [await self._call(call, self.inputs)]
        sizes = [opened.size or 0 for opened in group]
        joined = {name: np.concatenate([opened.inputs[name] for opened in group]) for name in self.inputs}
        try:
            outputs = await self._call(call, joined)
        except Exception as error:  # As from a model exported for one batch size. Each may work alone.
            raise WrongResults(None, len(group)) from error
        if any(_first_size(value) != sum(sizes) for value in outputs.values()):
            raise WrongResults(outputs, len(group))
        parts = zip(*(split(value, sizes) for value in outputs.values()), strict=True)
        return [dict(zip(outputs, part, strict=True)) for part in parts]

    async def _call(self, call: Callable[[Any], Awaitable[Any]], inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            result = await call(self.argument(inputs))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if found := _MISFIT.search(str(error)):
                problem = str(error)[found.start(1) : found.end()]
                raise BadRequest(f"The inputs do not fit the model: {problem}") from None
            raise
        leaves = self.leaves(result)
        names = self._output_names + [f"output_{n}" for n in range(len(self._output_names), len(leaves))]
        outputs = {key or name: value for (key, value), name in zip(leaves, names, strict=False)}
        if len(outputs) < len(leaves):
            raise ValueError("two of the model's outputs have the same name")
        if not outputs:
            raise WrongResults(None, 1)
        return outputs

    def argument(self, inputs: dict[str, Any]) -> Any:
        """What the handler is given for these inputs."""
        return inputs

    def leaves(self, result: Any) -> list[tuple[str, Any]]:
        """The outputs in a result, each with its name if the result gives it one."""
        return list(_leaves("", result))

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        return dict(results)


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


def _first_size(value: Any) -> int | None:
    if arrays.is_array(value):
        return value.shape[0] if len(value.shape) else None
    return len(value) if isinstance(value, list) else None
