"""A native handler's `load`, `prepare` and `predict`, and what their signatures say about calling them."""

import ast
import contextlib
import inspect
import re
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

from ts.context import Context
from workers.description import Facts
from workers.handling.entry import EntryPointError, Found
from workers.handling.loop import event_loop
from workers.handling.native import annotations
from workers.handling.native.annotations import SCALARS, Kind, class_names, item_of, kind_of
from workers.logs import log
from workers.spec import ModelSpec

_SINGLES = {*SCALARS, Kind.IMAGE, Kind.UPLOAD, Kind.RECORD, Kind.BYTES}
STREAMS = (abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator)
_BATCHES = (list, tuple, abc.Sequence, abc.Collection, abc.Iterable)
_QUALIFIERS = re.compile(r"\b(?:[A-Za-z_]\w*\.)+(?=[A-Z])")  # The modules that Python puts before a class.
_CONTEXT_NAMES = ("context", "ctx")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NO_STAGE = "`prepare` is not run before the handler, since %s. To make it a stage, %s; otherwise rename it"


@dataclass(frozen=True, kw_only=True)
class Function:
    """A handler's `predict` or `prepare`."""

    target: Callable[..., Any]
    doc: str
    batches: bool  # It takes a list with an item for each request, and otherwise one request's inputs.
    untyped: bool  # Its sole input says nothing of what a request holds.
    inputs: list[Parameter]  # For a batch, one parameter with the annotation of its items.
    request: str  # The name of the parameter that takes the request, or a batch's requests.
    returns: Any  # The annotation of one request's result, or of one piece of it.
    is_async: bool
    streams: bool

    def item(self, value: Any) -> Any:
        """What stands for a request whose only input is this: a batch's item, or else the arguments."""
        return value if self.batches else {self.inputs[0].name: value}


def cannot_call(function: Callable[..., Any], problem: str) -> EntryPointError:
    signature = inspect.signature(function).replace(return_annotation=Parameter.empty)
    written = getattr(function, "__name__", "predict") + _QUALIFIERS.sub("", str(signature))
    return EntryPointError(f"Cannot call {written}: {problem}")


def is_torchserves(function: Any, *, by_default: bool) -> bool:
    """Whether it takes `(data, context)`. `by_default` decides where nothing in its signature does."""
    if not inspect.isroutine(function):
        return by_default
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    if len(positional) < 2:
        return by_default and any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
    for index, each in enumerate(positional[:2]):
        with contextlib.suppress(EntryPointError):  # TorchServe never evaluates annotations.
            positional[index] = each.replace(annotation=_resolved(function, each.annotation, each.name))
    first, second = positional[:2]
    if "ts.context.Context" in class_names(second.annotation):
        return True
    if second.name.strip("_") in _CONTEXT_NAMES:  # A question-answering model has a context too.
        return first.name == "data" or kind_of(second.annotation) not in SCALARS
    is_typed = kind_of(second.annotation) is not Kind.OTHER or kind_of(first.annotation) in _SINGLES
    return by_default and not is_typed


