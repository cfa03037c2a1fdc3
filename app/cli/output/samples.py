"""A request that a model is known to accept, for `check` to send and for `serve` to print as a curl line."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from app.registry.startup import EXAMPLE
from app.sources.opener import ARRAY_HANDLER
from workers import hub
from workers.errors import ServingError
from workers.messages import Field, Request
from workers.pools.pool import Pool
from workers.scheduling.warmup import sample_request
from workers.spec import ModelSpec

DIGIT = Path(__file__).with_name("digit.png")
DESCRIBE_TIMEOUT_S = 30

_JSON = "application/json"
_MAX_INLINE_CHARS = 300
_TAKE_IMAGES = ("image_classifier", "image_segmenter", "object_detector")


@dataclass(frozen=True)
class Sample:
    label: str
    file: Path | None = None
    document: Any = None  # JSON, where there is no file.
    expression: str = ""  # Python for a document that is too long to print.

    def request(self, request_id: str) -> Request:
        text = json.dumps(self.document).encode()
        fields = sample_request(self.file).fields if self.file else [Field("body", text, _JSON)]
        content_type = fields[0].content_type
        return Request(request_id, fields, [(b"content-type", content_type.encode())] if content_type else [])


async def find_sample(pool: Pool) -> Sample | None:
    spec = pool.spec
    if spec.envelope:
        return Sample(spec.warmup[0].name, spec.warmup[0]) if spec.warmup else None
    if file := DIGIT if spec.model_dir == EXAMPLE else next(iter(spec.warmup), None):
        return Sample(file.name, file)
    # Only ours: a stranger's handler may take the question for a prediction.
    described = await _describe(pool) if spec.handler in (hub.HANDLER, ARRAY_HANDLER) else {}
    if example := described.get("example"):
        return Sample(json.dumps(example), document=example)
    if shapes := described.get("inputShapes"):
        return _zeros(shapes)
    return None


def curl_line(command: list[str], spec: ModelSpec, sample: Sample | None) -> str:
    """`command` is curl, its options and the URL. Without a sample, the input is a placeholder."""
    if sample is None:
        task = spec.yaml_config["hub"]["task"] if spec.handler == hub.HANDLER else ""
        if spec.handler in _TAKE_IMAGES or task == "image-classification":
            return shlex.join([*command, "-T", "your-image.jpg"])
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


async def _describe(pool: Pool) -> dict[str, Any]:
    request = Request("describe", [], [(b"describe", b"True")], alone=True)
    try:
        with anyio.fail_after(DESCRIBE_TIMEOUT_S):
            answer = json.loads((await pool.submit(request).result()).body)
    except (ServingError, TimeoutError, ValueError):
        return {}
    return answer if isinstance(answer, dict) else {}


def _zeros(shapes: dict[str, list[int]]) -> Sample:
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
    return Sample(label, document=document, expression=expression if long else "")
