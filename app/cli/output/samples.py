"""A request that a model is known to accept, for `check` to send and for `serve` to print as a curl line."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.registry.startup import EXAMPLE
from app.service.predictions import describe
from app.sources.opener import ARRAY_HANDLER
from workers import clock
from workers.description import Description
from workers.errors import ServingError
from workers.handling.native.calls import NO_SERVER
from workers.handling.native.schemas import IMAGE
from workers.messages import Field, Request
from workers.pools.pool import Pool
from workers.scheduling.warmup import sample_request
from workers.spec import ModelSpec

DIGIT = Path(__file__).with_name("digit.png")
DESCRIBE_TIMEOUT_S = 30

_JSON = "application/json"
_FORM = "multipart/form-data"
_FILES = {"image/*": DIGIT, "*/*": "your-file"}
_MAX_INLINE_CHARS = 300
_TAKE_IMAGES = ("image_classifier", "image_segmenter", "object_detector")


@dataclass(frozen=True)
class SampleInput:
    label: str
    file: Path | None = None
    document: Any = None  # JSON, where there is no file.
    expression: str = ""  # Python for a document that is too long to print.
    is_made_up: bool = False  # It only fits the schema, so the handler may well refuse it.

    def request(self, request_id: str) -> Request:
        text = json.dumps(self.document).encode()
        fields = sample_request(self.file).fields if self.file else [Field("body", text, _JSON)]
        content_type = fields[0].content_type
        return Request(request_id, fields, [(b"content-type", content_type.encode())] if content_type else [])

    def excuse_for(self, error: ServingError) -> str:
        """Why this refusal does not count against a model that is checked by itself, or nothing."""
        if error.message.endswith(NO_SERVER):
            return "none, since it calls another model; relight.testing.Client can try them together"
        if self.is_made_up and error.status < 500:
            return f"it refused the example ({error.status}: {error.message}); give one with --sample FILE"
        return ""


async def find_sample(pool: Pool) -> SampleInput | None:
    spec = pool.spec
    if spec.envelope:
        return SampleInput(spec.warmup[0].name, spec.warmup[0]) if spec.warmup else None
    if file := DIGIT if spec.model_dir == EXAMPLE else next(iter(spec.warmup), None):
        return SampleInput(file.name, file)
    if (known := pool.description) and known.example is not None:
        label = json.dumps(known.example, ensure_ascii=False).replace(IMAGE, "<an image>")
        return SampleInput(label, document=known.example, is_made_up=known.example_is_made_up)
    # Only our own is asked, since a stranger's handler may take the question for a prediction.
    if spec.handler == ARRAY_HANDLER and (shapes := (await _describe(pool)).get("inputShapes")):
        return _zeros(shapes)
    return None


def curl_line(
    command: list[str], spec: ModelSpec, sample: SampleInput | None, known: Description | None
) -> str:
    """`command` is curl, its options and the URL. Without a sample, the input is a placeholder."""
    if known is None or spec.envelope:  # An envelope has a body of its own.
        known = Description(entry="")
    takes, gives = known.input or {}, known.output or {}
    if "text/event-stream" in gives and "-N" not in command:
        command = [command[0], "-N", *command[1:]]
    if "image/png" in gives:
        command = [*command, "-o", "reply.png"]
    if _FORM in takes and not (sample and sample.file):
        return shlex.join([*command, *_form_options(takes[_FORM], known.example or known.template)])
    if sample is None:
        if known.template is not None:
            return shlex.join([*command, "-d", json.dumps(known.template)])
        if spec.handler in _TAKE_IMAGES or "image/*" in takes:
            return shlex.join([*command, "-T", "your-image.jpg"])
        if "audio/*" in takes:
            return shlex.join([*command, "-T", "your-recording.wav"])
        if spec.handler == ARRAY_HANDLER:
            return shlex.join([*command, "-d", "[[1.0, 2.0]]"])
        return shlex.join([*command, "-H", "Content-Type: text/plain", "-d", "your input"])
    if sample.file:
        kind = sample.request("").fields[0].content_type
        decoded = ["-H", f"Content-Type: {kind}"] if kind == _JSON or kind.startswith("text/") else []
        return shlex.join([*command, *decoded, "-T", os.fspath(sample.file)])
    if sample.expression:
        program = f"import json; print(json.dumps({sample.expression}))"
        return f"{shlex.join(['python3', '-c', program])} | {shlex.join([*command, '-d', '@-'])}"
    return shlex.join([*command, "-d", json.dumps(sample.document)])  # The server sees that it is JSON.


def _form_options(schema: dict[str, Any], example: Any) -> Iterator[str]:
    """An image is one that we ship, so that the line works as it is printed."""
    for name, value in example.items() if isinstance(example, dict) else ():
        field = schema["properties"].get(name, {})
        media_type = field.get("items", field).get("contentMediaType")
        if media_type in _FILES:
            yield from ("-F", f"{name}=@{_FILES[media_type]}")
        else:
            yield from ("--form-string", f"{name}={value if isinstance(value, str) else json.dumps(value)}")


async def _describe(pool: Pool) -> dict[str, Any]:
    with contextlib.suppress(ServingError), clock.move_on_after(DESCRIBE_TIMEOUT_S):
        return await describe(pool)
    return {}


def _zeros(shapes: dict[str, list[int]]) -> SampleInput:
    arrays: dict[str, Any] = dict.fromkeys(shapes, 0)
    sources = dict.fromkeys(shapes, "0")
    for name, shape in shapes.items():
        for size in reversed(shape):
            arrays[name], sources[name] = [arrays[name]] * size, f"[{sources[name]}]*{size}"
    document: Any = arrays
    expression = "{" + ", ".join(f"{json.dumps(name)}: {source}" for name, source in sources.items()) + "}"
    if len(shapes) == 1:
        (document,), (expression,) = arrays.values(), sources.values()
    label = "zeros of shape " + " and ".join(map(str, shapes.values()))
    long = len(json.dumps(document)) > _MAX_INLINE_CHARS
    return SampleInput(label, document=document, expression=expression if long else "")
