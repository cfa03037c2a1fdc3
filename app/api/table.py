"""Every route, in the order in which they are tried."""

from app.api import (
    console,
    health,
    inference,
    kserve,
    management,
    metrics,
    oip,
    openapi,
    sagemaker,
    traffic,
    workflows,
)
from app.api.clients import cohere, huggingface, openai, tei
from app.http.routing import Endpoint

ROUTES: list[Endpoint] = [
    *inference.routes,  # First, since each route ahead of them costs every prediction a match.
    *health.routes,
    *oip.routes,
    *openai.routes,
    *kserve.routes,
    *sagemaker.routes,  # Ahead of management, where /models/m/invoke would name a version.
    *management.routes,
    *traffic.routes,
    *workflows.routes,
    *metrics.routes,
    *openapi.routes,
    *cohere.routes,
    *tei.routes,
    *console.routes,
    *sagemaker.legacy_routes,
    *huggingface.routes,  # Last, since /hf/predict is a legacy route of a model called "hf".
]
