"""What the routes cannot say about themselves: their query parameters, bodies and replies."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from app.api.clients import cohere, openai, openai_audio, openai_requests, tei
from app.api.failures import Search
from app.api.openapi import documents
from app.api.openapi.documents import BINARY, object_of
from app.api.workflows import WorkflowRegistration
from app.config.split import Split
from app.failures.stored import Kind, Role
from app.jobs.service import MAX_WAIT_S, Listing, Wait
from app.service.management import Inquiry, Page, Registration, Removal, Scaling
from workers.description import Json
from workers.hub.forms import Text

ERROR = {"$ref": "#/components/responses/Error"}
_ANYTHING: Json = {"*/*": {}}
_TEXT = {"schema": {"type": "string"}}
_RAW = {"application/octet-stream": {"schema": BINARY}}
_EVENTS = {"text/event-stream": _TEXT}
_ANY_BODY = {
    "description": "What the model's handler expects.",
    "content": {
        "application/json": {"schema": {}},
        "text/plain": _TEXT,
        **_RAW,
        "multipart/form-data": {"schema": {"type": "object", "additionalProperties": BINARY}},
        "application/x-www-form-urlencoded": {"schema": {"type": "object"}},
    },
}
_PRIORITY = "With `low`, online requests go first. Any other value has no effect."
_NOTES = {
    "url": "An archive in the store, or a URL that allowed_urls permits. Required, here or in the body.",
    "limit": "From 1 to 100; any other number means 100.",
    "max_batch_delay": "Milliseconds.",
    "max_worker": "At least min_worker; by default the same.",
    "wait": f"Seconds to wait for the job to end; at most {MAX_WAIT_S}.",
    "Prefer": "With respond-async, the request is stored as a job, and the answer is a 202.",
    "Idempotency-Key": "For a job: a retry with the same key gives the same job.",
    "X-Webhook-URL": "For a job: where to announce its end, if webhook_urls allows.",
    "q": "Text to look for, in any case. It needs the management key.",
    "request_id": "The server's id for a request, or the client's X-Request-ID.",
    "synchronous": "Wait for the workers.",
    **dict.fromkeys(["number_gpu", "timeout"], "Has no effect, as in TorchServe."),
    "customized": "Ask the handler to describe itself.",
    **dict.fromkeys(["response_timeout", "startup_timeout"], "Seconds; 0 leaves it to the model."),
}


class StoredFailure(documents.Failure):
    """A failure with its repeats. `time` and the text are those of the latest."""

    id: str
    kind: Kind  # type: ignore[assignment]
    first_time: datetime
    count: int
    model_name: str | None = None
    model_version: str | None = None
    request_id: str | None = None
    request_ids: list[str]
    role: Role | None = None
    kept_requests: int
    not_kept: str | None = None
    client_request_ids: list[str] | None = None
    versions: dict[str, str] | None = None
    source: str | None = None
    code_digest: str | None = None


class _NoNulls(GenerateJsonSchema):
    """In our documents and queries, a field without a value is left out, and is never null."""

    def nullable_schema(self, schema: Any) -> Json:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Json:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _parameter(name: str, schema: Json, place: str = "query", *, required: bool = False) -> Json:
    notes = {"description": _NOTES[name]} if name in _NOTES else {}
    return {"name": name, "in": place, "required": required, "schema": schema, **notes}


def _fields(arguments: type[BaseModel]) -> Json:
    fields = arguments.model_json_schema(schema_generator=_NoNulls)["properties"]
    return {name: field for name, field in fields.items() if name != "s3_sse_kms"}  # It is only refused.


def _query(arguments: type[BaseModel]) -> list[Json]:
    return [_parameter(name, schema) for name, schema in _fields(arguments).items()]


def _query_or_body(arguments: type[BaseModel]) -> Json:
    content = {"application/json": {"schema": {"type": "object", "properties": _fields(arguments)}}}
    body = {"description": "The same parameters, which must agree with the query's.", "content": content}
    return {"parameters": _query(arguments), "requestBody": body}


def _gives(description: str, content: Json, others: dict[str, str] | None = None, **more: Any) -> Json:
    """An operation that answers 200 with this content, and the same with the statuses in `others`."""
    statuses = {"200": description, **(others or {})}
    responses = {status: {"description": text, "content": content} for status, text in statuses.items()}
    return {**more, "responses": responses | more.get("responses", {})}


@functools.cache
def load_details() -> Json:
    """Paths are written without their parameters' names. `any` stands for every method not listed."""
    schemas: Json = {}

    def json(kind: Any) -> Json:
        template = "#/components/schemas/{model}"
        found, shared = TypeAdapter.json_schemas(
            [("", "validation", TypeAdapter(kind))], ref_template=template, schema_generator=_NoNulls
        )
        schemas.update(shared.get("$defs", {}))
        return {"application/json": {"schema": found["", "validation"]}}

    status, readiness = json(object_of("Status", status=str)), json(object_of("Readiness", ready=bool))
    pending = {"202": "Workers are starting or stopping."}
    ready = _gives("Ready.", readiness, {"503": "Not ready."})
    openapi = _gives("An OpenAPI document.", json(object_of("OpenAPI", openapi=str, info=Json, paths=Json)))
    chosen = {"default": "An error, or a status that the handler chose."}
    failures = {"503": "The handler failed, the queue is full, or there is no worker.", "504": "Timed out."}
    prediction = _gives("The result, in chunks if it streams.", _ANYTHING, failures | chosen)
    priority = _parameter("X-Priority", {"type": "string", "description": _PRIORITY}, "header")
    prediction |= {"requestBody": _ANY_BODY, "parameters": [priority]}
    tensors, ports = list[documents.Tensor], list[documents.TensorMetadata]
    inferred = object_of("InferenceResponse", id=str, model_name=str, model_version=str, outputs=tensors)
    infer = _gives(
        "The outputs, or whatever a handler with a format of its own returned.",
        json(inferred | Any) | _ANYTHING,
        chosen,
        parameters=[_parameter("Inference-Header-Content-Length", {"type": "integer"}, "header"), priority],
        requestBody={"content": json(documents.InferenceRequest) | _RAW},
        responses={"400": ERROR},
    )
    metadata = object_of(
        "ModelMetadata", name=str, versions=list[str], platform=str, inputs=ports, outputs=ports
    )
    server = object_of("ServerMetadata", name=str, version=str, extensions=list[str])
    transform = object_of(
        "Transform", MaxConcurrentTransforms=int, BatchStrategy=Literal["MULTI_RECORD"], MaxPayloadInMB=int
    )
    failed = object_of("FailureList", failures=list[StoredFailure], total=int, server=Json)
    searched = [
        each | {"description": "How many to give."} if each["name"] == "limit" else each
        for each in _query(Search)
    ]
    kind = _parameter("type", {"type": "string", "enum": ["inference", "management"]}, required=True)
    names = _parameter("name[]", {"type": "array", "items": {"type": "string"}})
    selected = _parameter("model", {"type": "string", "description": "Whose failures, as name/version."})
    model, versions = "/models/{} /models/{}/{}", json(list[documents.Model])
    listed = json(object_of("ModelNames", models=list[str], object=str, data=list[Json]))
    split = _gives("The split as it is now.", json(Split))
    job, wait = json(documents.Job), _query(Wait)
    job_headers = "Prefer", "Idempotency-Key", "X-Webhook-URL"
    filters = [
        {name: value for name, value in each.items() if name != "description"} for each in _query(Listing)
    ]
    table = {
        **_client_operations(json),
        "get /openapi.json /api-description": openapi,
        "options / /predictions/{} /predictions/{}/{} /models/{}": openapi,
        "any /ping /livez /readyz": _gives("All is well.", json(Json), {"5XX": "Something is not."}),
        "any /predictions/{} /predictions/{}/{} /predictions/{}/{}/{} /wfpredict/{}": prediction,
        "any /explanations/{} /explanations/{}/{} /v1/models/{}:predict /v1/models/{}:explain": prediction,
        "any /models/{}/invoke /{}/predict /{}/{}/predict /console/predictions/{}/{}": prediction,
        "any /invocations": {**prediction, "parameters": [_parameter("model_name", {"type": "string"})]},
        "get /execution-parameters": _gives("Settings for a batch transform job.", json(transform)),
        "get /v1/models": _gives("Every model's name.", listed),
        "get /v1/models/{}": _gives("Whether it is ready.", readiness),
        "get /": _gives("Alive.", json(Json), {"5XX": "Not alive."}),
        "get /v2": _gives("The server's metadata.", json(server)),
        "get /v2/health/live": _gives("Live.", json(object_of("Liveness", live=bool)), {"503": "Not live."}),
        "get /v2/health/ready /v2/models/{}/ready /v2/models/{}/versions/{}/ready": ready,
        "get /v2/models/{} /v2/models/{}/versions/{}": _gives("The model's metadata.", json(metadata)),
        "any /v2/models/{}/infer /v2/models/{}/versions/{}/infer": infer,
        "any /v2/models/{}/explain /v2/models/{}/versions/{}/explain": infer,
        "get /models": _gives("One page of models.", json(documents.ModelList), parameters=_query(Page)),
        "post /models": _gives("Done.", status, pending, **_query_or_body(Registration)),
        f"get {model}": _gives("One entry for each version.", versions, parameters=_query(Inquiry)),
        f"put {model}": _gives("Done.", status, pending, parameters=_query(Scaling)),
        f"delete {model}": _gives("Unregistered.", status, parameters=_query(Removal)),
        "delete /workflows/{}": _gives("Unregistered.", status),
        "put /models/{}/{}/set-default": _gives("Done.", status),
        "any /traffic/{}": split,
        "get /traffic/{}": _gives("The split, with its counts, comparison and rollbacks.", json(Json)),
        "put /traffic/{}": {**split, "requestBody": {"content": json(Split)}},
        "get /failures": _gives("The latest first.", json(failed), parameters=searched),
        "get /failures/{}": _gives("The failure.", json(StoredFailure)),
        "get /jobs": _gives("One page.", json(documents.JobList), parameters=filters),
        "get /jobs/{}": _gives("The job.", job, parameters=wait),
        "delete /jobs/{}": _gives("The job, which has been cancelled or removed.", job),
        "get /jobs/{}/result": _gives("The job's reply.", _ANYTHING, chosen, parameters=wait),
        "get /workflows": _gives("One page.", json(documents.WorkflowList), parameters=_query(Page)),
        "post /workflows": _gives("Every node is ready.", status, **_query_or_body(WorkflowRegistration)),
        "get /workflows/{}": _gives("A list of one.", json(list[documents.Workflow])),
        "get /console /docs": _gives("The page.", {"text/html": _TEXT}),
        "get /console/assets/{} /docs/assets/{}": _gives("A script, a style sheet or an icon.", _ANYTHING),
        "get /console/state": _gives("Its fields may change.", json(Json), parameters=[selected]),
        "get /token": _gives("The new key is in the key file.", {}, parameters=[kind]),
        "get /metrics": _gives("Prometheus's text format.", {"text/plain": _TEXT}, parameters=[names]),
    }
    paths: dict[str, Json] = {}
    for key, operation in table.items():
        method, *shapes = key.split()
        for shape in shapes:
            paths.setdefault(shape, {})[method] = operation
    bearer = "The inference key or the management key; for /token, the API key."
    return {
        "paths": paths,
        "as_job": {
            "parameters": [_parameter(name, {"type": "string"}, "header") for name in job_headers],
            "responses": {"202": {"description": "A job, which the Location header names.", "content": job}},
        },
        "generic": _gives("Success.", _ANYTHING, {"default": "An error."}, requestBody=_ANY_BODY),
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": bearer}},
            "responses": {"Error": {"description": "An error.", "content": json(documents.Error)}},
            "schemas": schemas,
        },
    }


