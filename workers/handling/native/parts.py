"""Find a native handler's `load`, `prepare` and `predict`, in a module or in a class, and run its load."""

import ast
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ts.context import Context
from workers.description import Facts
from workers.handling.entry import Found
from workers.handling.loop import event_loop
from workers.handling.native.signatures import Function, cannot_call, read_function
from workers.logs import log
from workers.spec import ModelSpec

_NO_STAGE = "`prepare` is not run before the handler, since %s. To make it a stage, %s; otherwise rename it"


class Parts:
    def __init__(self, spec: ModelSpec, found: Found, context: Context) -> None:
        """Raises EntryPointError."""
        module, target, description = found
        self._offered = {
            "model_dir": spec.model_dir,
            "device": context.system_properties["device"],
            "config": context.model_yaml_config,
            "context": context,
            "spec": spec,
        }
        self._owner = self._call(target) if inspect.isclass(target) else module
        predict = self._owner.predict if inspect.isclass(target) else target
        self.predict = read_function(predict, has_task=bool(description.task))
        self.prepare: Function | None = None
        if (prepare := self._find("prepare")) is None or prepare == predict:
            return
        if self._owner is module and ":" in spec.handler:  # In a workflow's file it may be another node.
            log.warning(_NO_STAGE, f"the handler is one function, {spec.handler}", "name the file alone")
            return
        if _is_own_helper(prepare, predict):
            log.warning(_NO_STAGE, "the handler's own code uses it", "stop calling it")
            return
        self.prepare = read_function(prepare, may_batch=False)
        if self.prepare.is_async or self.prepare.streams:
            raise cannot_call(prepare, "it may run in a helper process, so it cannot be async or a generator")
        inputs = self.predict.inputs
        if not inputs or any(each.default is each.empty for each in inputs[1:]):
            problem = (
                "it is given what `prepare` returns, so it takes one input. Rename a helper of that name"
            )
            raise cannot_call(predict, problem)

    def load(self) -> Facts:
        """A `load` may return anything, and only `Facts` are kept."""
        result = self._call(load) if (load := self._find("load")) else None
        return result if isinstance(result, Facts) else Facts()

    def _find(self, name: str) -> Any:
        """A function that the module only imports, such as `json.load`, is no part of the handler."""
        found = getattr(self._owner, name, None)
        if not isinstance(self._owner, ModuleType):
            return found if inspect.isroutine(found) else None
        return found if inspect.isfunction(found) and found.__module__ == self._owner.__name__ else None

    def _call(self, function: Callable[..., Any]) -> Any:
        """Call a `load` or a class with whichever of the model's particulars it names."""
        signature = inspect.signature(function)
        arguments = {name: self._offered[name] for name in self._offered.keys() & signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise cannot_call(function, f"{error}. It may ask for model_dir, device and config") from None
        result = function(**arguments)
        return event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result


def _is_own_helper(prepare: Callable[..., Any], predict: Callable[..., Any]) -> bool:
    """Whether the handler's source uses `prepare` itself, so that a stage would run it twice."""
    cls = prepare.__qualname__.rpartition(".")[0]
    spellings = {"self.prepare", "cls.prepare", f"{cls}.prepare"} if cls else {"prepare"}
    codes = [getattr(inspect.unwrap(each), "__code__", None) for each in (prepare, predict)]
    return any(
        isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in spellings
        for file in {code.co_filename for code in codes if code}
        for node in ast.walk(ast.parse(Path(file).read_bytes()))
    )
