"""Export a model's call as a graph that stands for its Python, or say why none can. Runs in the converter.

The Python may branch on shapes and may raise for an index. So the graph comes with a condition on the shapes
of its inputs, and its last output says whether every index was in range.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, is_concrete_int
from torch.utils import _pytree as pytree

from ts._optimize.checks import Inputs, copied, map_tensors, tensors_in
from ts._optimize.engines.runtime import fits
from ts._optimize.operations import BRANCHES, WRITES, Operations
from ts._optimize.optimizer import Unsafe
from ts._optimize.state import ModelState

aten = torch.ops.aten
# The engine would ignore a bad index for these, or treat some shapes in its own way.
_UNCHECKED = (
    "scatter",
    "index_put",
    "index_add",
    "index_copy",
    "index_fill",
    "one_hot",
    "_bag",
    "take",
    "gather",
)
_MAY_OVERFLOW = ("mul", "pow", "prod", "lshift", "mm")  # OpenVINO's whole numbers have 32 bits.
_FIRST_SIZE, _AT_LEAST_TWO = re.compile(r"L\['t\d+'\]\.size\(\)\[0\]"), r"max(\g<0>, 2)"


class Exported(NamedTuple):
    program: torch.export.ExportedProgram
    guard: str  # A Python expression, in which `L['t0']` is the first tensor of the inputs.


class Flat(torch.nn.Module):
    """`step(model, ...)` for inputs like the sample, as a module that takes and returns only tensors."""

    def __init__(self, model: Any, step: Callable[..., Any], sample: Inputs) -> None:
        super().__init__()
        # Export wants a part's weights to be parameters, which TorchScript's are not. They become constants.
        (vars(self) if isinstance(model, torch.jit.ScriptModule) else self._modules)["model"] = model
        self._call = partial(step, model)
        self._sample = [sample]  # In a list, since a module's own tensors are taken for weights.

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(given), self._sample[0])
        leaves = pytree.tree_leaves(self._call(*args, **kwargs))
        if not all(each is None or isinstance(each, torch.Tensor) for each in leaves):
            raise Unsafe("it returns values other than tensors")
        return *(each for each in leaves if each is not None), torch.ones((), dtype=torch.bool)


def export(flat: Flat, sample: list[torch.Tensor]) -> Exported:
    """Raises if the model cannot be exported. The guard holds for the sample."""
    # A size of one would be taken for a constant, or for a dimension that is broadcast.
    if any(each.shape[:1] == (1,) for each in sample):
        larger = [torch.cat([each] * 2) if each.shape[:1] == (1,) else each for each in sample]
        with contextlib.suppress(Exception):  # It takes no such batch, so it gets a graph for this one.
            if fits((exported := _export(flat, larger)).guard, sample):
                return exported
    return _export(flat, sample)


def _export(flat: Flat, example: list[torch.Tensor]) -> Exported:
    state = ModelState(flat.model)
    _check_pure(flat, state, example)
    sizes = tuple(dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in example)
    # By default, export answers `size == 1` with False and records no guard.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        try:
            program = torch.export.export(flat, tuple(copied(example)), dynamic_shapes=(sizes,), strict=False)
        except GuardOnDataDependentSymNode:
            raise Unsafe(BRANCHES) from None
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    is_known = not state.has_own_code and not isinstance(flat.model, torch.jit.ScriptModule)
    for node in nodes:
        _check_node(node, is_known=is_known)
    inputs = _inputs_of(program)
    shapes = inputs[0].fake_mode.shape_env
    if any(shapes.deferred_runtime_asserts.values()) or any(
        map(shapes.is_unbacked_symint, shapes.var_to_range)
    ):
        raise Unsafe(BRANCHES)
    squeezes = _guard_squeezes(nodes)
    guard = shapes.produce_guards_expression(inputs, ignore_static=False) or "True"
    # torch's own kernels ask whether a batch has one row, only to choose a layout.
    if is_known and not squeezes:
        guard = f"({guard}) or ({_FIRST_SIZE.sub(_AT_LEAST_TWO, guard)})"
    # A library's model makes its other indices itself, from shapes.
    _check_indices(program, [each for each in nodes if not is_known or each.target is aten.embedding.default])
    return Exported(program, guard)


def to_openvino(program: torch.export.ExportedProgram) -> Any:
    """It is told the fixed sizes after the batch's, or it would choose slower kernels."""
    import openvino

    shapes = [
        [int(size) if at and is_concrete_int(size) else -1 for at, size in enumerate(each.shape)]
        for each in _inputs_of(program)
    ]
    return openvino.convert_model(program, input=list(map(openvino.PartialShape, shapes)))


