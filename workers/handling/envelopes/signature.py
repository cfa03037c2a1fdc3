"""A model's inputs and outputs, as far as its file or its configuration tells them."""

import inspect
import re
from typing import Any, NamedTuple

from workers.errors import BadRequest
from workers.formats.oip import CODES, Tensor
from workers.handling.envelopes.arrays import datatype_of

CONFIG_KEY = "tensorSignature"

_NUMBERED = re.compile(r"(?:input|output)_*(\d{1,4})", re.IGNORECASE)  # Ours, and Triton's INPUT__0.
_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class Port(NamedTuple):
    """An input or an output. A size of -1 is any; a shape of None, or no datatype, is not known."""

    name: str
    datatype: str = ""
    shape: list[int] | None = None
    optional: bool = False


class Signature(NamedTuple):
    platform: str = "pytorch"
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()

    def document(self) -> dict[str, Any]:
        """As model metadata, which has no way to say that a datatype is unknown."""
        inputs, outputs = (
            [
                {"name": port.name, "datatype": port.datatype, "shape": port.shape or []}
                for port in ports
                if port.datatype
            ]
            for ports in (self.inputs, self.outputs)
        )
        return {"platform": self.platform, "inputs": inputs, "outputs": outputs}

    def match(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """The tensors under the model's names, in its order: by name, else by number, else as they came."""
        given = {tensor.name: tensor for tensor in tensors}
        names = [port.name for port in self.inputs]
        if not given.keys() & set(names) or len(given) == len(names) == 1:
            if all(number_in(name) is not None for name in given):
                tensors = sorted(tensors, key=lambda tensor: number_in(tensor.name) or 0)
            if not names:
                return {tensor.name: tensor for tensor in tensors}
            if len(tensors) <= len(names):
                given = dict(zip(names, tensors, strict=False))
        if given.keys() - set(names) or any(not p.optional and p.name not in given for p in self.inputs):
            sent = ", ".join(tensor.name for tensor in tensors)
            raise BadRequest(f"The model's inputs are {', '.join(names)}, but the request has {sent}")
        for port in self.inputs:
            if port.name in given:
                _check(port, given[port.name])
        return {name: given[name] for name in names if name in given}


def number_in(name: str) -> int | None:
    found = _NUMBERED.fullmatch(name)
    return int(found[1]) if found else None


def _check(port: Port, tensor: Tensor) -> None:
    if port.datatype and port.datatype != tensor.datatype:
        raise BadRequest(f"The input {tensor.name!r:.80} must be {port.datatype}, not {tensor.datatype}")
    if port.shape is not None and (
        len(port.shape) != len(tensor.shape)
        or any(size not in (-1, given) for size, given in zip(port.shape, tensor.shape, strict=True))
    ):
        raise BadRequest(
            f"The input {tensor.name!r:.80} must have the shape {port.shape}, not {tensor.shape}"
        )


def declared_in(config: dict[str, Any]) -> Signature:
    """What model-config.yaml says. Raises ValueError."""
    section = config.get(CONFIG_KEY) or {}
    if not isinstance(section, dict) or section.keys() - {"inputs", "outputs"}:
        raise ValueError(f"{CONFIG_KEY} in model-config.yaml takes the keys inputs and outputs")
    return Signature(
        "pytorch", _declared_ports(section.get("inputs")), _declared_ports(section.get("outputs"))
    )


def _declared_ports(entries: Any) -> tuple[Port, ...]:
    ports = []
    for entry in entries if isinstance(entries, list) else filter(None, [entries]):
        match entry:
            case {"name": str(name), "datatype": str(datatype), "shape": [*shape]} if (
                datatype.strip().upper() in CODES and all(type(size) is int and size >= -1 for size in shape)
            ):
                ports.append(Port(name, datatype.strip().upper(), shape))
            case _:
                raise ValueError(
                    f"{CONFIG_KEY} in model-config.yaml has {entry!r:.200} where it needs a tensor, "
                    "such as {name: image, datatype: FP32, shape: [-1, 3, 224, 224]}"
                )
    if len({port.name for port in ports}) < len(ports):
        raise ValueError(f"{CONFIG_KEY} in model-config.yaml gives two tensors the same name")
    return tuple(ports)


def discover(model: Any) -> Signature:
    """ONNX and `torch.export` record types and shapes. TorchScript and eager models have only names."""
    try:
        if not callable(model) and hasattr(model, "get_inputs"):
            return Signature("onnx_onnxv1", _onnx_ports(model.get_inputs()), _onnx_ports(model.get_outputs()))
        if hasattr(model, "_out_spec"):
            return _exported(model)
        if hasattr(model.forward, "schema"):
            arguments = model.forward.schema.arguments[1:]
            ports = tuple(Port(each.name, optional=each.has_default_value()) for each in arguments)
            return Signature("pytorch_torchscript", ports)
        return Signature(inputs=_parameters(getattr(model, "_orig_mod", model).forward))
    except Exception:  # A kind of model that does not say. That must not fail its load.
        return Signature()


def _onnx_ports(values: list[Any]) -> tuple[Port, ...]:
    ports = []
    for value in values:
        name = value.type.removeprefix("tensor(").removesuffix(")")
        # ONNX Runtime gives a scalar and an unknown rank alike.
        ports.append(Port(value.name, datatype_of(_ONNX_TYPES.get(name, name)), _sizes(value.shape) or None))
    return tuple(ports)


def _exported(module: Any) -> Signature:
    nodes = list(module.graph.nodes)
    inputs = [(node.target, node.meta["val"]) for node in nodes if node.op == "placeholder"]
    names = _output_names(module._out_spec, len(nodes[-1].args[0]))
    outputs = [(name, node.meta["val"]) for name, node in zip(names, nodes[-1].args[0], strict=True)]
    inputs_and_outputs = (
        tuple(Port(name, datatype_of(value.dtype), _sizes(value.shape)) for name, value in values)
        for values in (inputs, outputs)
    )
    return Signature("pytorch_export", *inputs_and_outputs)


def _output_names(tree: Any, count: int) -> list[str]:
    keyed = tree.type is dict and len(tree.context) == count
    return [str(key) for key in tree.context] if keyed else [f"output_{index}" for index in range(count)]


def _parameters(forward: Any) -> tuple[Port, ...]:
    parameters = inspect.signature(forward).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return ()
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    return tuple(Port(each.name, optional=each.default is not each.empty) for each in named)


def _sizes(shape: Any) -> list[int]:
    return [size if type(size) is int else -1 for size in shape]
