"""Constrained decoding: llguidance says which tokens keep a reply within a JSON Schema, or within a call."""

import json
import re
from collections.abc import Iterator
from typing import Any

import llguidance
import llguidance.hf
import torch

from workers.description import Json
from workers.hub.generation.chat.calls import CLOSE, OPEN, call_head
from workers.hub.generation.forms import Function, GenerateForm, NamedTool
from workers.hub.task import refusal

# Each of these bounds a cost of compiling that the library leaves unbounded.
MAX_SCHEMA_CHARS = 2**18  # In all of a request's schemas, as are the next three.
MAX_SCHEMA_VALUES = 5000
MAX_PROPERTY_PATTERNS = 64  # Each is compared with all the others.
MAX_REFERRING_OBJECTS = 1000  # It follows references by recursion, and would overflow the stack.
MAX_MEMBERS = 1000  # In one object. The time grows with the square of its properties.
MAX_CALLS = 16  # In one reply.

# Given free white space, a small model may write nothing else. These also replace a schema's own options,
# which could switch its checks off.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_KEYWORDS = {"type", "title", "description", "properties", "required", "$defs", "$schema"}
_AROUND_THE_CAUSE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|(?s:\n *\d+ \| .*)|<non-v.*"
)
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Matcher:
    """llguidance's matcher, as a `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher, end_tokens: list[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens  # The matcher knows only the first, which stands for them all.
        self._ended = False  # A backend may run on past the end of a reply.
        self.error = self._its_error()  # Another thread may read this while the matcher is at work.

    def mask(self, scores: torch.Tensor) -> None:
        if not self._ended:
            flags = bytearray(self._matcher.compute_logit_bias())
            for token in self._end_tokens[1:]:
                flags[token] = flags[self._end_tokens[0]]
            allowed = torch.frombuffer(flags, dtype=torch.uint8)
            known = min(len(allowed), len(scores))  # A model may have more tokens than its tokenizer.
            scores[:known].masked_fill_(allowed[:known].to(scores.device).logical_not(), -torch.inf)
            scores[known:] = -torch.inf

    def add(self, token: int) -> None:
        if not self._ended:
            self._ended = token in self._end_tokens
            self._matcher.consume_token(self._end_tokens[0] if self._ended else token)
            self.error = self._its_error()

    def _its_error(self) -> str:
        """Without the place in our grammar, and the lines of it that are quoted."""
        error = self._matcher.get_error()
        return error and " ".join(_AROUND_THE_CAUSE.sub("", error).split())[:300]


class Grammars:
    """Make it while the model loads, since the library keeps the GIL as it reads the vocabulary."""

    def __init__(self, tokenizer: Any, end_tokens: list[int]) -> None:
        self._end_tokens = end_tokens = [token for token in end_tokens if token < len(tokenizer)]
        self._vocabulary, self._why_none = None, "it has no end token"
        try:
            if end_tokens:
                self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=end_tokens[0])
        except ValueError as error:
            self._why_none = f"llguidance cannot read its tokenizer ({error!s:.200})"
        added = tokenizer.get_added_vocab()
        self._open, self._close = (self._marker(text, added.get(text)) for text in (OPEN, CLOSE))

    def constraint(self, form: GenerateForm) -> Matcher:
        """Raises a refusal that names the parameter. Call it in a thread: compiling lets go of the GIL."""
        parameter = "tools" if form.must_call or form.reply_schema is None else "response_format"
        if self._vocabulary is None:
            raise refusal(f"{parameter}: this model's replies cannot be constrained, since {self._why_none}")
        answer = {} if form.must_call or form.reply_schema is None else {"answer": form.reply_schema}
        functions = [tool.function for tool in form.offered]
        if isinstance(form.tool_choice, NamedTool):
            functions = [each for each in functions if each.name == form.tool_choice.function.name]
        arguments = {
            f"arguments_{index}": _arguments_of(each) if form.must_call or each.strict else {"type": "object"}
            for index, each in enumerate(functions)
        }
        _check_size(parameter, [*answer.values(), *arguments.values()])
        rules = self._calls(form, functions) if functions else ["start: answer"]
        constraint = self._compile(rules, answer | arguments)
        if error := constraint.error:
            for each, (rule, schema) in zip(functions, arguments.items(), strict=True):
                if own := self._compile([f"start: {rule}"], {rule: schema}).error:
                    raise refusal(f"tools: the parameters of {each.name!r} are not supported: {own}")
            raise refusal(f"{parameter}: the schema is not supported: {error}")
        return constraint

    def _calls(self, form: GenerateForm, functions: list[Function]) -> list[str]:
        """The rules for a reply that may hold calls, in the one layout that `calls.EnforcedCalls` reads."""
        is_single = form.parallel_tool_calls is False or isinstance(form.tool_choice, NamedTool)
        calls = (f"{_literal(call_head(each.name))} arguments_{at}" for at, each in enumerate(functions))
        rules = [
            f'call: "\\n" ({" | ".join(calls)}) "}}\\n" {self._close}',
            "calls: call" + ("" if is_single else f' ("\\n" {self._open} call){{0,{MAX_CALLS - 1}}}'),
        ]
        if form.must_call:
            return [f"start: {self._open} calls", *rules]
        if form.reply_schema is not None:
            return [f"start: answer | {self._open} calls", *rules]
        # The marker's letters open a call too, even if the model has one token for them.
        start = "start: TEXT | spelt calls" + (f" | TEXT {self._open} calls" if self._open[0] == "<" else "")
        return [start, "TEXT: /(?s:.*)/", f"spelt[lazy]: TEXT {_literal(OPEN)}", *rules]

    def _compile(self, rules: list[str], schemas: dict[str, Json]) -> Matcher:
        assert self._vocabulary is not None
        for rule, schema in schemas.items():
            rules = [*rules, f"{rule}: %json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"]
        matcher = llguidance.LLMatcher(self._vocabulary, "\n".join(rules), log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # A schema that no text fits fails only now.
        return Matcher(matcher, self._end_tokens)

    def _marker(self, text: str, token: int | None) -> str:
        """A grammar's text never matches a special token, so that is named by its id."""
        is_special = token is not None and self._vocabulary and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _arguments_of(function: Function) -> Json:
    """A function has no use for an argument that it does not list, though most schemas allow any."""
    schema: Json = {"type": "object"} | (function.parameters or {"properties": {}})
    match {"required": []} | schema:
        case {"properties": dict(listed), "required": list(required)} if schema.keys() <= _PLAIN_KEYWORDS:
            if all(isinstance(name, str) and name in listed for name in required):
                return schema | {"additionalProperties": False}
    return schema


