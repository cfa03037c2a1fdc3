"""Aliases, blanks, decimals and look-alikes. Pydantic, FastAPI and `json` say what each request means."""

import io
import json
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import fastapi
import jsonschema
import numpy as np
import pytest
from PIL import Image
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from tests.workers.handling.native.support import request, sent, tensors, unknown
from workers.formats import oip
from workers.handling.entry import EntryPointError
from workers.handling.native.calls import fields_of
from workers.messages import Field, Request

IMPORTS = """
from datetime import date, datetime, time, timedelta
from uuid import UUID
from decimal import Decimal
from pydantic import *
from pydantic.alias_generators import to_camel
from typing import Generic, NamedTuple, TypeVar
from typing_extensions import TypedDict
"""
JSON = {"content-type": "application/json"}


@pytest.fixture
def load(load):
    return lambda *lines, **settings: load("\n".join([IMPORTS, *lines]), **settings)


@pytest.fixture
def showing(load):
    """A handler that answers with the `repr` of its one input, `x`."""
    return lambda parameter, *before: load(*before, f"def predict(*, x: {parameter}): return [repr(x)]")


def post(worker, *path, **options):
    return worker.answers(sent(*path, **options))[0]


def outputs(answer):
    return {each["name"]: each["data"] for each in answer["outputs"]}


def in_each_encoding(worker, **inputs):
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in inputs.items()}
    parts = {name: (None, text.encode()) for name, text in texts.items()}
    answers = [
        post(worker, **way)
        for way in ({"json": inputs}, {"params": texts}, {"data": texts}, {"files": parts})
    ]
    v1, v2 = worker.answers(
        request({"instances": [inputs]}, "v1"),
        tensors(**{name: ("BYTES", [1], [texts[name]]) for name in texts}),
    )
    if isinstance(v1, str) or isinstance(v2, str):
        return [*answers, v1, v2]
    return [*answers, v1["predictions"][0], outputs(v2)["output_0"]]


# Aliases.

RECORDS = [
    "class In(BaseModel):\n  model_config = ConfigDict({config})\n  {field}",
    "@with_config({config})\n@dataclass\nclass In:\n  {field}",
    "@pydantic_dataclass(config=ConfigDict({config}))\nclass In:\n  {field}",
    "@with_config({config})\nclass In(TypedDict):\n  {field}",
]
# A field's alias, the record's configuration, the inputs that give it 5, and a name that does not.
ALIASES = [
    ("alias='topK'", "", [{"topK": 5}], "top_k"),
    ("alias='topK'", "populate_by_name=True", [{"topK": 5}, {"top_k": 5}], "topk"),
    ("alias='topK'", "validate_by_alias=False, validate_by_name=True", [{"top_k": 5}], "topK"),
    ("", "alias_generator=to_camel", [{"topK": 5}], "top_k"),
    ("serialization_alias='topK'", "", [{"top_k": 5}], "topK"),
    ("validation_alias=AliasChoices('k', 'topK')", "", [{"k": 5}, {"topK": 5}], "top_k"),
    ("validation_alias=AliasPath('limits', 1)", "", [{"limits": [0, 5]}], "top_k"),
    ("validation_alias=AliasChoices(AliasPath('top', 'k'), 'k')", "", [{"k": 5}, {"top": {"k": 5}}], "top_k"),
]


@pytest.mark.parametrize("record", RECORDS, ids=["model", "dataclass", "pydantic dataclass", "TypedDict"])
@pytest.mark.parametrize(("alias", "config", "right", "wrong"), ALIASES)
def test_the_names_that_pydantic_takes_work_everywhere_and_are_published(
    load, record, alias, config, right, wrong
):
    field = f"top_k: Annotated[int, Field({alias}, strict=True)]".replace("(, ", "(")
    worker = load(
        "from pydantic.dataclasses import dataclass as pydantic_dataclass",
        record.format(config=config, field=field).replace("with_config()", "with_config({})"),
        "def predict(item: In): return [item['top_k'] if isinstance(item, dict) else item.top_k]",
    )
    description = worker.entry.describe()
    for inputs in right:
        assert in_each_encoding(worker, **inputs) == [[5]] * 6
    for answer in in_each_encoding(worker, **right[0] | {wrong: 5}):
        assert answer.startswith("422 ") and repr(wrong) in answer
    jsonschema.validate(right[0], description.input["application/json"])
    assert [port["name"] for port in description.tensors["inputs"]] == list(right[0])


