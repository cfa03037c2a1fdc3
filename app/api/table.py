"""Every route, with the listener that it answers on and the key that it needs, in the order of matching."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from app.api import console, failures, health, inference, jobs, management, oip, openapi, platforms, workflows
from app.api.clients import cohere, huggingface, openai, openai_audio, openai_generation, tei
from app.api.clients.endpoint import with_body
from app.config.listen import Surface
from app.http.bodies import read_body, read_fields
from app.http.routing import Endpoint
from app.service.access import Access


def _route(
    methods: str, path: str, handler: Callable[[Request], Awaitable[Response]], **options: Any
) -> Endpoint:
    return Endpoint(path, handler, methods=methods.split(), **options)


_use = partial(_route, surface=Surface.INFERENCE, access=Access.PREDICT)
_predict = partial(_use, as_job=jobs.submit)
_jobs = partial(_route, surface=Surface.INFERENCE | Surface.MANAGEMENT, access=Access.JOBS)
_read = partial(_route, surface=Surface.MANAGEMENT, access=Access.READ)
_change = partial(_route, surface=Surface.MANAGEMENT, access=Access.CHANGE)
_open = partial(_route, access=Access.OPEN)
_openai = partial(_predict, error_format=openai.error_document)
_cohere = partial(_predict, error_format=cohere.error_document)
_tei = partial(_predict, error_format=tei.error_document)
_hugging_face = partial(_predict, error_format=huggingface.error_document)

_ANY = "GET POST PUT PATCH DELETE"  # TorchServe predicts on any.
_UPLOAD = "POST PUT"  # `curl -T` is a PUT.
_APIS, _EVERYWHERE = Surface.INFERENCE | Surface.MANAGEMENT, ~Surface(0)
_NAME, _VERSION = "{model_name}", "{model_name}/{model_version}"
_V2 = f"/v2/models/{_NAME}", f"/v2/models/{_NAME}/versions/{{model_version}}"
_HF = "/hf/{model_name:path}"  # A name on the hub holds a slash.

ROUTES: list[Endpoint] = [
    # These are first, since each route ahead of them would cost every prediction a match.
    _predict(_ANY, f"/predictions/{_NAME}", inference.predict),
    _predict(_ANY, f"/predictions/{_VERSION}", inference.predict),
    _predict(_ANY, f"/predictions/{_VERSION}/{{url_path:path}}", inference.predict),
    _predict(_ANY, f"/explanations/{_NAME}", inference.explain),
    _predict(_ANY, f"/explanations/{_VERSION}", inference.explain),
    _use("GET POST", "/ping", health.ping, access=Access.PING),
    _open("GET", "/", health.root, surface=Surface.INFERENCE),
    _open("GET", "/livez", health.livez, surface=_EVERYWHERE),
    _open("GET", "/readyz", health.readyz, surface=_EVERYWHERE),
    *(_predict(_UPLOAD, f"{model}/infer", oip.infer) for model in _V2),
    *(_predict(_UPLOAD, f"{model}/explain", oip.explain) for model in _V2),
    *(_use("GET", f"{model}/ready", oip.model_ready) for model in _V2),
    *(_use("GET", model, oip.model_metadata) for model in _V2),
    _use("GET", "/v2", oip.server_metadata),
    _use("GET", "/v2/health/live", oip.server_live, access=Access.PING),
    _use("GET", "/v2/health/ready", oip.server_ready, access=Access.PING),
    _openai("POST", "/v1/chat/completions", with_body(openai_generation.chat)),
    _openai("POST", "/v1/completions", with_body(openai_generation.complete)),
    _openai("POST", "/v1/embeddings", with_body(openai.embed)),
    _openai("POST", "/v1/audio/transcriptions", with_body(openai_audio.transcribe, read_fields)),
    _openai("POST", "/v1/audio/translations", with_body(openai_audio.translate, read_fields)),
    *(route("GET", "/v1/models", openai.list_models) for route in (_read, _use)),
    _predict(_UPLOAD, f"/v1/models/{_NAME}:predict", platforms.predict),
    _predict(_UPLOAD, f"/v1/models/{_NAME}:explain", platforms.explain),
    # TorchServe counts this as management, and KServe's clients ask where they predict.
    *(route("GET", f"/v1/models/{_NAME}", platforms.model_ready) for route in (_read, _use)),
    _predict(_ANY, "/invocations", platforms.invoke),
    _predict(_ANY, f"/models/{_NAME}/invoke", inference.predict),  # Below, `invoke` would name a version.
    _use("GET", "/execution-parameters", platforms.execution_parameters),
    _read("GET", "/models", management.list_models),
    _change("POST", "/models", management.register_model),
    _read("GET", f"/models/{_NAME}", management.describe_model),
    _change("PUT", f"/models/{_NAME}", management.scale_model),
    _change("DELETE", f"/models/{_NAME}", management.unregister_model),
    _read("GET", f"/models/{_VERSION}", management.describe_model),
    _change("PUT", f"/models/{_VERSION}", management.scale_model),
    _change("DELETE", f"/models/{_VERSION}", management.unregister_model),
    _change("PUT", f"/models/{_VERSION}/set-default", management.set_default_version),
    _change("GET", "/token", management.renew_token, access=Access.TOKEN),
    _read("GET", f"/traffic/{_NAME}", management.describe_traffic),
    _change("PUT", f"/traffic/{_NAME}", management.split_traffic),
    _change("DELETE", f"/traffic/{_NAME}", management.end_split),
    _predict(_ANY, "/wfpredict/{workflow_name}", workflows.predict),
    _read("GET", "/workflows", workflows.list_workflows),
    _change("POST", "/workflows", workflows.register_workflow),
    _read("GET", "/workflows/{workflow_name}", workflows.describe_workflow),
    _change("DELETE", "/workflows/{workflow_name}", workflows.unregister_workflow),
    _route("GET", "/metrics", health.scrape, surface=Surface.METRICS, access=Access.METRICS),
    _open("GET", "/openapi.json", openapi.describe_api, surface=_EVERYWHERE),
    _open("GET", "/api-description", openapi.describe_api, surface=_APIS),
    _open("OPTIONS", "/", openapi.describe_api, surface=_EVERYWHERE),
    _use("OPTIONS", f"/predictions/{_NAME}", openapi.describe_predictions),
    _use("OPTIONS", f"/predictions/{_VERSION}", openapi.describe_predictions),
    _read("OPTIONS", f"/models/{_NAME}", openapi.describe_management),
    _open("GET", "/docs", console.docs, surface=_APIS),
    _open("GET", "/docs/assets/{name}", console.asset, surface=_APIS),
    _cohere("POST", "/v1/rerank", with_body(cohere.rerank)),
    _cohere("POST", "/v2/rerank", with_body(cohere.rerank)),
    _tei("POST", "/embed", with_body(tei.embed)),
    _tei("POST", "/rerank", with_body(tei.rerank)),
    _tei("POST", "/predict", with_body(tei.predict)),
    _tei("POST", "/similarity", with_body(tei.similarity)),
    *(_tei("POST", path, tei.unserved, as_job=None) for path in tei.UNSERVED),
    _openai("POST", "/embeddings", with_body(openai.embed)),
    _openai("GET", "/v1/models/{model_name:path}", openai.retrieve_model, as_job=None),
    _hugging_face("POST", "/", with_body(huggingface.infer_unnamed, read_body)),
    _tei("GET", "/info", tei.info, as_job=None),
    _tei("GET", "/health", tei.health, access=Access.OPEN, as_job=None),
    _open("GET", "/", console.root, surface=Surface.MANAGEMENT),
    _open("GET", "/console", console.page, surface=Surface.MANAGEMENT),
    _open("GET", "/console/assets/{name}", console.asset, surface=Surface.MANAGEMENT),
    _read("GET", "/console/state", console.state),
    # This is for the console's form. The inference API may be on a listener that the browser cannot reach.
    _predict("POST", f"/console/predictions/{_VERSION}", inference.predict, surface=Surface.MANAGEMENT),
    # These are Multi Model Server's, TorchServe's ancestor. They begin with any name, so they come late.
    _predict(_ANY, f"/{_NAME}/predict", inference.predict),
    _predict(_ANY, f"/{_VERSION}/predict", inference.predict),
    # These follow them, since /jobs/predict is the route above for a model called "jobs".
    _jobs("GET", "/jobs", jobs.list_jobs, access=Access.LIST_JOBS),
    _jobs("GET", "/jobs/{job_id}", jobs.describe_job),
    _jobs("DELETE", "/jobs/{job_id}", jobs.delete_job),
    _jobs("GET", "/jobs/{job_id}/result", jobs.job_result),
    _read("GET", "/failures", failures.list_failures),
    _read("GET", "/failures/{failure_id:path}", failures.describe_failure),  # A client's id may hold a slash.
    # These are last, since /hf/predict is the route above for a model called "hf".
    _hugging_face("POST", f"{_HF}/v1/chat/completions", with_body(openai_generation.chat)),
    _hugging_face("GET", f"{_HF}/info", tei.info, as_job=None),
    _hugging_face("GET", f"{_HF}/health", huggingface.health, as_job=None),
    _hugging_face("POST", _HF, with_body(huggingface.infer, read_body)),
]
