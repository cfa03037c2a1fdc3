"""The management API without a transport: its arguments, its documents and its sentences.

Scripts match on the sentences, so they are TorchServe's.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from app.archives.manifest import check_runtime
from app.config.settings import ELASTIC_OPTIONS, ModelSettings
from app.config.validate import nearest
from app.registry.errors import ModelApiOff
from app.registry.limits import MAX_NUMBER, MAX_WORKERS, check_workers
from app.registry.registry import Registry
from app.service import predictions
from app.service.documents import Document, describe_causes, describe_model, describe_url, describe_warnings
from workers import clock
from workers.errors import BadRequest, InvalidModel
from workers.pools.pool import Status

log = logging.getLogger("relight.registry")

MAX_PAGE_SIZE = 100
MAX_MENTIONED = 100  # Unknown parameters that the log names, once each.
STARTUP_WAIT_S = 10  # How long a reader waits for the start-up models to be listed.

T = TypeVar("T")

Amount = Annotated[float, Field(ge=0, le=MAX_NUMBER)]
Count = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
Workers = Annotated[int, Field(ge=0, le=MAX_WORKERS)]


class Confirmation(NamedTuple):
    sentence: str
    finished: bool = True  # False while workers are still starting or stopping.


_IN_PROGRESS = Confirmation("Processing worker updates...", finished=False)
# Taken for missing, these would scale a model down or remove another version.
_NEVER_EMPTY = ("min_worker", "model_version")


class Arguments(BaseModel):
    """Those of a change, which never goes ahead with a default in place of what it did not understand."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), str_strip_whitespace=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """An empty value is a missing one, as a script with an unset variable sends it."""
        for key, value in values.items():
            cls._check(key, value)
        given = {key: value for key, value in values.items() if value not in ("", None)}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = [f"Parameter {found['loc'][0]}: {found['msg']}" for found in error.errors()]
            raise BadRequest("; ".join(problems)) from None

    @classmethod
    def _check(cls, key: str, value: Any) -> None:
        """Refuse what pydantic would drop or guess at."""
        if (field := cls.model_fields.get(key)) is None:
            raise BadRequest(f"Unknown parameter {key!r:.100}; {cls._hint(key)}")
        if key in _NEVER_EMPTY and value is not None and not str(value).strip():
            raise BadRequest(f"Parameter {key} is empty; give it a value, or leave it out")
        if field.annotation in (bool, bool | None):
            if value not in ("", None) and str(value).lower() not in ("true", "false"):
                raise BadRequest(f"Parameter {key}: expected true or false, not {value!r:.100}")
        elif isinstance(value, bool):
            raise BadRequest(f"Parameter {key} does not take true or false")

    @classmethod
    def _hint(cls, key: str) -> str:
        if meant := nearest(key, cls.model_fields, cutoff=0.6):
            return f"did you mean {meant}?"
        return f"this call takes {', '.join(cls.model_fields) or 'none'}"


class ReadArguments(Arguments):
    """Reading changes nothing, and pollers add parameters to defeat caches, so an unknown one may pass."""

    _mentioned: ClassVar[set[str]] = set()

    @classmethod
    def _check(cls, key: str, value: Any) -> None:
        key = key[:100]
        if key not in cls.model_fields and key not in cls._mentioned and len(cls._mentioned) < MAX_MENTIONED:
            cls._mentioned.add(key)
            log.warning("The management parameter %r is ignored; %s", key, cls._hint(key))


class ArchiveArguments(Arguments):
    """What registering a model and a workflow share. A timeout of 0 is unset, as gRPC's fields need."""

    url: str = Field(min_length=1)
    response_timeout: Amount = 0
    startup_timeout: Amount = 0
    s3_sse_kms: bool = False

    @field_validator("s3_sse_kms")
    @classmethod
    def _unsupported(cls, wanted: bool) -> bool:
        if wanted:
            raise BadRequest("s3_sse_kms is not supported; register a presigned https:// URL instead")
        return wanted


class Elasticity(Arguments):
    """When a model sleeps and grows. What is left out stays as it is."""

    lazy: bool | None = None
    idle_timeout: Amount | None = None
    autoscale: bool | None = None
    scale_down_after: Annotated[float, Field(gt=0, le=MAX_NUMBER)] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(include=set(ELASTIC_OPTIONS), exclude_none=True)


class Registration(Elasticity, ArchiveArguments):
    model_name: str | None = None
    handler: str | None = Field(None, max_length=1000)
    runtime: str = "python"
    batch_size: Count = 0  # 0 leaves the choice to the model.
    max_batch_delay: Amount | None = None
    initial_workers: Workers | None = None
    max_worker: Workers | None = None
    synchronous: bool = True


class Target(Arguments):
    """The model that a change is for. HTTP names it in the path, and the query may add its version."""

    model_name: str | None = None
    model_version: str | None = None

    def version_of(self, name: str, version: str | None) -> str | None:
        """The version that is meant, given what the path says."""
        if self.model_name not in (None, name):
            raise BadRequest(f"Parameter model_name contradicts the path, which has {name}")
        if version and self.model_version not in (None, version):
            raise BadRequest(f"Parameter model_version contradicts the path, which has {version}")
        return version or self.model_version