def test_a_parameter_with_an_alias_takes_a_bare_body_and_a_file(load):
    worker = load("""
def predict(
    file: Annotated[Upload, Field(validation_alias=AliasChoices("audio", "f"))],
    top_k: Annotated[set[int], Field(alias="topK")] = Field(default_factory=set),
): return [file.data.decode(), top_k]""")
    ways = [{"content": b"a"}, {"files": {"audio": b"a"}}, {"files": {"f": b"a"}}, {"json": {"f": "YQ=="}}]
    assert [post(worker, params={"topK": 5}, **way) for way in ways] == [["a", [5]]] * len(ways)
    assert post(worker, content=b"a", params={"top_k": 5}) == unknown("top_k")
    assert post(worker, files={"audio": b"a", "f": b"b"}) == unknown("f")
    assert list(worker.entry.describe().input["multipart/form-data"]["properties"]) == ["audio", "topK"]


@pytest.mark.parametrize("record", RECORDS, ids=["model", "dataclass", "pydantic dataclass", "TypedDict"])
def test_a_result_has_the_names_that_pydantic_sends_and_those_are_published(load, record):
    fields = "top_k: int\n  b: Annotated[float, Field(serialization_alias='B')]"
    fields += "\n  c: Annotated[int, Field(exclude=True)]"
    worker = load(
        "from pydantic.dataclasses import dataclass as pydantic_dataclass",
        record.format(config="alias_generator=to_camel", field=fields),
        "def predict(n: int) -> In: return {'top_k': n, 'b': 0.5, 'c': 0}",
    )
    description = worker.entry.describe()
    assert worker(5) == {"topK": 5, "B": 0.5}
    assert outputs(worker.answers(tensors(n=("INT8", [1], [5])))[0]) == {"topK": [5], "B": [0.5]}
    assert list(description.output["application/json"]["properties"]) == ["topK", "B"]
    assert [(port["name"], port["datatype"]) for port in description.tensors["outputs"]] == [
        ("topK", "INT64"),
        ("B", "FP64"),
    ]


# What a browser sends for a form that was left as it was.

UNTOUCHED = b"".join(
    [
        *(
            b'--x\r\nContent-Disposition: form-data; name="%b"\r\n\r\n\r\n' % name
            for name in b"note k day code".split()
        ),
        *(
            b'--x\r\nContent-Disposition: form-data; name="%b"; filename=""\r\n'
            b"Content-Type: application/octet-stream\r\n\r\n\r\n" % name
            for name in (b"one", b"many", b"raw")
        ),
        b'--x\r\nContent-Disposition: form-data; name="ticked"\r\n\r\non\r\n--x--\r\n',
    ]
)


def test_an_untouched_form_means_what_it_does_to_fastapi(load):

    def predict(
        note: Annotated[str | None, fastapi.Form()] = None,
        k: Annotated[int, fastapi.Form()] = 3,
        day: Annotated[date | None, fastapi.Form()] = None,
        code: Annotated[str, fastapi.Form(min_length=2)] = "en",
        one: fastapi.UploadFile | None = None,
        many: list[fastapi.UploadFile] = [],  # noqa: B006
        raw: Annotated[bytes | None, fastapi.File()] = None,
        ticked: Annotated[bool, fastapi.Form()] = False,
    ):
        return [note, k, day, code, one, many, raw, ticked]

    (app := fastapi.FastAPI()).post("/")(predict)
    form = {"content": UNTOUCHED, "headers": {"content-type": "multipart/form-data; boundary=x"}}
    worker = load("""
def predict(
    note: str | None = None, k: int = 3, day: date | None = None,
    code: Annotated[str, Field(min_length=2)] = "en",
    one: Upload | None = None, many: list[Upload] = [], raw: bytes | None = None, ticked: StrictBool = False,
): return [note, k, day, code, one, many, raw, ticked]""")
    assert post(worker, **form) == TestClient(app).post("/", **form).json()


@pytest.mark.parametrize(
    ("parameter", "in_form", "in_query"),
    [
        ("str", [""], [""]),
        ("str = 'default'", [""], [""]),
        ("str | None = None", [None], [""]),
        ("Literal['', 'a'] = 'a'", [""], [""]),
        ("int | str = 1", [""], [""]),
        ("list[str] = []", [[""]], [[""]]),
        ("set[int] = {1}", [{1}], [{1}]),
        ("dict | None = None", [None], [None]),
        ("Json[int] = 1", [1], [1]),
        ("int", "422 x: Field required", "422 x: Field required"),
        ("bytes", "422 x: Field required", [b""]),
    ],
)
def test_a_blank_is_left_out_unless_it_is_a_value(showing, parameter, in_form, in_query):
    worker = showing(parameter)
    expected = [each if isinstance(each, str) else [repr(each[0])] for each in (in_form, in_query)]
    assert [post(worker, data={"x": ""}), post(worker, params={"x": ""})] == expected


