"""The gRPC services. They are an extra, so this module imports the rest only when one has an address."""

import contextlib

from app.config.settings import SettingsError, install_command
from app.server import Server


def grpc_listeners(server: Server) -> contextlib.AbstractAsyncContextManager[None]:
    """Serve on the gRPC addresses that are set. Leaving it waits for the calls in hand."""
    if not (server.settings.grpc_inference_address or server.settings.grpc_management_address):
        return contextlib.nullcontext()
    try:
        from app.api.grpc.listeners import listening
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in ("grpc", "google"):
            raise
        raise SettingsError(
            f"A gRPC address is set, which needs grpcio and protobuf ({error}); "
            f"install them with: {install_command('grpc')}"
        ) from None
    return listening(server)
