"""A seeded property: whatever the type and the encoding, a handler gets the value that was sent, and its
client gets the value that was returned. Pydantic writes what is sent, and reads what comes back.
"""

import json
from decimal import Decimal
from random import Random
from typing import Any

import httpx
import numpy as np
import orjson
import pytest
import tritonclient.grpc
import tritonclient.http
from pydantic import BaseModel, TypeAdapter
from tritonclient.utils import triton_to_np_dtype

from tests.app.api.grpc.support import GrpcServer
from tests.workers.handling.native.samples import SAMPLES, SCALARS, shown
from tests.workers.handling.native.support import sent
from workers.messages import Reply

SOURCE = """
import pydantic
from typing_extensions import TypedDict
from tests.workers.handling.native.samples import SAMPLES, shown

T = SAMPLES[{sample!r}].annotation
Value = Annotated[T, Field({alias})]
config = pydantic.ConfigDict(strict={strict}, arbitrary_types_allowed=True)

{record}Out{bases}:
    the_value: Annotated[T, Field(serialization_alias="sentBack")]
    seen: str

def answer(value):
    return {{"the_value": value, "seen": shown(value)}}
"""
# Each input has a default, so a value that is dropped is answered with a 200, and with the wrong text.
HOLDERS = [
    "def predict(*, k: int = 0, the_value: Value = 'default', {file}) -> Out: return answer(the_value)",
    "class In(BaseModel):\n model_config = config\n the_value: Value = 'default'\n {file}\n"
    "def predict(item: In) -> Out: return answer(item.the_value)",
    "@pydantic.with_config(config)\n@dataclass\nclass In:\n the_value: Value = 'default'\n {file}\n"
    "def predict(batch: list[In]) -> list[Out]: return [answer(each.the_value) for each in batch]",
    "@pydantic.with_config(config)\nclass In(TypedDict, total=False):\n the_value: Value\n {file}\n"
    "def predict(item: In) -> Out: return answer(item.get('the_value', 'default'))",
]
ALIASES = {
    "": "the_value",
    "alias='theValue'": "theValue",
    "validation_alias=pydantic.AliasChoices(pydantic.AliasPath('in', 0), 'v', 'w')": "v",
}
RECORDS = [("class ", "(BaseModel)"), ("@dataclass\nclass ", ""), ("class ", "(TypedDict)")]


class Handler:
    """One sample's type, in a signature drawn by chance."""

    def __init__(self, sample):
        self.random = random = Random(sample)
        self.sample, (alias, self.input) = SAMPLES[sample], random.choice(list(ALIASES.items()))
        record, bases = random.choice(RECORDS)
        source = SOURCE.format(
            sample=sample, alias=alias, strict=random.random() < 0.5, record=record, bases=bases
        )
        self.source = source + random.choice(HOLDERS).format(file=random.choice(["", "file: Upload = None"]))
        self.adapter = TypeAdapter(self.sample.annotation)

    def check(self, model, encodings, count):
        for value in (self.sample.make(self.random) for _ in range(count)):
            for encoding in encodings:
                if (reply := encoding(self, model, value)) is not NotImplemented:
                    assert reply["seen"] == shown(value), encoding.__name__
                    assert self._is_sent_back(reply["sentBack"], value), (encoding.__name__, reply)

    def document(self, value):
        return self.adapter.dump_python(value, mode="json", by_alias=True)

    def texts(self, value):
        """A list is the same field several times, or else JSON. None if text cannot carry the value."""
        document = self.document(value)
        if isinstance(document, list):
            texts = list(map(text_of, document))
            may_repeat = len(texts) > 1 or (texts and not texts[0].startswith("["))
            return texts if may_repeat and self.random.random() < 0.7 else [json.dumps(document)]
        takes_text = (
            self.sample is SAMPLES["optional of str"] or self.sample is SAMPLES["optional list of str"]
        )
        return None if takes_text and not value else [text_of(document)]

    def _is_sent_back(self, found, value):
        if not isinstance(found, np.ndarray):
            return shown(self.adapter.validate_json(json.dumps(found))) == shown(value)
        read = self.adapter.validate_json(json.dumps(document_in(found, like=self.document(value))))
        # Numbers of several types share one datatype.
        return shown(read) == shown(value) if found.dtype == object else read == value


def text_of(document):
    return document if isinstance(document, str) else json.dumps(document)


def document_in(tensor, like):
    """In a BYTES tensor, a string is itself and any other value is JSON."""
    if tensor.dtype == object:
        texts = [each.decode() if isinstance(each, bytes) else each for each in tensor.flat]
        pairs = zip(texts, elements_of(like).flat, strict=True)
        read = [text if isinstance(model, str) else json.loads(text) for text, model in pairs]
        tensor = np.array(read, object).reshape(tensor.shape)
    return tensor.tolist() if isinstance(like, list) else tensor.item()


def elements_of(document):
    return np.array(document if isinstance(document, list) else [document], object)


def with_numbers(value):
    """JSON in which decimals are bare numbers, as Java and Postgres write them."""
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value))
    if isinstance(value, BaseModel):
        return {type(value).model_fields[name].alias or name: with_numbers(each) for name, each in value}
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(with_numbers, value))
    return orjson.Fragment(TypeAdapter(Any).dump_json(value))