@pytest.mark.parametrize("parameter", ["int = Depends(int)", "Annotated[str | None, Header()] = None"])
def test_what_only_fastapi_can_fill_fails_the_load(showing, parameter):
    with pytest.raises(EntryPointError, match="only FastAPI fills 'x'"):
        showing(parameter, "from fastapi import Depends, Header")


def test_a_blank_among_other_items_and_an_empty_file_are_not_left_out(showing):
    assert post(showing("list[int]"), data={"x": ["1", "", "3"]}).startswith("422 x.1: Input should be")
    assert post(showing("Image.Image | None = None"), files={"x": ("a.png", b"")}).startswith(
        "422 x: The input is not"
    )


@pytest.mark.parametrize(("shape", "data"), [([1], [""]), ([0], [])])
def test_a_tensor_with_no_value_is_never_answered_from_the_default(showing, shape, data):
    assert (
        showing("int = 1").answers(tensors(x=("BYTES", shape, data)))[0].startswith("422 x: Input should be")
    )


def test_a_null_among_the_parameters_is_a_value_where_one_is_allowed(load):
    worker = load("def predict(text: str, k: int | None = 3, n: int = 4): return [k, n]")
    parameters = {"parameters": {"k": None, "n": None}}
    assert worker({"text": "a"} | parameters) == [None, 4]
    assert worker({"instances": ["a"]} | parameters, "v1") == {"predictions": [[None, 4]]}


# Decimals.

DIGITS = "1.234567890123456789"
CLASSES = """
T = TypeVar("T")
@dataclass
class Box(Generic[T]): held: T
class Line(NamedTuple): amount: Decimal; share: float
class Cash(BaseModel): kind: Literal["cash"]; amount: Decimal
class Rough(BaseModel): kind: Literal["rough"]; amount: float
class Tree(BaseModel): amount: Decimal; more: list["Tree"] = []
"""


@pytest.mark.parametrize("digits", [DIGITS, "1.10", "1E+2", "-0.0", "1e-400"])
@pytest.mark.parametrize(
    ("annotation", "around"),
    [
        ("Decimal", "%s"),
        ("str | float | Decimal", "%s"),
        ("Box[list[Decimal]]", '{"held": [%s]}'),
        ("Line", "[%s, 0.5]"),
        ("RootModel[dict[str, Decimal]]", '{"a": %s}'),
        ("Annotated[Rough | Cash, Field(discriminator='kind')]", '{"kind": "cash", "amount": %s}'),
        ("Tree", '{"amount": 1, "more": [{"amount": %s}]}'),
    ],
)
def test_a_decimal_has_the_digits_that_were_sent(showing, annotation, around, digits):
    (answer,) = post(showing(annotation, CLASSES), content=f'{{"x": {around % digits}}}', headers=JSON)
    assert repr(json.loads(digits, parse_float=Decimal)) in answer


def test_other_numbers_beside_a_decimal_stay_floats(load):
    source = "def predict(a: Decimal, b: float, c: dict, d: Rough | Cash, e: np.ndarray):"
    worker = load(
        CLASSES,
        "import numpy as np",
        source,
        "  return [type(each) is float for each in (b, c['k'][0], d.amount, e.item())]",
    )
    assert (
        worker({"a": 0.5, "b": 0.5, "c": {"k": [0.5]}, "d": {"kind": "rough", "amount": 0.5}, "e": [0.5]})
        == [True] * 4
    )


def test_a_decimals_limits_see_all_its_digits(showing):
    worker = showing("Annotated[Decimal, Field(le=1)] | int")
    assert "less than or equal to 1" in post(worker, content='{"x": 1.00000000000000000001}', headers=JSON)
    for huge in "1e999999999", "1" * 2000 + ".0":
        assert (
            post(worker, content=f'{{"x": {huge}}}', headers=JSON)
            == "422 x: Input should be a decimal of at most 1000 digits"
        )


