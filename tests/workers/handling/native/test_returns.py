"""A reply holds the fields that the return annotation declares, and no others."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field, PlainSerializer, RootModel, TypeAdapter
from typing_extensions import TypeAliasType

from tests.app.api.grpc.support import GrpcServer, prediction
from tests.support.faulty import error_of
from workers.handling.native import results
from workers.handling.native.returns import result_filter

T = TypeVar("T")
ADA, SECRET = {"name": "ada"}, {"name": "ada", "secret": "hash"}


class Public(BaseModel):
    name: str


class Stored(Public):
    secret: str


class Aliased(BaseModel):
    name: str = Field(alias="fullName")


class Box(BaseModel, Generic[T]):
    held: T


@dataclass
class Plain:
    name: str


@dataclass
class PlainStored(Plain):
    secret: str


@pydantic.dataclasses.dataclass
class Checked:
    name: str


@pydantic.dataclasses.dataclass
class CheckedStored(Checked):
    secret: str


class Keyed(TypedDict):
    name: str
    friend: NotRequired["Keyed"]


@dataclass
class Page(Generic[T]):
    items: list[T]
    blob: bytes = b"\xff"
    more: list["Page[T]"] = field(default_factory=list)


class Pair(NamedTuple):
    user: Public
    score: float


STORED = Stored(**SECRET)
Money = Annotated[Decimal, PlainSerializer(lambda amount: f"{amount:.2f} EUR")]
Rounded = Annotated[float, PlainSerializer(lambda number: round(number, 1))]


def sent(annotation, value):
    narrow = result_filter(annotation)
    return json.loads(results.to_json(narrow(value) if narrow else value))


@pytest.mark.parametrize("annotation", [Public, Plain, Checked, Keyed, Public | int, Keyed | Plain | None])
@pytest.mark.parametrize(
    "value",
    [STORED, SECRET, PlainStored(**SECRET), CheckedStored(**SECRET), SimpleNamespace(**SECRET)],
    ids=lambda value: type(value).__name__,
)
def test_any_record_is_cut_to_the_declared_fields(annotation, value):
    assert sent(annotation, value) == ADA


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (list[Public], (STORED, SECRET), [ADA, ADA]),
        (Sequence[Public | None], [None, STORED], [None, ADA]),
        (Annotated[Mapping[str, list[Plain]], "note"], {"a": [SECRET]}, {"a": [ADA]}),
        (tuple[Public, float], (STORED, np.float32(0.5)), [ADA, 0.5]),
        (tuple[Public, ...], [STORED], [ADA]),
        (Pair, Pair(STORED, 1), [ADA, 1]),
        (Box[Public], Box[Stored](held=STORED), {"held": ADA}),
        (Box[Public], {"held": SECRET}, {"held": ADA}),
        (Aliased, SECRET, {"fullName": "ada"}),
        (Keyed, SECRET | {"friend": SECRET}, ADA | {"friend": ADA}),
        (Page[Public], {"items": [STORED], "secret": 1}, {"items": [ADA], "blob": "/w==", "more": []}),
        (Public | Stored, STORED, SECRET),
        (Public | Stored, SECRET | {"more": 1}, SECRET),
        (list[Public] | list[Stored], [STORED, Public(**ADA)], [SECRET, ADA]),
        (Public | Sequence[Public], [STORED], [ADA]),
        (Public | dict[str, Any], SECRET, SECRET),
        (Public | list[float], np.ones(1), [1]),
        (Public | Literal["none"], "none", "none"),
        (BaseModel, STORED, SECRET),
    ],
    ids=str,
)
def test_the_annotation_applies_at_any_depth(annotation, value, expected):
    assert sent(annotation, value) == expected


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Money, Decimal(3)),
        (Money | None, Decimal(3)),
        (list[Money | None], [None, Decimal(3)]),
        (dict[str, tuple[Money, int]], {"a": (Decimal(3), 3)}),
        (TypeAliasType("Price", Money), Decimal(3)),
        (list[Money | Public], [Decimal(3), STORED]),
        (Annotated[Public, PlainSerializer(lambda user: user.name)], STORED),
        (Annotated[list[int], PlainSerializer(sum)], [1, 2]),
        (RootModel[Money], RootModel[Money](3)),
    ],
)
def test_a_serializer_applies_outside_a_record_too(annotation, value):
    assert sent(annotation, value) == json.loads(TypeAdapter(annotation).dump_json(value))


def test_a_serializer_is_given_what_it_declares_and_its_failure_shows_no_value():
    assert sent(list[Rounded], np.array([0.26], np.float32)) == [0.3]
    assert sent(Annotated[np.ndarray, PlainSerializer(lambda array: array.shape)], np.ones(2)) == [2]
    with pytest.raises(TypeError, match="does not fit the return annotation") as caught:
        sent(Annotated[str, PlainSerializer(lambda text: int(text))], "hash")
    assert "hash" not in str(caught.value)


@pytest.mark.parametrize(
    "annotation",
    [Any, str, list[float], dict[str, int | str], np.ndarray, tuple, None, Annotated[int, Field(gt=0)]],
)
def test_an_annotation_without_records_costs_nothing(annotation):
    assert result_filter(annotation) is None


@pytest.mark.parametrize(
    "annotation", [Public, Plain, Keyed, Public | Plain, list[Public], dict[str, Public]]
)
@pytest.mark.parametrize("value", [{"secret": "hash"}, ["hash"]], ids=str)
def test_a_result_that_does_not_fit_is_refused_without_its_values(annotation, value):
    with pytest.raises(TypeError, match="does not fit the return annotation") as caught:
        sent(annotation, value)
    assert "hash" not in str(caught.value)


def test_a_model_cannot_ask_for_bare_nan():
    class Loose(BaseModel, ser_json_inf_nan="constants"):
        score: float
        text: str = "NaN"

    assert results.to_json(Loose(score=np.inf)) == b'{"score":null,"text":"NaN"}'


TYPES = """
class Public(BaseModel):
    name: str

