"""gRPC's standard reflection, so that grpcurl and its like need no .proto files. It tells only the schema.

grpcio-reflection would pin protobuf to its newest version, which tritonclient does not accept.
"""

import contextlib
from collections.abc import Collection
from typing import Any

from app.api.grpc import schema
from app.api.grpc.calls import Method, Rpc, Service
from app.api.grpc.duplex import Duplex
from app.api.grpc.errors import code_of, details_of
from app.api.grpc.schema import Fields, Message
from app.service.access import Access
from workers.errors import ServingError

_NAME = "grpc.reflection.v1.ServerReflection"


def service(served: Collection[str]) -> Service:
    """For a port that has the services named in `served`."""

    async def answer(call: Rpc, request: Message, request_id: str) -> None:
        await call.send({"original_request": request, **_look_up(request, [*served, _NAME])})

    async def converse(call: Rpc) -> None:
        await Duplex(call, lane_of=lambda request: "", answer=answer, refusal=_refusal).run()

    methods = {"ServerReflectionInfo": Method(converse, Access.OPEN)}
    return Service(_NAME, methods, aliases=("grpc.reflection.v1alpha.ServerReflection",))


def _look_up(request: Message, services: list[str]) -> Fields:
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": name} for name in services]}}
        case "all_extension_numbers_of_type":  # No message has any.
            return {
                "all_extension_numbers_response": {"base_type_name": request.all_extension_numbers_of_type}
            }
    file = _file_named(request.file_by_filename, request.file_containing_symbol)
    files = [each.serialized_pb for each in (file, *file.dependencies)]
    return {"file_descriptor_response": {"file_descriptor_proto": files}}


def _file_named(name: str, symbol: str) -> Any:
    with contextlib.suppress(KeyError):
        return schema.pool.FindFileByName(name) if name else schema.pool.FindFileContainingSymbol(symbol)
    with contextlib.suppress(KeyError):  # To the pool a method is no symbol.
        return schema.pool.FindMethodByName(symbol).containing_service.file
    raise ServingError(f"The schema has no {name or symbol!r:.200}", status=404)


def _refusal(request: Message | None, error: ServingError) -> Fields:
    found = {"error_code": code_of(error).value[0], "error_message": details_of(error)}
    return {"original_request": request, "error_response": found}