def read_function(
    function: Callable[..., Any], *, has_task: bool = False, may_batch: bool = True
) -> Function:
    """A sole positional parameter that is a list, or has no annotation, is a batch. Raises EntryPointError.

    A task's request holds lists of its own, so there a list is a batch only under the name `batch`.
    """
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=_resolved(function, each.annotation, repr(each.name)))
        for each in signature.parameters.values()
    ]
    is_alone = sum(each.kind in _POSITIONAL for each in parameters) == 1
    requests = [each for each in parameters if _takes_request(each, is_alone and each.kind in _POSITIONAL)]
    inputs = [each for each in parameters if each not in requests]
    positional = [each for each in inputs if each.kind in _POSITIONAL]
    sole = positional[0] if len(positional) == 1 else None
    is_bare = sole is not None and signature.parameters[sole.name].annotation is Parameter.empty
    is_list = sole is not None and kind_of(sole.annotation) is Kind.LIST
    batches = may_batch and (is_bare or (is_list and (not has_task or positional[0].name == "batch")))
    if problem := _problem(inputs, requests, batches=batches):
        raise cannot_call(function, problem)

    layers = (function, inspect.unwrap(function))
    is_async_stream = any(map(inspect.isasyncgenfunction, layers))
    returns = _resolved(function, signature.return_annotation, "the result")
    streams = is_async_stream or any(map(inspect.isgeneratorfunction, layers))
    streams |= not batches and get_origin(returns) in STREAMS
    returns = item_of(returns) if streams else returns
    if batches:
        inputs = [Parameter(inputs[0].name, Parameter.KEYWORD_ONLY, annotation=item_of(inputs[0].annotation))]
        returns = item_of(returns) if get_origin(annotations.bare(returns)) in _BATCHES else Any
    return Function(
        target=function,
        doc=inspect.cleandoc(function.__doc__ or "") if inspect.isroutine(function) else "",
        batches=batches,
        untyped=inputs[0].annotation is Any if batches else is_bare and len(inputs) == 1,
        inputs=list(map(_typed_by_default, inputs)),
        request=requests[0].name if requests else "",
        returns=_without_errors(returns),
        is_async=is_async_stream or any(map(inspect.iscoroutinefunction, layers)),
        streams=streams,
    )


def _takes_request(parameter: Parameter, is_sole: bool) -> bool:
    annotation = parameter.annotation
    if Kind.REQUEST in (kind_of(annotation), kind_of(item_of(annotation))):
        return True
    is_free = annotation is Any and parameter.default is Parameter.empty
    return parameter.name in ("request", "requests") and is_free and not is_sole


def _problem(inputs: list[Parameter], requests: list[Parameter], *, batches: bool) -> str:
    for each in inputs + requests:
        if each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            return f"a request fills only named parameters, so name each input in place of {each.name!r}"
        if each.kind is Parameter.POSITIONAL_ONLY and (not batches or each in requests):
            return "inputs are passed by name, so remove the `/`"
    if len(requests) > 1:
        return "only one parameter can take the request"
    if batches:
        if requests and kind_of(requests[0].annotation) is Kind.REQUEST:
            return f"a batch has several requests; annotate {requests[0].name!r} as list[relight.Request]"
        extras = [each.name for each in inputs[1:] if each.default is Parameter.empty]
        return _one_for_each(extras[0], inputs[0].name) if extras else ""
    if len(inputs) > 1 and inputs[0].name == "batch":
        return _one_for_each(inputs[1].name, "batch")
    return ""


def _one_for_each(name: str, batch: str) -> str:
    return (
        f"{batch!r} is a batch of requests, and each could have its own {name!r}. Make that a field of "
        "a pydantic model, as in `predict(batch: list[In])`, or annotate each input and take one request"
    )


def _typed_by_default(parameter: Parameter) -> Parameter:
    """`size=256` takes an integer."""
    if parameter.annotation is Any and type(parameter.default) in (str, int, float, bool):
        return parameter.replace(annotation=type(parameter.default))
    return parameter


def _without_errors(annotation: Any) -> Any:
    """`Out | HTTPError` describes the results as `Out` does."""
    kept = [
        each for each in annotations.choices_of(annotation) if "builtins.Exception" not in class_names(each)
    ]
    return kept[0] if len(kept) == 1 and kept[0] is not annotations.bare(annotation) else annotation


def _resolved(function: Callable[..., Any], annotation: Any, whose: str) -> Any:
    if annotation is Parameter.empty:
        return Any
    try:
        return annotations.resolve(annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    except Exception as error:
        problem = f"the annotation of {whose} is needed when the model loads, but {error}"
        raise cannot_call(function, problem) from None


class Parts:
    """The functions of one handler, which is a module or a class."""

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
