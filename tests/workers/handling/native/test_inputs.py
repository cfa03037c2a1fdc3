"""A request becomes a typed handler's arguments, or a 422 that names the field."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.faulty import error_of
from tests.support.server import wait_for

REPEAT = "def predict(text: str, times: int = 1): return [text, times]"
RECORDS = {
    "pydantic": "class In(BaseModel):\n    text: str\n    times: int = 1\n",
    "dataclass": "@dataclass\nclass In:\n    text: str\n    times: int = 1\n",
}
WAYS = [
    {"json": {"text": "é", "times": 2}},
    {"data": {"text": "é", "times": "2"}},
    {"files": {"text": (None, "é".encode()), "times": (None, b" 2\r\n")}},
    {"params": {"text": "é", "times": 2}},
    {"json": {"text": "é"}, "params": {"times": 2}},
    {"content": '\ufeff {"text": "é", "times": 2}'.encode()},
]


def picture(size=(8, 4), mode="RGB", form="PNG", **options):
    Image.new(mode, size).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_scalars_come_from_json_a_form_the_query_or_the_bare_body(typed, isolation):
    post = typed(REPEAT, isolation=isolation)
    bare = {"content": "é".encode(), "headers": {"content-type": "text/plain"}, "params": {"times": 2}}
    assert [post(**way).json() for way in [*WAYS, bare]] == [["é", 2]] * (len(WAYS) + 1)
    assert post(json="é").json() == ["é", 1]
    assert post(content=b'{"text": 1}', headers={"content-type": "text/plain"}).json() == ['{"text": 1}', 1]


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize(
    "function",
    [
        "def predict(item: In): return [item.text, item.times]",
        "def predict(batch: 'list[In]'): return [[item.text, item.times] for item in batch]",
    ],
)
def test_the_fields_of_a_record_come_the_same_ways(typed, record, function):
    post = typed(RECORDS[record] + function)
    assert [post(**way).json() for way in WAYS] == [["é", 2]] * len(WAYS)
    assert error_of(post(json={"times": "x"}), 422).startswith("text: Field required; times: Input should")
    assert error_of(post(content=b"{", headers={"content-type": "application/json"}), 422).startswith("body:")
    assert error_of(post(json=[1]), 422).startswith("body: Input should be")


def test_limits_choices_and_lists_are_checked(typed):
    post = typed("""
        class Tone(enum.Enum):
            LOW = 1

        def predict(k: Annotated[int, Field(le=5)], tags: list[str] = [], tone: Tone = Tone.LOW, on=False):
            return [k, tags, tone, on]
    """)
    assert post(params={"k": 5, "tags": ["a", "b"], "tone": 1, "on": "yes"}).json() == [
        5,
        ["a", "b"],
        1,
        True,
    ]
    assert error_of(post(json={"k": 6}), 422) == "k: Input should be less than or equal to 5"
    assert error_of(post(json={"k": 1, "tags": ["a", 2]}), 422) == "tags.1: Input should be a valid string"
    assert error_of(post(params={"k": [1, 2]}), 422) == "k: Input should be sent once, not 2 times"
    assert error_of(post(json={"k": 1, "tags": [0] * 500}), 422) == "tags.0: Input should be a valid string"
    assert error_of(post(json={"k": 1} | dict.fromkeys(map(str, range(50)))), 422).endswith("; and 40 more")
    assert post(json={}).json()["type"] != "InternalServerException"


def test_an_input_may_be_named_as_the_routes_name_a_body(typed):
    post = typed("def predict(data: str, body: int = 1): return [data, body]")
    both = {"data": "a", "body": 2}
    ways = [{"json": both}, {"data": both}, {"params": both}, {"json": {"data": "a"}, "params": {"body": 2}}]
    assert [post(**way).json() for way in ways] == [["a", 2]] * len(ways)


def test_a_field_that_a_browser_left_blank_is_absent_unless_it_is_text(typed):
    post = typed(
        "def predict(text: str, k: int = 3, image: Image.Image | None = None): return [text, k, image]"
    )
    assert post(files={"text": (None, b""), "k": (None, b""), "image": ("", b"")}).json() == ["", 3, None]


def test_json_means_the_same_to_a_strict_model_however_it_is_sent(typed):
    post = typed("""
        class In(BaseModel, strict=True):
            pair: tuple[int, int]
            text: str = ""
            more: list["In"] = []

        def predict(item: In): return item.pair
    """)
    for way in (
        {"json": {"pair": [1, 2]}},
        {"content": b'{"pair": [1, 2]}', "headers": {"content-type": "application/octet-stream"}},
    ):
        assert post(**way).json() == [1, 2]
    assert error_of(post(json={"pair": [1, "2"]}), 422) == "pair.1: Input should be a valid integer"
    for body in rb'{"pair": [1, 2], "text": "\ud800"}', b'{"more":[' * 450 + b"]}" * 450:
        assert len(error_of(post(content=body), 422)) < 200


def test_an_item_of_a_batch_is_one_file_under_any_name(typed):
    post = typed("def predict(batch: list[Image]): return [image.width for image in batch]")
    assert post(content=picture()).json() == post(files={"any": picture()}).json() == 8
    assert "one file" in error_of(post(files={"a": picture(), "b": picture()}), 422)


def test_an_image_comes_as_a_part_a_body_or_base64_and_is_upright_rgb(typed, isolation):
    source = "def predict(image: Image, size: int = 256): return [image.size, image.mode, size]"
    post, file = typed(source, isolation=isolation), picture(mode="LA")
    text = base64.b64encode(file).decode()
    for way in [
        {"files": {"image": file}, "data": {"size": 3}},
        {"files": {"data": file}, "params": {"size": 3}},
        {"content": file, "params": {"size": 3}},
        {"json": {"image": text, "size": 3}},
        {"json": {"image": f"data:image/png;base64,{text}", "size": 3}},
    ]:
        assert post(**way).json() == [[8, 4], "RGB", 3]
    (exif := Image.Exif())[0x0112] = 6
    assert post(content=picture(form="JPEG", exif=exif)).json()[0] == [4, 8]
    assert error_of(post(files={"image": b"text"}), 422).startswith("image: The input is not an image")
    assert error_of(post(data={"size": 3}), 422) == "image: Field required"


def test_uploads_keep_their_bytes_name_and_type(typed):
    post = typed("""
        def predict(files: list[Upload], extra: bytes = b""):
            return [[f.filename, f.content_type, f.data.hex()] for f in files] + [extra.hex()]
    """)
    files = [("files", ("a.json", b"{}", "application/json")), ("files", ("b", b"\xff", "x/y"))]
    answer = post(files=[*files, ("extra", (None, b"\xfe"))]).json()
    assert answer == [["a.json", "application/json", "7b7d"], ["b", "x/y", "ff"], "fe"]


def test_a_record_may_hold_files(typed):
    post = typed("""
        @dataclass
        class Page:
            scan: Image.Image
            note: Upload | None = None

        def predict(batch: list[Page]):
            return [[page.scan.width, page.note and page.note.data.decode()] for page in batch]
    """)
    assert post(files={"scan": picture(), "note": b"hi"}).json() == [8, "hi"]
    assert post(json={"scan": base64.b64encode(picture()).decode()}).json() == [8, None]
    assert error_of(post(json={"scan": "?"}), 422).startswith("scan: Input should be a file")


def test_arrays_come_as_json_or_npy(typed):
    post = typed("""
        import numpy as np
        from numpy.typing import NDArray

        def predict(*, x: np.ndarray, ids: NDArray[np.int8] | None = None):
            return [x.shape, str(x.dtype), ids]
    """)
    assert post(json=[[1.5, 2]]).json() == [[1, 2], "float64", None]
    assert post(content=npy(np.zeros((2, 3), "f2"))).json() == [[2, 3], "float16", None]
    assert post(files={"x": npy(np.zeros(1, "u1")), "ids": (None, b"[7]")}).json() == [[1], "uint8", [7]]
    huge = npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")
    for bad in [[1], [2, 3]], ["1"], None:
        assert error_of(post(json={"x": bad}), 422).startswith("x: Input should be")
    for file in huge, npy(np.array([{}])), npy(np.zeros((2**20, 0))):
        assert error_of(post(content=file), 422).startswith("x: Invalid .npy file")
    assert (
        error_of(post(json={"x": 1, "ids": [300]}), 422) == "ids: Input should hold only values of type int8"
    )


def test_a_tensor_has_torchs_dtype_and_no_gradients(typed):
    post = typed("""
        import torch
        weight = torch.ones(2, requires_grad=True)

        def predict(*, x: torch.Tensor) -> torch.Tensor:
            assert x.dtype == torch.float32 and not (x * weight).requires_grad
            return x * weight * 2
    """)
    assert post(json=[0.5, 1.0]).json() == [1, 2]
    reply = post(content=npy(np.ones(2, "f4")), headers={"accept": "application/x-npy"})
    assert np.load(io.BytesIO(reply.content)).tolist() == [2, 2]


def test_a_bad_request_is_answered_alone_while_its_batch_runs_once(typed, isolation, gate, tmp_path):
    post = typed(
        f"""
        class In(BaseModel):
            n: int

            @field_validator("n")
            @classmethod
            def known(cls, n):
                return {{1: 1, 2: 2}}[n]

        def predict(batch: list[In]):
            with open({str(tmp_path / "seen")!r}, "a") as seen:
                print(sorted(item.n for item in batch), file=seen)
            while Path({str(gate)!r}).exists():
                time.sleep(0.01)
            return [item.n for item in batch]
        """,
        isolation=isolation,
        batchSize=4,
        maxBatchDelay=60_000,
        strictBatchDelay=True,
    )
    gate.touch()
    with ThreadPoolExecutor(4) as pool:
        one, bad, crash, two = (pool.submit(post, json={"n": n}) for n in (1, "x", 3, 2))
        assert error_of(bad.result(), 422).startswith("n: Input should be a valid integer")
        assert "KeyError" in error_of(crash.result(), 503)
        wait_for((tmp_path / "seen").exists)
        gate.unlink()
        assert [one.result().json(), two.result().json()] == [1, 2]
    assert (tmp_path / "seen").read_text() == "[1, 2]\n"


@pytest.mark.parametrize(
    "function",
    [
        "def predict(text: str, request): return [request.id, request.headers['X-USER']]",
        "def predict(batch, requests): return [[each.id, each.headers['X-USER']] for each in requests]",
        "def predict(who: relight.Request): return [who.id, who.headers.get('x-user')]",
    ],
)
def test_the_request_has_its_id_and_headers(typed, function):
    reply = typed(function)(json="", headers={"x-user": "ada"})
    assert reply.json() == [reply.headers["x-request-id"], "ada"]