def test_a_decimal_in_a_tensor_or_beside_it_has_the_digits_that_it_carries(load):
    worker = load("def predict(a: Decimal, b: Decimal): return f'{a} {b}'")
    for datatype in "FP64", "BYTES":
        body = '{"inputs": [{"name": "a", "datatype": "%s", "shape": [1], "data": [%s]}], '
        body += '"parameters": {"b": 1.10}}'
        assert outputs(worker((body % (datatype, DIGITS)).encode(), "v2")) == {"output_0": [f"{DIGITS} 1.10"]}
    tensor = oip.Tensor("a", "FP32", [1], np.float32(0.1).tobytes())
    body, length = oip.encode(oip.Message([tensor], parameters={"b": 2}), "inputs")
    raw = Request("id", [Field("body", body)], [(oip.HEADER_LENGTH.encode(), b"%d" % length)], "v2")
    assert outputs(worker.answers(raw)[0]) == {"output_0": ["0.1 2"]}


# Text that looks like something else, and lists.


@pytest.mark.parametrize(
    ("annotation", "texts", "expected"),
    [
        ("int | str", ["5"], "5"),
        ("Literal['1', 2]", ["1"], "1"),
        ("Literal['1', 2]", ["2"], 2),
        ("Literal[True]", ["on"], True),
        ("StrictFloat", [".5"], 0.5),
        ("int | list[int]", ["5"], 5),
        ("int | list[int]", ["5", "6"], [5, 6]),
        ("Literal['all'] | set[str]", ["all"], "all"),
        ("Literal['all'] | set[str]", ["5"], {"5"}),
        ("tuple[int, str]", ["5", "5"], (5, "5")),
        ("Annotated[int, BeforeValidator(lambda text: int(text, 16))]", ["10"], 16),
        ("Annotated[list[int], PlainValidator(sorted)]", ["6", "5"], [5, 6]),
        ("Json[list[int]]", ["[5]"], [5]),
        ("dict[str, StrictInt]", ['{"a": 5}'], {"a": 5}),
        ("Annotated[SecretStr, AfterValidator(SecretStr.get_secret_value)]", ["[5]"], "[5]"),
    ],
)
def test_text_is_read_as_its_input_asks(showing, annotation, texts, expected):
    assert post(showing(annotation), params={"x": texts}) == [repr(expected)]


@pytest.mark.parametrize("text", ["\ufeffab", "a\0b\0"])
def test_a_text_field_keeps_every_character_and_a_file_may_have_a_byte_order_mark(showing, text):
    worker = showing("str")
    assert in_each_encoding(worker, x=text) == [[repr(text)]] * 6
    for saved in "é".encode("utf-8-sig"), "é".encode("utf-16"):
        assert post(worker, files={"x": ("a.txt", saved)}) == post(worker, content=saved) == ["'é'"]


BESIDE = ["", ", file: Upload | None = None", ", price: Decimal = 0"]


@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize("digits", ["9007199254740993.0", "-9007199254740993.000", "1e3"])
def test_an_integer_that_is_spelt_with_a_fraction_loses_no_digit(showing, digits, beside):
    worker, expected = showing("list[int]" + beside), [repr([int(Decimal(digits))])]
    assert post(worker, content=f'{{"x": [{digits}]}}', headers=JSON) == expected
    assert post(worker, data={"x": digits}) == expected


@pytest.mark.parametrize("beside", BESIDE)
def test_a_union_of_texts_chooses_as_pydantic_does_for_json(showing, beside):
    texts = ["2030-01-31T00:00:00", "2030-01-31", "12345678-1234-5678-1234-567812345678"]
    unions = {
        "datetime | str": datetime | str,
        "str | UUID": str | UUID,
        "date | datetime | UUID | None": date | datetime | UUID | None,
        "datetime | date | str": datetime | date | str,
    }
    for spelt, union in unions.items():
        worker = showing(spelt + beside)
        for text in texts:
            expected = TypeAdapter(union).validate_json(json.dumps(text))
            assert in_each_encoding(worker, x=text) == [[repr(expected)]] * 6


def test_base64_bytes_are_decoded_once(showing):
    assert in_each_encoding(showing("Base64Bytes"), x="YWJjZA==") == [[repr(b"abcd")]] * 6


def test_a_model_with_its_own_init_refuses_the_names_that_neither_has(load):
    worker = load("""
class Loose(BaseModel, extra="allow"): pass
class Size(BaseModel): width: int = 1
class In(BaseModel):
    k: int = 1
    sizes: list[Size] = []
    loose: Loose = Loose()
    tags: dict[str, int] = {}
    def __init__(self, old_k=None, **data): super().__init__(**{"k": old_k or 1} | data)
def predict(item: In): return [item.k]""")
    assert in_each_encoding(worker, k=5, loose={"a": 1}, tags={"b": 2}) == [[5]] * 6
    assert worker({"old_k": 5}) == [5]
    assert worker({"kk": 5}) == post(worker, data={"kk": 5}) == unknown("kk")
    assert worker({"sizes": [{"wdith": 5}]}) == unknown("sizes.0.wdith")


