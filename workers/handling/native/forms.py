"""What a function's signature says about how to call it."""

import enum
import inspect
import re
import types
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Union, get_origin

from workers.handling.native import annotations
from workers.handling.native.annotations import SCALARS, Kind, class_names, item_of, kind_of

_ITEMS = {Kind.IMAGE, Kind.UPLOAD, Kind.RECORD}  # A list of one of these is a typed batch.
_SINGLES = {*SCALARS, *_ITEMS, Kind.BYTES}
_STREAMS = (Iterator, Generator, AsyncIterator, AsyncGenerator)
_BATCHES = (list, tuple, Sequence, Collection, Iterable)
_QUALIFIERS = re.compile(r"\b(?:[A-Za-z_]\w*\.)+(?=[A-Z])")  # The modules that Python puts before a class.
_CONTEXT_NAMES = ("context", "ctx")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class EntryPointError(Exception):
    """The handler's module does not say clearly what to call, or how."""


class Shape(enum.Enum):
    PLAIN = enum.auto()  # `predict(batch)`: a list of request bodies, as they came.
    BATCH = enum.auto()  # `predict(batch: list[In])`: a list of validated items.
    SINGLE = enum.auto()  # `predict(text: str, k: int = 3)`: one request's inputs.


@dataclass(frozen=True, kw_only=True)
class Form:
    written: str  # The function's name and parameters, as its author would know them.
    doc: str
    shape: Shape
    inputs: list[Parameter]  # For a batch, one parameter with the annotation of its items.
    request: str  # The name of the parameter that takes the request, or a batch's requests.
    returns: Any  # The annotation of one request's result, or of one piece of it.
    is_async: bool
    streams: bool

    def error(self, problem: str) -> EntryPointError:
        return EntryPointError(f"Cannot call {self.written}: {problem}")


class _Unresolved:
    """An annotation that cannot be evaluated, as when its name is imported under TYPE_CHECKING."""

    def __init__(self, why: str) -> None:
        self.why = why


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    return [
        each.replace(annotation=_resolved(each.annotation, function))
        for each in inspect.signature(function).parameters.values()
    ]


def is_torchserves(function: Any, *, by_default: bool) -> bool:
    """Whether it takes `(data, context)`. `by_default` decides where nothing in its signature does."""
    if not inspect.isroutine(function):
        return by_default
    parameters = parameters_of(function)
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    if len(positional) < 2:
        return by_default and any(each.kind is Parameter.VAR_POSITIONAL for each in parameters)
    first, second = positional[:2]
    if "ts.context.Context" in class_names(second.annotation):
        return True
    if second.name.strip("_") in _CONTEXT_NAMES:  # A question-answering model has a context too.
        return first.name == "data" or kind_of(second.annotation) not in SCALARS
    is_typed = kind_of(second.annotation) is not Kind.OTHER or kind_of(first.annotation) in _SINGLES
    return by_default and not is_typed


