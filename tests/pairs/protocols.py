"""The ways to ask a model. Each gives a text, a vector, or a score for each document or label."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import tritonclient.grpc as triton

from tests.app.api.grpc.support import NO_PROXY, GrpcServer, prediction
from tests.pairs.axes import CLASSIFICATION, EMBEDDINGS, GENERATION, RERANKING, SPEECH, Protocol
from tests.pairs.handlers.answers import DOCUMENTS
from tests.support.server import TIMEOUT_S

PROTOCOLS = []


@dataclass
class Client:
    model: str
    task: str
    input: str  # The name of the model's first input.
    send: Callable  # Like `httpx.post`, given a path.
    server: GrpcServer | None = None
    is_the_only_one: bool = False  # The server has no other model for the task.
    gets_steps: bool = False  # The model has continuous batching.
    is_engine: bool = False  # Whatever the protocol, the model's bodies are those of OpenAI's API.
    sequence: str = ""
    ends_sequence: bool = False
    priority: dict = field(default_factory=dict)  # The header, if it sends one.

    @property
    def headers(self):
        headers = self.priority | ({"ts_request_sequence_id": self.sequence} if self.sequence else {})
        return headers | ({"ts_request_sequence_end": "true"} if self.ends_sequence else {})

    def post(self, path, document=None, **form):
        response = self.send(path, json=document, headers=self.headers, **form)
        assert response.status_code == 200, f"{path} gave {response.status_code}: {response.text}"
        return response

    def decode(self, body):
        if self.is_engine:
            return json.loads(body)["choices"][0]["text"]
        return json.loads(body) if self.task == EMBEDDINGS else body.decode()


def protocol(**options):
    def declare(ask):
        PROTOCOLS.append(Protocol(ask.__name__, ask, **options))
        return PROTOCOLS[-1]

    return declare


def one_of(question, *routes):
    """Routes that share their way to the model take turns, since rows for each would show nothing more."""
    return routes[zlib.crc32(question.encode()) % len(routes)]


@protocol()
def predictions(client, question):
    return client.decode(client.post(f"/predictions/{client.model}", {client.input: question}).content)


@protocol()
def sagemaker(client, question):
    response = client.post(f"/invocations?model_name={client.model}", {client.input: question})
    return client.decode(response.content)


@protocol()
def kserve_v1(client, question):
    response = client.post(f"/v1/models/{client.model}:predict", {"instances": [{client.input: question}]})
    (answer,) = response.json()["predictions"]
    return answer


@protocol()
def kserve_v2(client, question):
    tensor = {"name": client.input, "datatype": "BYTES", "shape": [1], "data": [question]}
    (output,) = client.post(f"/v2/models/{client.model}/infer", {"inputs": [tensor]}).json()["outputs"]
    return output["data"] if client.task == EMBEDDINGS else "".join(output["data"])


@protocol()
def kserve_v2_grpc(client, question):
    tensor = triton.InferInput(client.input, [1], "BYTES")
    tensor.set_data_from_numpy(np.array([question.encode()], object))
    sequence = {"sequence_id": client.sequence, "sequence_end": client.ends_sequence}
    with triton.InferenceServerClient(client.server.target, channel_args=NO_PROXY) as stub:
        if client.gets_steps:
            return _infer_in_pieces(stub, client.priority, client.model, [tensor], **sequence)
        result = stub.infer(
            client.model, [tensor], client_timeout=TIMEOUT_S, headers=client.priority, **sequence
        )
    output = result.as_numpy("output_0").ravel()
    return output.tolist() if client.task == EMBEDDINGS else b"".join(output).decode()


def _infer_in_pieces(stub, headers, *args, **options):
    """Joined, the pieces are the JSON that the handler wrote."""
    pieces = []
    stub.start_stream(lambda result, error: pieces.append(result or str(error)), TIMEOUT_S, headers)
    stub.async_stream_infer(*args, **options)
    stub.stop_stream()  # It waits for the last piece.
    assert not [piece for piece in pieces if isinstance(piece, str)]
    (output,) = json.loads(b"".join(piece.as_numpy("output_0")[0] for piece in pieces))["outputs"]
    return "".join(output["data"])


@protocol()
def torchserve_grpc(client, question):
    body = json.dumps({client.input: question})
    request = prediction(client.model, sequence=client.sequence or None, data=body)
    metadata = list(client.headers.items())
    pieces = client.server.inference.StreamPredictions(request, metadata=metadata, timeout=TIMEOUT_S)
    return client.decode(b"".join(piece.prediction for piece in pieces))


@protocol(tasks=(GENERATION,))
def openai_completions(client, question):
    response = client.post("/v1/completions", {"model": client.model, "prompt": question, "stream": True})
    *events, last = (line.removeprefix("data: ") for line in response.text.splitlines() if line)
    assert last == "[DONE]", response.text
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


@protocol(tasks=(EMBEDDINGS,))
def openai_embeddings(client, question):
    path = one_of(question, "/v1/embeddings", "/embeddings")
    (found,) = client.post(path, {"model": client.model, "input": question}).json()["data"]
    return found["embedding"]


@protocol(tasks=(SPEECH,), slow=True)
def openai_audio(client, question):
    path = one_of(question, "/v1/audio/transcriptions", "/v1/audio/translations")
    return client.post(path, data={"model": client.model}, files={"file": question}).json()["text"]


@protocol(tasks=(RERANKING,))
def cohere(client, question):
    path, asked = one_of(question, "/v2/rerank", "/rerank", "/"), {"model": client.model, "query": question}
    results = client.post(path, asked | {"documents": DOCUMENTS}).json()["results"]
    scores = {each["index"]: each["relevance_score"] for each in results}
    return [scores[index] for index in range(len(DOCUMENTS))]


@protocol(tasks=(EMBEDDINGS,))
def tei(client, question):
    """TEI's own clients name no model, so this one does only if it must."""
    named = one_of(question, "/embed", "/") + f"?model={client.model}"
    path = "/embed" if client.is_the_only_one else named
    (vector,) = client.post(path, {"inputs": question}).json()
    return vector


@protocol(tasks=(CLASSIFICATION,), slow=True)
def tei_predict(client, question):
    labels = client.post("/predict", {"model": client.model, "inputs": question}).json()
    return {each["label"]: each["score"] for each in labels}


@protocol(tasks=(GENERATION, EMBEDDINGS))
def huggingface(client, question):
    answer = client.post(f"/hf/{client.model}", {"inputs": question}).json()
    return answer if client.task == EMBEDDINGS else answer[0]["generated_text"]


@protocol()
def workflow(client, question):
    """The model is the workflow's one node."""
    name = client.model.partition("__")[0]
    return client.decode(client.post(f"/wfpredict/{name}", {client.input: question}).content)


@protocol()
def another_model(client, question):
    asked = {"model": client.model, "body": {client.input: question}}
    return client.decode(client.post("/predictions/relay", asked).content)


OVER_GRPC = [kserve_v2_grpc, torchserve_grpc]
KSERVE = [kserve_v1, kserve_v2, kserve_v2_grpc]
