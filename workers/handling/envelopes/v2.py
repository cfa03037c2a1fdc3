"""KServe v2, the Open Inference Protocol: a request's tensors in, and a result's out."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from workers.errors import BadRequest
from workers.formats import codec, oip
from workers.formats.oip import Message, Tensor
from workers.handling.diagnosis import first_refusal
from workers.handling.envelopes import arrays
from workers.handling.envelopes.opened import Opened, WrongResults, split
from workers.handling.envelopes.signature import Signature, number_in
from workers.messages import Request
from workers.outcome import Fault
from workers.spec import ModelSpec

# What torch says of an input with the wrong shape or type. Only that line is the client's to see.
_MISFIT = re.compile(
    r"^(?:\w+Error: )?(mat1 and mat2 |The size of tensor \w |Sizes of tensors must |Given groups=|"
    r"Input type \(|[Ee]xpected (?:\dD|m1 and m2|scalar type|tensor for argument)|"
    r"index out of range in self|Given normalized_shape=|shape '\[.*' is invalid|Guard failed: ).*",
    re.MULTILINE,
)


def read_message(request: Request, spec: ModelSpec, loads: Callable[[bytes], Any] = codec.loads) -> Message:
    """The request's message, with the id, name and version that its reply will carry. Raises BadRequest."""
    message = oip.parse(
        *oip.split(oip.body_of(request), oip.header_length_of(request), loads=loads), "inputs"
    )
    return replace(message, id=message.id or request.id, model_name=spec.name, model_version=spec.version)


class V2Request(Opened):
    keep_json = False

    def __init__(self, request_id: str, items: Any, message: Message) -> None:
        super().__init__(request_id, items)
        self.parameters = dict(message.parameters)
        self.message = replace(message, tensors=[replace(each, data=b"") for each in message.tensors])

    def name_outputs(self, results: Any) -> Mapping[str, Any]:
        return dict(results)

    def wrap(self, results: Any) -> bytes | Fault:
        if isinstance(results, list) and (refusal := first_refusal(results)):
            return refusal
        values = self.name_outputs(results)
        for value in values.values():
            if refusal := first_refusal(value if isinstance(value, list) else [value]):
                return refusal
        asked = self.message.outputs or {name: {} for name in values}
        found = {name: _find(name, values) for name in asked}
        if len(set(found.values())) < len(found):  # Each spelling of a number would cost another copy.
            raise BadRequest('Two of "outputs" name the same output')
        outputs = [self._output(name, values[found[name]], options) for name, options in asked.items()]
        reply = replace(self.message, tensors=outputs, parameters={}, outputs={})
        body, header_length = oip.encode(reply, "outputs")
        self.reply_headers["content-type"] = "application/octet-stream" if header_length else codec.JSON
        if header_length:
            self.reply_headers[oip.HEADER_LENGTH] = str(header_length)
        return body

    def _output(self, name: str, value: Any, options: dict[str, Any]) -> Tensor:
        if unsupported := options.keys() & {"classification", "shared_memory_region"}:
            raise BadRequest(f"The output parameter {unsupported.pop()} is not supported")
        raw = bool(options.get("binary_data", self.message.parameters.get("binary_data_output")))
        # Python floats come from the arithmetic of a model, which is as wide as its inputs.
        given = {tensor.datatype for tensor in self.message.tensors}
        floats = "FP32" if given & {"FP16", "BF16", "FP32"} and "FP64" not in given else "FP64"
        return arrays.to_tensor(name, value, raw=raw, floats=floats, keep_json=self.keep_json)


def _find(name: str, values: Mapping[str, Any]) -> str:
    """The model's own name for an output."""
    if name in values:
        return name
    if (number := number_in(name)) is not None and number < len(values):
        return list(values)[number]
    raise BadRequest(f"The model has no output {name!r:.80}; it has {', '.join(values)}")


class JoinedTensors(V2Request):
    """Tensors that go to a model as they are. Those of several requests are joined along their first size.

    The handler is called with a dict of NumPy arrays, under the signature's names. Raises BadRequest.
    """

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
