"""The JSON documents that the routes read and write, as pydantic models from which the schemas are made."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model
from pydantic.alias_generators import to_camel

from app.jobs.job import Status
from workers.formats import oip

BINARY = {"type": "string", "format": "binary"}

# Any other field that has no value is left out.
_CountOrNull = Annotated[int | None, WithJsonSchema({"type": ["integer", "null"]})]
_TextOrNull = Annotated[str | None, WithJsonSchema({"type": ["string", "null"]})]
_TimeOrNull = Annotated[datetime | None, WithJsonSchema({"type": ["string", "null"], "format": "date-time"})]


def object_of(title: str, /, **fields: Any) -> Any:
    """A small document, all of whose fields are required."""
    required: dict[str, Any] = {name: (kind, ...) for name, kind in fields.items()}
    return create_model(title, **required)


class _Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, protected_namespaces=())


class Error(BaseModel):
    code: int = Field(description="The HTTP status.")
    type: str = Field(examples=["ModelNotFoundException"])
    message: str
    error: str | None = Field(None, description="The message again, on the routes under /v2.")


class Delivery(BaseModel):
    status: Literal["pending", "delivered", "failed"]
    attempts: int
    error: _TextOrNull


class Job(BaseModel):
    id: str
    status: Status
    model: str | None = None
    workflow: str | None = None
    version: _TextOrNull
    request_id: str
    created_at: datetime
    started_at: _TimeOrNull
    finished_at: _TimeOrNull
    attempts: int
    error: Annotated[Any, WithJsonSchema({"type": ["object", "null"]})] = Field(description="As an Error.")
    waiting_because: str | None = Field(None, description="Only if it waits for more than its turn.")
    webhook: Delivery | None = None
    removed: bool | None = Field(None, description="Only in the answer to a DELETE.")


class JobList(BaseModel):
    jobs: list[Job]
    next_page_token: str | None = None


class Worker(_Camel):
    id: str
    start_time: datetime
    status: Literal["LOADING", "READY", "UNLOADING"]
    state: Literal["LOADING", "READY", "DRAINING"]
    busy: bool
    placement: Literal["thread", "process"]
    placement_reason: str
    device: str
    pid: int
    memory_usage: int = Field(description="Bytes; for a thread, those of the whole server.")
    gpu: bool
    gpu_usage: str


class Failure(_Camel):
    id: str | None = Field(None, description="That of the stored failure, for /failures and relight replay.")
    time: datetime
    kind: Literal["load", "handler", "timeout", "death", "stall"]
    type: str
    message: str | None = Field(None, description="This and what follows are only for the management key.")
    file: str | None = None
    line: int | None = None
    missing_package: str | None = None
    traceback: str | None = None


class ModelSummary(_Camel):
    model_name: str
    model_url: str


class Model(ModelSummary):
    model_version: str
    status: Literal["READY", "LOADING", "FAILED", "IDLE", "SLEEPING"]
    default_version: bool
    loaded_at_startup: bool
    runtime: str
    min_workers: int
    max_workers: int
    batch_size: int
    max_batch_delay: float = Field(description="Milliseconds.")
    response_timeout: float = Field(description="Seconds.")
    startup_timeout: float = Field(description="Seconds.")
    max_retry_timeout_in_sec: float
    client_timeout_in_mills: float
    parallel_type: str
    parallel_level: int
    device_type: Literal["cpu", "gpu"]
    device_ids: list[int] | None = None
    continuous_batching: bool
    use_job_ticket: bool
    use_venv: bool
    stateful: bool
    sequence_max_idle_m_sec: float
    sequence_timeout_m_sec: float
    max_num_sequence: int
    max_sequence_job_queue_size: int
    job_queue_status: dict[Literal["remainingCapacity", "pendingRequests"], int]
    workers: list[Worker]
    lazy: bool
    idle_timeout: float = Field(description="Seconds; 0 is never.")
    autoscale: bool
    target_workers: int = Field(description="How many workers it should have now.")
    memory_bytes: int = Field(description="What its workers held when they were last measured.")
    gpu_memory_bytes: int
    awake_memory_bytes: _CountOrNull = Field(description="What it takes with its least workers, once known.")
    last_used: _TimeOrNull = Field(description="When its last request arrived.")
    restarts: int
    failures: list[Failure]
    handler: dict[str, Any] = Field(description="What its load reported: its entry, task and schemas.")
    customized_metadata: dict[str, Any] | None = None


class _Paged(_Camel):
    next_page_token: str | None = Field(None, description="Absent on the last page.")
    startup_errors: dict[str, str] | None = Field(None, description="Why each could not be opened.")


class ModelList(_Paged):
    models: list[ModelSummary]
    warnings: list[str] | None = Field(None, description="What is wrong just now, as an unwritten snapshot.")


class WorkflowSummary(_Camel):
    workflow_name: str
    workflow_url: str


class WorkflowNode(_Camel):
    name: str
    kind: Literal["model", "function"]
    model_name: str
    status: str
    children: list[str]
    timeout_ms: int
    retry_attempts: int


class Workflow(WorkflowSummary):
    min_workers: int
    max_workers: int
    batch_size: int
    max_batch_delay: int
    workflow_dag: str
    nodes: list[WorkflowNode]


class WorkflowList(_Paged):
    workflows: list[WorkflowSummary]


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(json_schema_extra={"enum": [*oip.CODES]})
    shape: list[Annotated[int, Field(ge=-1)]] = Field(max_length=oip.MAX_RANK)


class Tensor(TensorMetadata):
    data: list[Any] | None = Field(None, description="Row-major, flat or nested. Absent if it is raw.")
    parameters: dict[str, Any] | None = Field(None, description="A raw tensor has `binary_data_size`.")


class WantedOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = Field(None, description="`binary_data` asks for it raw.")


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="`binary_data_output` asks for raw outputs.")
    inputs: list[Tensor] = Field(min_length=1, max_length=oip.MAX_TENSORS)
    outputs: list[WantedOutput] | None = Field(None, max_length=oip.MAX_TENSORS)
