"""What the registry refuses, under the names that TorchServe's clients know."""

from workers.errors import ModelNotFound, ServingError


class VersionNotFound(ModelNotFound):
    wire_type = "ModelVersionNotFoundException"


class Conflict(ServingError):
    status = 409
    wire_type = "ConflictStatusException"


class DefaultVersionInUse(ServingError):
    status = 403
    wire_type = "InvalidModelVersionException"


class ModelApiOff(ServingError):
    status = 405
    wire_type = "MethodNotAllowedException"

    def __init__(self) -> None:
        super().__init__(
            "Model API disabled: to register and unregister, "  # Clients match on the first three words.
            "start the server with --enable-model-api, or set enable_model_api"
        )
