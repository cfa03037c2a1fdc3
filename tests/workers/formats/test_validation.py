"""The shared validator agrees with pydantic's own, and builds few errors however many mistakes there are."""

import dataclasses
import datetime
import json
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    RootModel,
    StrictInt,
    TypeAdapter,
    ValidationError,
    create_model,
    field_validator,
)
from typing_extensions import TypedDict

from workers.errors import MAX_PROBLEMS
from workers.formats.validation import Validator, problems, validator_for


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: list[int]


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]
    tricks: set[int]


@dataclasses.dataclass
class Plain:
    numbers: list[int]


class Keyed(TypedDict):
    numbers: list[int]


class Both(Keyed):
    other: int


class Pair(NamedTuple):
    numbers: list[int]
    other: int = 0


class Tree(BaseModel):
    size: int
    left: "Tree | None" = None
    right: "Tree | None" = None


class Awkward(BaseModel, strict=True):
    """Its names and its default look like parts of a schema."""

    type: list[int]
    default: dict[str, str] = {"type": "list"}
    day: datetime.date | None = None

    @field_validator("type")
    @classmethod
    def _sorted(cls, value: list[int]) -> list[int]:
        return sorted(value)


class Lenient(BaseModel, extra="allow"):
    plain: Plain


class Renamed(BaseModel):
    numbers: list[int]

    def __init__(self, **given: Any) -> None:
        super().__init__(numbers=given["old"])


BAD = ["x"] * 5000
WIDE = dict.fromkeys(map(str, range(5000)), "x")


def tree(depth: int) -> dict[str, Any]:
    return {"left": tree(depth - 1), "right": tree(depth - 1)} if depth else {}


def refusal(validator: Any, value: Any, as_json: bool) -> ValidationError:
    document = (json.dumps(value).encode(),) + (() if isinstance(validator, TypeAdapter) else (value,))
    with pytest.raises(ValidationError) as caught:
        validator.validate_json(*document) if as_json else validator.validate_python(value)
    return caught.value


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("shape", "value"),
    [
        *((each, BAD) for each in (list[int], set[int], frozenset[int], tuple[int, ...], deque[int])),
        *((each, BAD) for each in (Sequence[int], RootModel[list[int]], list[int] | set[float] | None)),
        *((each, WIDE) for each in (dict[str, int], Mapping[str, int], OrderedDict[str, int])),
        (list[list[int]], [BAD] * 3),
        (list[Cat], [{}] * 5000),
        (list[Cat | Dog], [{}] * 5000),
        (Cat, {"kind": "cat", "lives": BAD}),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "tricks": BAD}),
        (Plain, {"numbers": BAD}),
        (Keyed, {"numbers": BAD}),
        (Pair, [BAD]),
        (Awkward, {"type": BAD}),
        (Cat | Dog, WIDE),
        (list[Cat] | list[Dog], [WIDE]),
        (dict[str, Cat], {"k" * 1000: WIDE}),
        (Tree, tree(12)),
    ],
    ids=lambda each: str(each)[:40],
)
def test_thousands_of_mistakes_make_few_errors(shape: Any, value: Any, as_json: bool) -> None:
    assert refusal(TypeAdapter(shape), value, as_json).error_count() >= 5000  # No class was changed.
    assert refusal(validator_for(shape), value, as_json).error_count() <= MAX_PROBLEMS


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("shape", "value"),
    [
        (Cat, {"lives": [1, "x"], "colour": ',{"type":'}),
        (Cat, {',{"type":': 1}),
        (Cat, WIDE),
        (list[Cat | Dog], [{"kind": "cat", "lives": [1] * 5000}] * 9 + [{"kind": "dog"}]),
        (dict[str, Cat], {"tom": {"kind": "dog"}}),
        (tuple[int, int], ["x", "y"]),
        (list[Cat] | int, "x"),
        (Tree, tree(1)),
        (tuple[Cat, Keyed], [{"lives": [1] * 5000}, {}]),
        (list[Awkward], [{"type": [1] * 5000}, {"type": ["1"]}]),
    ],
    ids=lambda each: str(each)[:40],
)
def test_the_first_mistakes_are_named_as_pydantic_names_them(shape: Any, value: Any, as_json: bool) -> None:
    theirs = refusal(TypeAdapter(shape), value, as_json)
    expected = theirs.errors(include_url=False, include_context=False, include_input=False)
    assert problems(refusal(validator_for(shape), value, as_json)) == expected[:MAX_PROBLEMS]