# The encodings. Each gives the reply's fields, or NotImplemented for a value that it cannot carry.


def as_json(handler, model, value):
    return model.post("/predictions/{}", json={handler.input: handler.document(value)}).json()


def as_json_with_numbers(handler, model, value):
    body = orjson.dumps({handler.input: with_numbers(value)})
    return model.post("/predictions/{}", content=body, headers={"content-type": "application/json"}).json()


def as_instance(handler, model, value):
    body = orjson.dumps({"instances": [{handler.input: with_numbers(value)}]})
    return model.post("/v1/models/{}:predict", content=body).json()["predictions"][0]


def as_query(handler, model, value):
    texts = handler.texts(value)
    return model.post("/predictions/{}", params={handler.input: texts}).json() if texts else NotImplemented


def as_form(handler, model, value):
    texts = handler.texts(value)
    return model.post("/predictions/{}", data={handler.input: texts}).json() if texts else NotImplemented


def as_multipart(handler, model, value):
    parts = [(handler.input, (None, text.encode())) for text in handler.texts(value) or ()]
    return model.post("/predictions/{}", files=parts).json() if parts else NotImplemented


def as_grpc(handler, model, value):
    if not handler.texts(value):
        return NotImplemented
    return json.loads(model.server.ask(model.name, **{handler.input: text_of(handler.document(value))}))


def tensor_for(handler, model, value, library, **options):
    """As the model's metadata asks, or as text where that datatype cannot hold the value."""
    port = next(each for each in model.metadata["inputs"] if each["name"] == handler.input)
    elements, datatype = elements_of(handler.document(value)), port["datatype"]
    try:
        array = elements.astype(triton_to_np_dtype(datatype))
        fits = datatype != "BYTES" and shown(array.tolist()) == shown(elements.tolist())
    except (TypeError, OverflowError):
        fits = False
    if not fits:
        array, datatype = np.vectorize(lambda each: text_of(each).encode(), [object])(elements), "BYTES"
    return library.InferInput(handler.input, list(array.shape), datatype).set_data_from_numpy(
        array, **options
    )


def outputs_of(model, result):
    outputs = {each["name"]: result.as_numpy(each["name"]) for each in model.metadata["outputs"]}
    (seen,) = outputs["seen"]
    return outputs | {"seen": seen.decode() if isinstance(seen, bytes) else seen}


def as_tensors(handler, model, value, binary=False):
    if value is None and not handler.texts(value):
        return NotImplemented
    client = tritonclient.http.InferenceServerClient
    asked = [tritonclient.http.InferRequestedOutput(name, binary) for name in ("sentBack", "seen")]
    tensor = tensor_for(handler, model, value, tritonclient.http, binary_data=binary)
    body, length = client.generate_request_body([tensor], asked)
    header = "inference-header-content-length"
    reply = model.post("/v2/models/{}/infer", content=body, headers={header: str(length)} if length else {})
    length = reply.headers.get(header)
    return outputs_of(model, client.parse_response_body(reply.content, header_length=length and int(length)))


def as_binary_tensors(handler, model, value):
    return as_tensors(handler, model, value, binary=True)


def as_grpc_tensors(handler, model, value):
    if value is None and not handler.texts(value):
        return NotImplemented
    with tritonclient.grpc.InferenceServerClient(model.server.target) as client:
        return outputs_of(
            model, client.infer(model.name, [tensor_for(handler, model, value, tritonclient.grpc)])
        )


OVER_HTTP = [
    *(as_json, as_json_with_numbers, as_instance, as_query, as_form, as_multipart),
    *(as_tensors, as_binary_tensors),
]


class Served:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.metadata = server.client.get(f"/v2/models/{name}").json()

    def post(self, path, **request):
        reply = self.server.client.post(path.format(self.name), **request)
        assert reply.status_code == 200, reply.text
        return reply


class Serverless:
    """httpx still encodes each request, and the server's own parsers cut it into fields."""

    def __init__(self, worker):
        self.worker, self.metadata = worker, worker.entry.describe().tensors

    def post(self, path, **request):
        (reply,) = self.worker.replies(sent(path, **request))
        assert isinstance(reply, Reply), (reply.message, request)
        return httpx.Response(200, content=reply.body, headers=reply.headers)


@pytest.fixture(scope="module")
def server():
    with GrpcServer() as running:
        yield running


# Every scalar and a third of the collections are tried in each run, and the rest among the slow tests.
@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(name, marks=[] if name in SCALARS or index % 3 == 0 else pytest.mark.slow)
        for index, name in enumerate(SAMPLES)
    ],
)
def test_a_value_means_the_same_in_every_encoding(load, sample):
    handler = Handler(sample)
    handler.check(Serverless(load(handler.source)), OVER_HTTP, count=6)


@pytest.mark.parametrize("sample", ["decimal", "set of level", "pair of datetime", "list of str", "price"])
def test_so_it_does_from_real_clients_to_a_real_server(server, typed, sample):
    handler = Handler(sample)
    handler.check(Served(server, typed(handler.source).name), [*OVER_HTTP, as_grpc, as_grpc_tensors], count=2)