def _client_operations(json: Callable[[Any], Json]) -> Json:
    """Those of `app/api/clients/`, under their methods and paths. `json` gives the content for a type."""

    def document(title: str, /, **fields: Any) -> Json:
        return json(object_of(title, **fields))

    def operation(errors: Json, takes: Json | None, description: str, gives: Json) -> Json:
        responses = {
            "200": {"description": description, "content": gives},
            "default": {"description": "An error, as this route's clients read it.", "content": errors},
        }
        return {"requestBody": takes and {"required": True, "content": takes}, "responses": responses}

    def on_recording(form: type[BaseModel]) -> Json:
        schema = form.model_json_schema()
        schema["properties"]["file"] = BINARY
        schema.setdefault("required", []).append("file")
        gives = document("Transcription", text=str) | {"text/plain": _TEXT, "text/vtt": _TEXT} | _EVENTS
        return operation(as_openai, {"multipart/form-data": {"schema": schema}}, "The text.", gives)

    as_openai = document("OpenAIError", error=Json)
    hugging_face = document("HuggingFaceError", error=str, error_type=str)
    completion = document("Completion", id=str, object=str, model=str, choices=list[Json], usage=Json)
    vectors = document("Embeddings", object=str, data=list[Json], model=str, usage=Json)
    info = document("ModelInfo", model_id=str, model_type=Json, version=str)
    ranking = object_of("CohereRanking", id=str, results=list[Json], meta=Json, model=str, usage=Json)
    sentences = object_of("Sentences", source_sentence=Text, sentences=list[Text])
    chat = (json(openai_requests.ChatRequest), "The next message.", completion | _EVENTS)
    prompt = (json(openai_requests.CompletionRequest), "The new text.", completion | _EVENTS)
    any_task = (json(Json) | _RAW, "The answer, in its task's shape at Hugging Face.", json(Any) | _EVENTS)
    choosing_a_model = {
        "post /v1/chat/completions": operation(as_openai, *chat),
        "post /v1/completions": operation(as_openai, *prompt),
        "post /v1/embeddings /embeddings": operation(
            as_openai, json(openai.EmbeddingRequest), "The vectors.", vectors
        ),
        "post /v1/audio/transcriptions": on_recording(openai_audio.TranscriptionRequest),
        "post /v1/audio/translations": on_recording(openai_audio.TranslationRequest),
        "post /v1/rerank /v2/rerank": operation(
            document("CohereError", message=str),
            json(cohere.CohereRerankRequest),
            "The documents' scores, best first.",
            json(ranking),
        ),
        "post /embed": operation(
            hugging_face, json(tei.EmbedRequest), "The vectors.", json(list[list[float]])
        ),
        "post /rerank": operation(
            hugging_face,
            json(tei.RerankRequest | cohere.CohereRerankRequest),
            "The scores, best first.",
            json(list[Json] | ranking),
        ),
        "post /predict": operation(
            hugging_face, json(tei.PredictRequest), "The labels.", json(list[Json] | list[list[Json]])
        ),
        "post /similarity": operation(
            hugging_face, document("Comparison", inputs=sentences), "The cosines.", json(list[float])
        ),
        "post /": operation(hugging_face, *any_task),
        "get /info": operation(hugging_face, None, "What the model is.", info),
    }
    named = {"parameters": [_parameter("model", {"type": "string"})]}
    refusal = {"default": {"description": "It is not served.", "content": hugging_face}}
    return {
        **{key: each | named for key, each in choosing_a_model.items()},
        f"post {' '.join(tei.UNSERVED)}": {"responses": refusal},
        "get /hf/{}/info": operation(hugging_face, None, "What the model is.", info),
        "get /health /hf/{}/health": operation(hugging_face, None, "Ready.", document("Status", status=str)),
        "post /hf/{}/v1/chat/completions": operation(hugging_face, *chat),
        "post /hf/{}": operation(hugging_face, *any_task),
    }
