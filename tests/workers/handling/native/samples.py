"""Types, each with a seeded way to make its values. The handlers of test_encodings.py import them too."""

import dataclasses
import enum
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from random import Random
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    TEN = "10"


class Level(enum.Enum):
    LOW = 1
    HIGH = 20


class Price(BaseModel, strict=True, frozen=True):
    amount: Decimal = Field(alias="Amount")
    rate: float
    until: date


class Sample(NamedTuple):
    annotation: Any
    make: Callable[[Random], Any]


def one_of(annotation, *values):
    return Sample(annotation, lambda random: random.choice(values))


def decimal(random):
    """Often with more digits than a float has, and with zeros at the end."""
    digits = random.randrange(-(10 ** random.choice([2, 25])), 10**3) * random.choice([1, 100])
    return Decimal(f"{digits}e-{random.randrange(1, 20)}")


def day(random):
    return date(1999, 1, 1) + timedelta(random.randrange(20_000))


def moment(random):
    zone = random.choice([None, UTC, timezone(timedelta(hours=5, minutes=30))])
    return datetime.combine(day(random), time(random.randrange(24), 5, 0, random.choice([0, 1500])), zone)


TEXTS = "é & a=b+c%20", " padded ", "5", "1.10", "true", "null", '"quoted"', '{"a": 1}', '["a"]', "a\nb", ""

SCALARS = {
    "str": one_of(str, *TEXTS),
    "int": Sample(int, lambda random: random.randrange(-(10 ** random.choice([1, 18, 30])), 10)),
    "float": Sample(float, lambda random: random.choice([2.0, 1e-7, random.uniform(-1e9, 1e9)])),
    "bool": one_of(bool, True, False),
    "decimal": Sample(Decimal, decimal),
    "money": one_of(Annotated[Decimal, Field(gt=0, decimal_places=2)], Decimal("1.10"), Decimal("7")),
    "date": Sample(date, day),
    "datetime": Sample(datetime, moment),
    "time": Sample(time, lambda random: moment(random).time()),
    "duration": Sample(timedelta, lambda random: timedelta(milliseconds=random.randrange(-(10**9), 10**9))),
    "uuid": Sample(UUID, lambda random: UUID(int=random.getrandbits(128))),
    "colour": one_of(Colour, *Colour),
    "level": one_of(Level, *Level),
    "numbers": one_of(Literal[1, 2, -3], 1, 2, -3),
    "yes": one_of(Literal[True], True),
    "auto": one_of(Literal["auto", "7"] | int, "auto", 12),
    "number": one_of(int | float, 1, 1.0, -2.5),
    "exact": one_of(int | Decimal, 3, Decimal("3.0"), Decimal("0.12345678901234567890")),
    "when": one_of(date | bool, date(2030, 1, 31), False),
    "price": Sample(
        Price, lambda random: Price(Amount=decimal(random), rate=random.random(), until=day(random))
    ),
}
_MIXED = ("auto", "number", "exact", "when")  # In a set, their 1 and 1.0 would be one item.


def _series(cls, item, annotation):
    return Sample(annotation, lambda random: cls(item.make(random) for _ in range(random.randrange(4))))


def _fixed(*items):
    annotation = tuple[tuple(each.annotation for each in items)]
    return Sample(annotation, lambda random: tuple(each.make(random) for each in items))


def _optional(held):
    return Sample(held.annotation | None, lambda random: random.choice([None, held.make(random)]))


def _all():
    random, found = Random(0), dict(SCALARS)
    for name, item in SCALARS.items():
        held = item.annotation
        around = {
            "list": _series(list, item, list[held]),
            "tuple": _series(tuple, item, tuple[held, ...]),
            "single": _fixed(item),
            "pair": _fixed(item, random.choice(list(SCALARS.values()))),
            "optional": _optional(item),
            "optional list": _optional(_series(list, item, list[held])),
            "nested": _series(list, _fixed(item, item), list[tuple[held, held]]),
            "dict": Sample(dict[str, held], lambda random, item=item: {"key": item.make(random)}),
        }
        if name not in _MIXED:
            around |= {
                "set": _series(set, item, set[held]),
                "frozenset": _series(frozenset, item, frozenset[held]),
            }
        found |= {f"{outer} of {name}": sample for outer, sample in around.items()}
    return found | {"empty tuple": _fixed()}


SAMPLES = _all()


def shown(value):
    """Two values have the same text only if they have the same types and digits."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({shown(vars(value))})"
    if isinstance(value, dict):
        return str({key: shown(each) for key, each in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        order = list if isinstance(value, list | tuple) else sorted
        return f"{type(value).__name__}({', '.join(order(map(shown, value)))})"
    return f"datetime({value.isoformat()})" if isinstance(value, datetime) else repr(value)
