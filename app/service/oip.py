"""What the Open Inference Protocol (v2) says about the server and its models, over REST and gRPC alike."""

import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from workers import __version__
from workers.errors import BadRequest
from workers.formats import codec
from workers.handling import envelopes
from workers.handling.envelopes.signature import Signature
from workers.messages import Headers, Request
from workers.pools.pool import Pool, Status
from workers.spec import ModelSpec

if TYPE_CHECKING:
    from app.server import Server

EXTENSIONS = ["binary_tensor_data", "parameters"]


def server_metadata() -> dict[str, Any]:
    return {"name": "relight", "version": __version__, "extensions": EXTENSIONS}


async def model_ready(server: "Server", name: str, version: str | None) -> bool:
    """Raises ModelNotFound."""
    return (await server.find_model(name, version)).pool.status is Status.READY


async def model_metadata(server: "Server", name: str, version: str | None) -> dict[str, Any]:
    """Raises ModelNotFound, or Unavailable if the model has no worker to ask."""
    model = await server.find_model(name, version)
    versions = [each.version for each in server.registry.versions(name)]
    return {"name": model.name, "versions": versions, **await _signature_of(model.pool)}


async def _signature_of(pool: Pool) -> Any:
    """Only a loaded model knows its tensors, so the question takes its turn in the queue."""
    if not envelopes.can_open(pool.spec):
        return Signature("python").document()
    question = Request(str(uuid.uuid4()), [], envelope=envelopes.METADATA, alone=True)
    return codec.loads((await pool.submit(question).result()).body)


def sequence_headers(spec: ModelSpec, parameters: Mapping[str, Any]) -> Headers:
    """Triton's parameters for a sequence, as the headers that TorchServe has for one."""
    if not parameters.get("sequence_id"):  # Clients send 0 or "" for none.
        return []
    sequence_id = str(parameters["sequence_id"])
    if not sequence_id.isprintable():
        raise BadRequest("The parameter sequence_id must be a number or printable text")
    id_header, start_header, end_header = (name.lower().encode() for name in spec.sequence_headers)
    flags = [(start_header, "sequence_start"), (end_header, "sequence_end")]
    return [
        (id_header, sequence_id.encode()),
        *((name, b"true") for name, key in flags if parameters.get(key)),
    ]
