"""The management API without a transport: its arguments, its documents and its sentences.

Scripts match on the sentences, so they are TorchServe's.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from app.archives.manifest import check_runtime
from app.config.settings import ModelSettings
from app.registry.errors import ModelApiOff
from app.registry.limits import MAX_NUMBER, MAX_WORKERS
from app.registry.model import Model
from app.registry.registry import Registry
from app.service.documents import Document, describe_model
from workers.errors import BadRequest, InvalidModel
from workers.messages import Request

MAX_PAGE_SIZE = 100
STARTUP_PATIENCE_S = 10  # How long a reader waits for the start-up models to be listed.

T = TypeVar("T")

Amount = Annotated[float, Field(ge=0, le=MAX_NUMBER)]
Count = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
Workers = Annotated[int, Field(ge=0, le=MAX_WORKERS)]


class Outcome(NamedTuple):
    sentence: str
    finished: bool = True  # False while workers are still starting or stopping.


_IN_PROGRESS = Outcome("Processing worker updates...", finished=False)


class Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), str_strip_whitespace=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """An empty value is a missing one, as a script with an unset variable sends it."""
        try:
            return cls.model_validate(
                {key: value for key, value in values.items() if value not in ("", None)}
            )
        except ValidationError as error:
            problems = [f"Parameter {found['loc'][0]}: {found['msg']}" for found in error.errors()]
            raise BadRequest("; ".join(problems)) from None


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


class Registration(ArchiveArguments):
    model_name: str | None = None
    handler: str | None = Field(None, max_length=1000)
    runtime: str = "python"
    batch_size: Count = 0  # 0 leaves the choice to the model.
    max_batch_delay: Amount | None = None
    initial_workers: Workers | None = None
    synchronous: bool = True


class Scaling(Arguments):
    model_version: str | None = None
    min_worker: Workers = 1
    max_worker: Workers | None = None
    synchronous: bool = False


class Page(Arguments):
    limit: int = MAX_PAGE_SIZE
    next_page_token: Count = 0

    def of(self, items: Sequence[T]) -> tuple[Sequence[T], Document]:
        """The items on this page, and the field that leads to the next one."""
        end = self.next_page_token + (self.limit if 0 < self.limit < MAX_PAGE_SIZE else MAX_PAGE_SIZE)
        return items[self.next_page_token : end], {"nextPageToken": str(end)} if end < len(items) else {}


class Inquiry(Arguments):
    customized: bool = False


async def register(registry: Registry, asked: Registration) -> Outcome:
    check_model_api(registry)
    try:
        check_runtime(asked.runtime)
    except InvalidModel as error:
        raise BadRequest(error.message) from None
    declared = ModelSettings(
        url=asked.url,
        name=asked.model_name,
        handler=asked.handler,
        batch_size=asked.batch_size or None,
        max_batch_delay_ms=asked.max_batch_delay,
        response_timeout=asked.response_timeout or None,
        startup_timeout=asked.startup_timeout or None,
    )
    model = await registry.register(
        declared, initial_workers=asked.initial_workers, synchronous=asked.synchronous
    )
    workers = model.pool.min_workers
    sentence = f'Model "{model.name}" Version: {model.version} registered with {workers} initial workers'
    if workers == 0:
        return Outcome(f"{sentence}. Add some with PUT /models/{model.name}/{model.version}?min_worker=1")
    return Outcome(sentence) if asked.synchronous else _IN_PROGRESS


async def unregister(registry: Registry, name: str, version: str | None) -> Outcome:
    check_model_api(registry)
    await registry.unregister(name, version)
    return Outcome(f'Model "{name}" unregistered')


async def scale(registry: Registry, name: str, version: str | None, asked: Scaling) -> Outcome:
    version = version or asked.model_version
    most = asked.min_worker if asked.max_worker is None else asked.max_worker
    await registry.scale(name, version, asked.min_worker, most, synchronous=asked.synchronous)
    if not asked.synchronous:
        return _IN_PROGRESS
    which = f"{name}, version: {version}" if version else name
    return Outcome(f"Workers scaled to {asked.min_worker} for model: {which}")


async def set_default(registry: Registry, name: str, version: str) -> Outcome:
    await registry.set_default(name, version)
    return Outcome(f'Default version successfully updated for model "{name}" to "{version}"')


async def list_models(registry: Registry, page: Page, *, secrets: bool) -> Document:
    await wait_briefly_for_startup(registry)
    models = sorted(filter(registry.is_default, registry.models()), key=lambda model: model.name)
    shown, more = page.of(models)
    return {
        **more,
        "models": [
            {"modelName": model.name, "modelUrl": model.url if secrets else model.public_url}
            for model in shown
        ],
        **({"startupErrors": dict(registry.startup_errors)} if registry.startup_errors else {}),
    }


async def describe(
    registry: Registry, name: str, version: str | None, *, customized: bool = False, secrets: bool
) -> list[Document]:
    """The version `all` gives every one. `secrets` adds tracebacks and signed queries."""
    await wait_briefly_for_startup(registry)
    models = registry.versions(name) if version == "all" else [registry.get(name, version)]
    has_gpu = registry.supervisor.gpu_count > 0
    documents = [
        describe_model(model, is_default=registry.is_default(model), has_gpu=has_gpu, secrets=secrets)
        for model in models
    ]
    if customized:
        for model, document in zip(models, documents, strict=True):
            document["customizedMetadata"] = await _ask_handler(model)
    return documents


def check_model_api(registry: Registry) -> None:
    if not registry.settings.enable_model_api:
        raise ModelApiOff


async def wait_briefly_for_startup(registry: Registry) -> None:
    with anyio.move_on_after(STARTUP_PATIENCE_S):
        await registry.wait_started()


async def _ask_handler(model: Model) -> Document:
    request = Request(id=str(uuid.uuid4()), fields=[], headers=[(b"describe", b"True")], alone=True)
    reply = await model.pool.submit(request).result()
    try:
        answer = json.loads(reply.body)
    except (ValueError, RecursionError):
        return {}
    return answer if isinstance(answer, dict) else {}
