"""Watch the operations of one call, for what would make it wrong to repeat or to record."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ts._optimize.checks import tensors_in
from ts._optimize.optimizer import Unsafe

WRITES = "it writes to its input, or to a tensor that it keeps between calls"
BRANCHES = "its Python reads the values in a tensor, and a graph would repeat one input's choices"


class Operations(TorchDispatchMode):
    """With `refuse`, such an operation raises Unsafe before it has any effect."""

    def __init__(self, inputs: Any, *, refuse: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writes = self.branches = False
        self.read: dict[int, torch.UntypedStorage] = {}  # The memory that it used and did not allocate.
        self._refuse = refuse
        self._own: set[int] = set()
        self._varying = set(_memory_of(inputs))  # What may hold other values on the next call.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler on the first operation, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `torch.tensor` fills a new tensor itself, and only then passes it through lift_fresh.
        given = {} if func is torch.ops.aten.lift_fresh.default else _memory_of((args, kwargs))
        self.read |= {key: storage for key, storage in given.items() if key not in self._own}
        varies = torch.Tag.nondeterministic_seeded in func.tags or not self._varying.isdisjoint(given)
        written = _memory_of(list(_written(func, args, kwargs)))
        if not self._own.issuperset(written):
            self.writes = True
        if varies and (
            torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.is_nonzero.default
        ):
            self.branches = True
        if self._refuse and self.obstacle:
            raise Unsafe(self.obstacle)
        output = func(*args, **kwargs)
        new = _memory_of(output).keys() - given
        self._own |= new
        if varies:
            self._varying |= new | written.keys()
        else:
            self._varying -= new  # Memory that was freed has been allocated again.
        return output

    @property
    def obstacle(self) -> str:
        """Why the call cannot be replayed from a graph, if it cannot."""
        return WRITES if self.writes else BRANCHES if self.branches else ""


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield args[index] if index < len(args) else kwargs.get(argument.name)


def _memory_of(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (each.untyped_storage() for each in tensors_in(values) if each.layout is torch.strided)
    return {each._cdata: each for each in storages}