class Waiting(Arguments):
    """TorchServe's API lists these for unregistering, which here as there waits whatever they say."""

    synchronous: bool = False
    timeout: int | None = None


class Removal(Waiting, Target):
    pass


class Scaling(Elasticity, Target):
    min_worker: Workers = 1
    max_worker: Workers | None = None
    synchronous: bool = False
    # TorchServe's API lists these two, and reads neither.
    number_gpu: int | None = None
    timeout: int | None = None


class Renewal(Arguments):
    type: str = ""


class Page(ReadArguments):
    limit: int = MAX_PAGE_SIZE
    next_page_token: Count = 0

    def of(self, items: Sequence[T]) -> tuple[Sequence[T], Document]:
        """The items on this page, and the field that leads to the next one."""
        end = self.next_page_token + (self.limit if 0 < self.limit < MAX_PAGE_SIZE else MAX_PAGE_SIZE)
        return items[self.next_page_token : end], {"nextPageToken": str(end)} if end < len(items) else {}


class Inquiry(ReadArguments):
    customized: bool = False


async def register(registry: Registry, asked: Registration) -> Confirmation:
    check_model_api(registry)
    try:
        check_runtime(asked.runtime)
    except InvalidModel as error:
        raise BadRequest(error.message) from None
    given = asked.model_dump(include={"url", "handler", "batch_size", "response_timeout", "startup_timeout"})
    if asked.max_worker is not None:
        check_workers(asked.initial_workers or 0, asked.max_worker)
    declared = ModelSettings.model_validate(
        {key: value for key, value in given.items() if value}
        | {
            "name": asked.model_name,
            "max_batch_delay_ms": asked.max_batch_delay,
            "max_workers": asked.max_worker,
        }
        | asked.options
    )
    model = await registry.register(
        declared, initial_workers=asked.initial_workers, synchronous=asked.synchronous
    )
    workers = model.pool.min_workers
    if asked.initial_workers not in (None, workers):
        message = "The management parameter 'initial_workers' is ignored; model-config.yaml asks for %d"
        log.warning(message, workers, extra={"model": model.spec.label})
    sentence = f'Model "{model.name}" Version: {model.version} registered with {workers} initial workers'
    if model.pool.status is Status.SLEEPING:
        return Confirmation(f"{sentence}. It is asleep until its first request")
    if not model.pool.enabled:
        return Confirmation(f"{sentence}. Add some with PUT /models/{model.spec.label}?min_worker=1")
    return Confirmation(sentence) if asked.synchronous else _IN_PROGRESS


async def unregister(registry: Registry, name: str, version: str | None) -> Confirmation:
    check_model_api(registry)
    await registry.unregister(name, version)
    return Confirmation(f'Model "{name}" unregistered')


async def scale(registry: Registry, name: str, version: str | None, asked: Scaling) -> Confirmation:
    version = asked.version_of(name, version)
    least = most = asked.min_worker
    if asked.options and "min_worker" not in asked.model_fields_set:  # The call is not about the numbers.
        await registry.wait_started()
        pool = registry.get(name, version).pool
        least, most = pool.min_workers, pool.max_workers
    if asked.autoscale and 0 < least == most:
        most = max(least, min(registry.manager.cpus, MAX_WORKERS))
    most = most if asked.max_worker is None else asked.max_worker
    await registry.scale(name, version, least, most, synchronous=asked.synchronous, options=asked.options)
    if not asked.synchronous:
        return _IN_PROGRESS
    which = f"{name}, version: {version}" if version else name
    return Confirmation(f"Workers scaled to {least} for model: {which}")


async def set_default(registry: Registry, name: str, version: str) -> Confirmation:
    await registry.set_default(name, version)
    return Confirmation(f'Default version successfully updated for model "{name}" to "{version}"')


async def list_models(registry: Registry, page: Page, *, secrets: bool) -> Document:
    await wait_briefly_for_startup(registry)
    models = sorted(filter(registry.is_default, registry.models()), key=lambda model: model.name)
    shown, more = page.of(models)
    errors = describe_causes(registry.startup_errors, secrets)
    warnings = describe_warnings(registry.warnings, secrets)
    return {
        **more,
        "models": [{"modelName": each.name, "modelUrl": describe_url(each.url, secrets)} for each in shown],
        **({"startupErrors": errors} if errors else {}),
        **({"warnings": warnings} if warnings else {}),
    }


async def describe(
    registry: Registry, name: str, version: str | None, *, customized: bool = False, secrets: bool
) -> list[Document]:
    """The version `all` gives every one. `secrets` adds the causes of failures, and paths."""
    await wait_briefly_for_startup(registry)
    models = registry.versions(name) if version == "all" else [registry.get(name, version)]
    has_gpu = registry.manager.gpu_count > 0
    documents = [
        describe_model(model, is_default=registry.is_default(model), has_gpu=has_gpu, secrets=secrets)
        for model in models
    ]
    if customized:
        for model, document in zip(models, documents, strict=True):
            document["customizedMetadata"] = await predictions.describe(model.pool)
    return documents


def check_model_api(registry: Registry) -> None:
    if not registry.settings.enable_model_api:
        raise ModelApiOff


async def wait_briefly_for_startup(registry: Registry) -> None:
    with clock.move_on_after(STARTUP_WAIT_S):
        await registry.wait_started()
