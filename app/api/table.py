"""Every route, in the order in which they are tried."""

from app.api import console, health, inference, kserve, management, metrics, oip, openapi, tokens, workflows
from app.api import openai as embeddings
from app.api import sagemaker as platforms
from app.http.routing import Endpoint

ROUTES: list[Endpoint] = [
    *inference.routes,  # First, since each route ahead of them costs every prediction a match.
    *health.routes,
    *oip.routes,
    *kserve.routes,
    *platforms.routes,  # Ahead of management, where /models/m/invoke would name a version.
    *management.routes,
    *workflows.routes,
    *tokens.routes,
    *metrics.routes,
    *openapi.routes,
    *embeddings.routes,
    *console.routes,
    *platforms.legacy_routes,
]
