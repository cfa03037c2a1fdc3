"""The bodies and replies of the routes in `app/api/clients/`."""

from collections.abc import Callable
from typing import Any

from app.api.clients import cohere, tei
from app.api.clients.openai import audio, completions, embeddings
from app.api.openapi.documents import BINARY, object_of
from workers.description import Json

_EVENTS = {"text/event-stream": {"schema": {"type": "string"}}}
_TEXT = {kind: {"schema": {"type": "string"}} for kind in ("text/plain", "text/vtt")}


def operations(json: Callable[[Any], Json]) -> Json:
    """Each route's operation, under its method and path. `json` gives the content for a type."""

    def document(title: str, /, **fields: Any) -> Json:
        return json(object_of(title, **fields))

    def operation(errors: Json, takes: Json | None, description: str, gives: Json, **more: Any) -> Json:
        responses = {
            "200": {"description": description, "content": gives},
            "default": {"description": "An error, as this route's clients read it.", "content": errors},
        }
        return {"requestBody": takes and {"required": True, "content": takes}, "responses": responses, **more}

    openai = document("OpenAIError", error=Json)
    hugging_face = document("HuggingFaceError", error=str, error_type=str)
    completion = document("Completion", id=str, object=str, model=str, choices=list[Json], usage=Json)
    vectors = document("Embeddings", object=str, data=list[Json], model=str, usage=Json)
    info = document("ModelInfo", model_id=str, model_type=Json, version=str)
    recording = audio.TranscriptionRequest.model_json_schema()
    recording["properties"]["file"] = BINARY
    recording["required"].append("file")
    chat = (json(completions.ChatRequest), "The next message.", completion | _EVENTS)
    named = {"parameters": [{"name": "model", "in": "query", "schema": {"type": "string"}}]}
    return {
        "post /v1/chat/completions": operation(openai, *chat),
        "post /v1/completions": operation(
            openai, json(completions.CompletionRequest), "The new text.", completion | _EVENTS
        ),
        "post /v1/embeddings": operation(openai, json(embeddings.EmbeddingRequest), "The vectors.", vectors),
        "post /v1/audio/transcriptions": operation(
            openai,
            {"multipart/form-data": {"schema": recording}},
            "The transcript.",
            document("Transcription", text=str) | _TEXT | _EVENTS,
        ),
        "post /v1/rerank /v2/rerank": operation(
            document("CohereError", message=str),
            json(cohere.CohereRerankRequest),
            "The documents' scores, best first.",
            document("CohereRanking", id=str, results=list[Json], meta=Json),
        ),
        "post /embed": operation(
            hugging_face, json(tei.EmbedRequest), "The vectors.", json(list[list[float]]), **named
        ),
        "post /rerank": operation(
            hugging_face, json(tei.RerankRequest), "The texts' scores, best first.", json(list[Json]), **named
        ),
        "get /info": operation(hugging_face, None, "What the model is.", info, **named),
        "get /hf/{}/info": operation(hugging_face, None, "What the model is.", info),
        "get /health /hf/{}/health": operation(hugging_face, None, "Ready.", document("Status", status=str)),
        "post /hf/{}/v1/chat/completions": operation(hugging_face, *chat),
        "post /hf/{}": operation(
            hugging_face,
            json(Json) | {"application/octet-stream": {"schema": BINARY}},
            "The answer, in the shape that the model's task has at Hugging Face.",
            json(Any) | _EVENTS,
        ),
    }