@pytest.mark.parametrize(
    ("shape", "value"),
    [
        (Awkward | Cat, {"type": [2, 1], "day": "2030-01-31"}),
        (list[Cat | Dog], [{"kind": "dog", "tricks": [1]}, {"kind": "cat", "lives": []}]),
        (Cat | dict[str, str], WIDE),
        (Plain | Both, {"numbers": [], "other": 1}),  # The member with more of the fields is chosen.
        (list[Cat | Awkward | Keyed], [{"type": [1], "day": "2030-01-31"}, {"numbers": []}] * 200),
        (tuple[Plain, Keyed, Pair], [{"numbers": [1] * 5000}, {"numbers": []}, [[]]]),
        (Tree, {"size": 1, "left": {"size": 2}}),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_valid_value_is_what_pydantic_gives(shape: Any, value: Any) -> None:
    text = json.dumps(value)
    assert validator_for(shape).try_json(text) == TypeAdapter(shape).validate_json(text)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_model_with_its_own_init_is_made_by_it_and_makes_few_errors(as_json: bool) -> None:
    validator = validator_for(list[Renamed])
    assert validator.try_json('[{"old": ["1"]}]')[0].numbers == [1]
    error = refusal(validator, [{"old": BAD}], as_json)
    assert (error.error_count(), problems(error)[0]["loc"]) == (1, (0, "numbers", 0))


@pytest.mark.parametrize("needed", [int, str, list[int], Any, int | None, Plain, Lenient])
def test_a_large_valid_value_is_validated_once_though_a_member_lacks_a_field(needed: Any) -> None:
    seen: list[Any] = []
    watched = Annotated[Any, BeforeValidator(lambda value: seen.append(value) or value)]
    fields = {"needed": needed, "watched": watched}
    members = [
        create_model("Model", **fields),
        dataclasses.make_dataclass("Data", fields.items()),
        TypedDict("Typed", fields),
    ]
    for member in members:
        seen.clear()
        validator = validator_for(tuple[watched, member | Keyed])
        value = {"numbers": [1] * 5000}
        assert validator.validate_json(json.dumps([7, value]).encode(), [7, value]) == (
            7,
            value,
        ) and seen == [7]


def test_json_that_is_mostly_brackets_keeps_its_rules():
    shape, value = Annotated[list[tuple[tuple[()]]], Field(strict=True)], [[[]]] * 60_000
    text = json.dumps(value).encode()
    assert validator_for(shape).validate_json(text, value) == TypeAdapter(shape).validate_json(text)
    error = refusal(validator_for(list[list[list[StrictInt]]]), [*value, [["1"]]], as_json=True)
    assert problems(error)[0]["loc"] == (60_000, 0, 0)


def test_a_validators_own_exception_is_not_taken_for_a_mistake():
    class Failing(BaseModel):
        numbers: Annotated[list[int], AfterValidator(lambda numbers: numbers[0])]

    with pytest.raises(IndexError):
        validator_for(Failing | Plain).validate_python({"numbers": []})


@pytest.mark.parametrize("as_json", [False, True])
def test_unknown_names_are_refused_except_where_a_model_takes_them(as_json: bool) -> None:
    validator = Validator(TypeAdapter(tuple[Plain, Keyed, Tree, Lenient]).core_schema, forbid_unknown=True)
    numbers = {"numbers": [], "odd": 1}
    value = [numbers, numbers, {"size": 1, "odd": 1}, {"plain": {"numbers": []}, "odd": 1}]
    found = problems(refusal(validator, value, as_json))
    assert [each["loc"] for each in found] == [(0, "odd"), (1, "odd"), (2, "odd")]