def read_form(function: Callable[..., Any], *, declares_task: bool, has_task: bool) -> Form:
    """The code may declare a task, and the model's settings may have one. Raises EntryPointError."""
    parameters = parameters_of(function)
    sole = [each for each in parameters if each.kind in _POSITIONAL]
    requests = [each for each in parameters if _takes_request(each, is_sole=sole == [each])]
    inputs = [each for each in parameters if each not in requests]
    positional = [each for each in inputs if each.kind in _POSITIONAL]
    # A task's request holds lists of its own. Old archives have a `task` too, so there the name decides.
    name = positional[0].name if positional and positional[0].annotation is not Any else "batch"
    takes_task = (declares_task and name != "batch") or (has_task and name in ("inputs", "messages"))
    shape = Shape.SINGLE if takes_task else _shape(positional)
    layers = (function, inspect.unwrap(function))
    is_async_stream = any(map(inspect.isasyncgenfunction, layers))
    returns = _resolved(inspect.signature(function).return_annotation, function)
    streams = is_async_stream or any(map(inspect.isgeneratorfunction, layers))
    streams |= shape is Shape.SINGLE and get_origin(returns) in _STREAMS
    returns = item_of(returns) if streams else returns
    if shape is Shape.SINGLE:
        taken = [_typed_by_default(each) for each in inputs]
    else:
        item = item_of(inputs[0].annotation) if shape is Shape.BATCH else Any
        taken = [Parameter(inputs[0].name, Parameter.KEYWORD_ONLY, annotation=item)]
        returns = item_of(returns) if get_origin(annotations.bare(returns)) in _BATCHES else Any
    signature = inspect.signature(function).replace(return_annotation=Parameter.empty)
    form = Form(
        written=getattr(function, "__name__", "predict") + _QUALIFIERS.sub("", str(signature)),
        doc=inspect.cleandoc(function.__doc__ or "") if inspect.isroutine(function) else "",
        shape=shape,
        inputs=taken,
        request=requests[0].name if requests else "",
        returns=Any if isinstance(returns, _Unresolved) else _without_errors(returns),
        is_async=is_async_stream or any(map(inspect.iscoroutinefunction, layers)),
        streams=streams,
    )
    if problem := _problem(shape, inputs, requests):
        raise form.error(problem)
    return form


def _shape(positional: list[Parameter]) -> Shape:
    if len(positional) != 1:
        return Shape.SINGLE
    annotation = positional[0].annotation
    kind = kind_of(annotation)
    if kind is Kind.LIST and kind_of(item_of(annotation)) in _ITEMS:
        return Shape.BATCH
    return Shape.SINGLE if kind in _SINGLES else Shape.PLAIN


def _takes_request(parameter: Parameter, *, is_sole: bool) -> bool:
    annotation = parameter.annotation
    if Kind.REQUEST in (kind_of(annotation), kind_of(item_of(annotation))):
        return True
    is_free = annotation is Any and parameter.default is Parameter.empty
    return parameter.name in ("request", "requests") and is_free and not is_sole


def _problem(shape: Shape, inputs: list[Parameter], requests: list[Parameter]) -> str:
    for each in inputs + requests:
        if each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            return f"a request fills only named parameters, so name each input in place of {each.name!r}"
        if each.kind is Parameter.POSITIONAL_ONLY and (shape is Shape.SINGLE or each in requests):
            return "inputs are passed by name, so remove the `/`"
    if len(requests) > 1:
        return "only one parameter can take the request"
    if shape is not Shape.SINGLE:
        if requests and kind_of(requests[0].annotation) is Kind.REQUEST:
            return f"a batch has several requests; annotate {requests[0].name!r} as list[relight.Request]"
        extras = [each.name for each in inputs[1:] if each.default is Parameter.empty]
        return _one_for_each(extras[0], inputs[0].name) if extras else ""
    if len(inputs) > 1 and inputs[0].name == "batch":
        return _one_for_each(inputs[1].name, "batch")
    for each in inputs:
        if isinstance(each.annotation, _Unresolved):
            return (
                f"the annotation of {each.name!r} is needed when the model loads, but {each.annotation.why}"
            )
        if Kind.PATH in (kind_of(each.annotation), kind_of(item_of(each.annotation))):
            return f"a client cannot choose a path on the server; annotate {each.name!r} as relight.Upload"
        if "starlette.requests.Request" in class_names(each.annotation):
            return f"a handler runs apart from the connection; annotate {each.name!r} as relight.Request"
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
    if get_origin(annotation) not in (Union, types.UnionType):
        return annotation
    kept = [each for each in annotation.__args__ if "builtins.Exception" not in class_names(each)]
    return kept[0] if len(kept) == 1 else annotation


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    if annotation is Parameter.empty:
        return Any
    try:
        return annotations.resolve(annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    except Exception as error:
        return _Unresolved(str(error))