class Stored(Public):
    secret: str = "hash"
"""


@pytest.fixture(scope="module")
def server():
    with GrpcServer() as running:
        yield running


@pytest.mark.parametrize(
    "function",
    [
        "def predict(name: str) -> Public: return Stored(name=name)",
        "async def predict(name: str) -> Public | HTTPError: return {'name': name, 'secret': 'hash'}",
        "def predict(batch: list[Public]) -> list[Public]: return [Stored(name=each.name) for each in batch]",
    ],
)
def test_no_protocol_shows_a_hidden_field(server, typed, function):
    post = typed(TYPES + function)
    caller = typed(f"def predict(name: str): return relight.model('{post.name}').predict(name=name)")
    assert post(json=ADA).json() == caller(json=ADA).json() == ADA
    assert json.loads(server.ask(post.name, name="ada")) == ADA
    reply = server.client.post(f"/v1/models/{post.name}:predict", json={"instances": [ADA]})
    assert reply.json() == {"predictions": [ADA]}
    tensor = {"name": "name", "datatype": "BYTES", "shape": [1], "data": ["ada"]}
    assert server.client.post(f"/v2/models/{post.name}/infer", json={"inputs": [tensor]}).json()[
        "outputs"
    ] == [tensor]


@pytest.mark.parametrize(
    "function",
    [
        "def predict(name: str) -> Iterator[Public]: yield Stored(name=name)",
        "async def predict(name: str) -> AsyncIterator[Public]: yield Stored(name=name)",
        "def predict(name: str) -> Public | Iterator[Public]: return iter([Stored(name=name)])",
        "def predict(batch: list[Public]) -> Iterator[list[Public]]: yield [Stored(name='ada')]",
    ],
)
def test_no_piece_of_a_stream_shows_one(server, typed, function):
    post = typed(TYPES + function)
    assert post(json=ADA).text == '{"name":"ada"}\n'
    assert (
        json.loads(next(server.inference.StreamPredictions(prediction(post.name, name="ada"))).prediction)
        == ADA
    )
    reply = server.client.post(f"/v1/models/{post.name}:predict", json={"instances": [ADA]})
    assert reply.json() == {"predictions": [[ADA]]}


def test_an_unchecked_batch_has_its_annotation_applied_too(server, typed):
    post = typed("""
        from typing import TypedDict

        class Public(TypedDict):
            name: str

        def predict(batch) -> list[Public]:
            return [{"name": "ada", "secret": "hash"} for _ in batch]
    """)
    assert post(json=1).json() == ADA
    tensor = {"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}
    reply = server.client.post(f"/v2/models/{post.name}/infer", json={"inputs": [tensor]})
    assert reply.json()["outputs"][0]["data"] == ['{"name":"ada"}']


def test_a_misfit_fails_its_request_and_a_response_passes(typed):
    post = typed(
        TYPES
        + """
from starlette.responses import Response

def predict(n: int) -> Public:
    response = Response("made", 201)
    response.set_cookie("a"), response.set_cookie("b")
    return [{"secret": "hash"}, response][n]
"""
    )
    assert "Public (name: missing)" in error_of(post(json=0), 503)
    reply = post(json=1)
    assert (reply.status_code, reply.text, len(reply.headers.get_list("set-cookie"))) == (201, "made", 2)