def _check_size(parameter: str, schemas: list[Json]) -> None:
    def check(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise refusal(
                f"{parameter}: the schema is too large: it has {count} {what}; the limit is {limit}"
            )

    check(sum(len(json.dumps(each, ensure_ascii=False)) for each in schemas), MAX_SCHEMA_CHARS, "characters")
    values = [each for schema in schemas for each in _walk(schema, ())]
    check(len(values), MAX_SCHEMA_VALUES, "values")
    objects = [(value, holders) for value, holders in values if isinstance(value, dict)]
    check(max(len(value) for value, _ in objects), MAX_MEMBERS, "members in one object")
    patterns = (value.get("patternProperties") for value, _ in objects)
    count = sum(len(each) for each in patterns if isinstance(each, dict))
    check(count, MAX_PROPERTY_PATTERNS, "patternProperties")
    referring = {id(each) for value, holders in objects if "$ref" in value for each in (value, *holders)}
    check(len(referring), MAX_REFERRING_OBJECTS, "objects and lists with a $ref somewhere inside")


def _walk(value: Any, holders: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each value, with the objects and lists that it lies in."""
    yield value, holders
    if isinstance(value, dict | list):
        holders += (value,)
        for each in value.values() if isinstance(value, dict) else value:
            yield from _walk(each, holders)