def _inputs_of(program: torch.export.ExportedProgram) -> list[Any]:
    names = program.graph_signature.user_inputs
    return [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _check_pure(flat: Flat, state: ModelState, example: list[torch.Tensor]) -> None:
    chance = torch.get_rng_state()
    with Operations(own := copied(example)) as operations:
        flat(*own)
    if operations.writes:
        raise Unsafe(WRITES)
    if change := state.change():
        raise Unsafe(f"{change} changes between calls")
    if not torch.equal(chance, torch.get_rng_state()):
        raise Unsafe("it draws random numbers")


def _check_node(node: torch.fx.Node, *, is_known: bool) -> None:
    name = getattr(node.target, "__name__", "").partition(".")[0].strip("_")
    kinds = {each.dtype for each in tensors_in(node.meta.get("val"))}
    if other := {each for each in kinds if each.is_floating_point or each.is_complex} - {torch.float32}:
        raise Unsafe(f"it computes in {other.pop()}, and the engine only in float32")
    if name == "assert_async" or isinstance(node.target, torch._ops.HigherOrderOperator):
        raise Unsafe(f"it uses {name}, which the engine cannot follow")
    if not is_known and any(each in name for each in _UNCHECKED):
        raise Unsafe(f"it uses {name}, and the engine would not report a bad index")
    if not is_known and name.endswith(_MAY_OVERFLOW) and kinds - {torch.float32, torch.bool}:
        raise Unsafe("it multiplies whole numbers, which the engine would let overflow")


def _guard_squeezes(nodes: list[torch.fx.Node]) -> bool:
    """Export takes it that `squeeze` keeps a dimension whose size varies. Returns whether there is one."""
    sizes: list[Any] = []
    for node in nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            args: Any = node.args
            shape = args[0].meta["val"].shape or (1,)
            sizes += [shape[each] for each in pytree.tree_leaves(args[1:])] or shape
    # Asking whether a size is one makes the answer a guard.
    return bool([bool(each == 1) for each in sizes if isinstance(each, torch.SymInt)])


def _check_indices(program: torch.export.ExportedProgram, nodes: list[torch.fx.Node]) -> None:
    """Make the last output false if any index is out of range. OpenVINO would read zeros there."""
    graph = program.graph
    output = graph.output_node()
    *results, in_range = output.args[0]

    def add(operation: Any, *args: Any) -> torch.fx.Node:
        node: torch.fx.Node = graph.call_function(operation, args)
        values = torch.fx.node.map_arg(args, lambda each: each.meta["val"])
        with in_range.meta["val"].fake_mode:
            node.meta["val"] = operation(*values)
        return node

    with graph.inserting_before(output):
        for node in nodes:
            for table, dimension, indices in _indices(node):
                size = table.meta["val"].shape[dimension]
                size = size if isinstance(size, int) else add(aten.sym_size.int, table, dimension)
                # Some operations take a negative index. Those calls are left to the model.
                for inside in add(aten.ge.Scalar, indices, 0), add(aten.lt.Scalar, indices, size):
                    in_range = add(aten.logical_and.default, in_range, add(aten.all.default, inside))
    output.args = ((*results, in_range),)
    program.graph_signature.output_specs[-1].arg.name = in_range.name
    program.graph_module.recompile()


def _indices(node: torch.fx.Node) -> Iterator[tuple[Any, int, Any]]:
    """Each tensor that the node looks into, the dimension, and the indices."""
    args: Any = node.args
    if node.target is aten.embedding.default:
        yield args[0], 0, args[1]
    elif node.target is aten.index_select.default:
        yield args[0], args[1], args[2]
    elif node.target is aten.index.Tensor:
        yield from ((args[0], at, each) for at, each in enumerate(args[1]) if each is not None)
