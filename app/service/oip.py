"""What the Open Inference Protocol (v2) says about the server and its models, over REST and gRPC alike."""

from collections.abc import Mapping
from typing import Any

from app.service.health import can_answer
from app.service.predictions import Predictions
from workers import __version__
from workers.errors import BadRequest
from workers.messages import InSequence

EXTENSIONS = ["binary_tensor_data", "parameters"]


def server_metadata() -> dict[str, Any]:
    return {"name": "relight", "version": __version__, "extensions": EXTENSIONS}


async def model_ready(predictions: Predictions, name: str, version: str | None) -> bool:
    """Raises ModelNotFound."""
    return can_answer((await predictions.look_up(name, version)).pool)


async def model_metadata(predictions: Predictions, name: str, version: str | None) -> dict[str, Any]:
    """Only a load tells a model's tensors, so one that has never loaded is woken. Raises ServingError."""
    model = await predictions.look_up(name, version)
    versions = [each.version for each in predictions.registry.versions(name)]
    return {"name": model.name, "versions": versions, **(await model.pool.described()).tensors}


def sequence_of(parameters: Mapping[str, Any]) -> InSequence | None:
    """What Triton's parameters say of a sequence."""
    if not parameters.get("sequence_id"):  # Clients send 0 or "" for none.
        return None
    sequence_id = str(parameters["sequence_id"])
    if not sequence_id.isprintable():
        raise BadRequest("The parameter sequence_id must be a number or printable text")
    start, end = (bool(parameters.get(key)) for key in ("sequence_start", "sequence_end"))
    return InSequence(sequence_id.encode(), start, end)