def test_strict_mode_still_refuses_what_json_spells_wrongly(showing):
    for annotation in "StrictInt", "StrictInt | Decimal | None", "tuple[StrictInt, Upload | None]":
        assert post(showing(annotation), json={"x": ["5", None]}).startswith("422 x")


def test_files_may_stand_in_a_tuple_or_a_typed_dict(load):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    worker = load(
        "class In(TypedDict): pair: tuple[Image.Image, Upload]; day: Annotated[date, Strict()]",
        "def predict(item: In): return [item['pair'][0].width, item['pair'][1].filename, item['day']]",
    )
    files = [("pair", ("a", file.getvalue())), ("pair", ("b", b"")), ("day", (None, b"2030-01-31"))]
    assert post(worker, files=files) == [3, "b", "2030-01-31"]


def test_a_result_is_spelt_in_a_tensor_as_in_its_json(load):
    worker = load("""
class Out(BaseModel, ser_json_timedelta="float"):
    price: Annotated[Decimal, PlainSerializer(float, when_used="json")] = Decimal("0.5")
    wait: timedelta = timedelta(seconds=2)
    ragged: list[list[str]] = [["a"], []]
    @computed_field
    def twice(self) -> Decimal: return self.price * 2
def predict(n: int) -> Out: return Out()""")
    assert worker(1) == {"price": 0.5, "wait": 2, "ragged": [["a"], []], "twice": "1.0"}
    (answer,) = worker.answers(tensors(n=("INT8", [1], [1])))
    assert outputs(answer) == {"price": [0.5], "wait": [2], "ragged": ['["a"]', "[]"], "twice": ["1.0"]}
    assert [port["name"] for port in worker.entry.describe().tensors["outputs"]] == list(outputs(answer))


SERIALIZED = """
Rounded = Annotated[float, PlainSerializer(lambda value: round(value, 1), return_type=float)]
class User(BaseModel): name: str
{record}
    price: Annotated[Decimal, PlainSerializer(float), Field(serialization_alias="Price")]
    scores: list[Rounded]
    best: Rounded | None
    owner: Annotated[User, PlainSerializer(lambda user: user.name)]
    note: Annotated[str, Field(exclude_if=lambda note: not note)]
    secret: Annotated[str, Field(exclude=True)]
    card: str
    @field_serializer("card")
    def masked(self, card): return card[-2:]
{more}
FIELDS = dict(
    price=Decimal("1.5"), scores=[0.26], best=0.26, owner=User(name="a"), note="", secret="s", card="1234"
)
def predict(way: str) -> Out:
    if way == "pydantic":
        return Response(TypeAdapter(Out).dump_json(Out(**FIELDS), by_alias=True))
    return Out(**FIELDS) if way == "record" else FIELDS | dict(scores=np.array([0.26]), other=1)
"""
COMPUTED = "    @computed_field\n    def size(self) -> int: return len(self.secret)"


@pytest.mark.parametrize(
    ("record", "more"), [("@dataclass(frozen=True)\nclass Out:", COMPUTED), ("class Out(TypedDict):", "")]
)
def test_the_serializers_of_a_plain_record_are_applied(load, record, more):
    imports = "import numpy as np; from starlette.responses import Response"
    worker = load(imports, SERIALIZED.format(record=record, more=more))
    expected = worker(way="pydantic")
    assert worker(way="record") == worker(way="dict") == expected
    (answer,) = worker.answers(tensors(way=("BYTES", [1], ["record"])))
    assert outputs(answer) == {name: np.ravel(value).tolist() for name, value in expected.items()}


def test_a_file_beside_a_field_with_a_serializer_is_still_a_file(load, tmp_path):
    (path := tmp_path / "a.txt").write_text("a")
    worker = load(
        "@dataclass\nclass Out: file: Path; price: Annotated[Decimal, PlainSerializer(float)]",
        f"def predict(n: int) -> Out: return Out(Path({str(path)!r}), Decimal(n))",
    )
    assert worker(1) == {"file": "data:text/plain;base64,YQ==", "price": 1.0}


def test_a_call_from_another_model_means_the_same_beside_a_body(load):
    worker = load(
        "def predict(text: str, day: date, price: Decimal, note: str | None = 'a'): return repr(locals())"
    )
    inputs = {"day": date(2030, 1, 31), "price": Decimal("1.10"), "note": None}
    (reply,) = worker.replies(Request("id", fields_of("a", inputs)))
    assert reply.body.decode() == repr({"text": "a"} | inputs)
