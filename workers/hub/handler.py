"""The handler of hub models. What differs between them is the task."""

import collections
import pkgutil
from typing import Any

import numpy as np
import torch

from ts._rows import payload
from ts.context import Context
from ts.utils.util import PredictionException
from workers.hub.finish import report_finish
from workers.hub.inputs import refusal
from workers.hub.loading import Loader
from workers.hub.schemas import about
from workers.hub.task import Task
from workers.hub.vectors import number_bytes, sendable

_FRAMING_BYTES = 256  # Room for a NumPy file's header, or an envelope's own fields.

# By name, so that a model imports only the libraries of its own task.
_TASKS: dict[str, str] = {
    "embeddings": "text.embed:Embeddings",
    "reranking": "text.rerank:Reranking",
    "text-classification": "text.classify:TextClassification",
    "zero-shot-classification": "text.classify:ZeroShotClassification",
    "token-classification": "text.entities:TokenClassification",
    "question-answering": "text.questions:QuestionAnswering",
    "summarization": "text.rewrite:Summarization",
    "translation": "text.rewrite:Translation",
    "automatic-speech-recognition": "speech:SpeechRecognition",
    "image-classification": "vision:ImageClassification",
    "object-detection": "vision:ObjectDetection",
    "image-feature-extraction": "vision:ImageFeatures",
}


class HubHandler:
    def initialize(self, context: Context) -> None:
        with Loader.of(context) as loader:
            name = str(loader.options.task)
            self._task: Task[Any, Any] = pkgutil.resolve_name(f"workers.hub.{_TASKS[name]}")(loader)
        self._max_reply_bytes: int = context.system_properties["max_response_size"]
        self.about = about(name) | self._task.about()

    def handle(self, rows: list[Any], context: Context) -> list[Any]:
        if context.get_request_header(0, "describe") == "True":
            return [{name: self.about.get(name) for name in ("task", "example")}]
        if context.get_request_header(0, "explain") == "True":
            raise PredictionException("Hub models give no explanations", 501)
        # Every refusal comes before any work, so splitting the batch to find its request costs little.
        inputs = self.prepare_rows(rows, context)
        self._refuse_too_large(rows, inputs, context)
        with torch.inference_mode():
            outputs = self._task.run(inputs, context)
        return [self._answer(inputs[index], output, context, index) for index, output in enumerate(outputs)]

    def prepare_rows(self, rows: list[Any], context: Context) -> list[Any]:
        """The stage that may run in helper processes, while the model works on an earlier batch."""
        return [self._task.prepare(row) for row in rows]

    def _refuse_too_large(self, rows: list[Any], inputs: list[Any], context: Context) -> None:
        requests = list(map(id, context.request_processor or ()))  # An envelope gives a request many rows.
        counts, sizes = collections.Counter(requests), dict.fromkeys(requests, _FRAMING_BYTES)
        for index, (request, row) in enumerate(zip(requests, rows, strict=True)):
            is_plain = counts[request] == 1 and payload(row, row) is not row and "datatype" not in row
            each = number_bytes(context, index, in_envelope=not is_plain)
            sizes[request] += self._task.most_reply_bytes(inputs[index], each)
        if (size := max(sizes.values())) > self._max_reply_bytes:
            raise refusal(
                f"The answer could take {size} bytes, and max_response_size is {self._max_reply_bytes}; "
                "send less in one request"
            )

    def _answer(self, prepared: Any, output: Any, context: Context, index: int) -> Any:
        for name, value in self._task.headers(prepared).items():
            context.set_response_header(index, name, value)
        report_finish(context, index, self._task.finish_reason(prepared, output))
        answer = self._task.answer(prepared, output)
        return sendable(answer, context, index) if isinstance(answer, np.ndarray) else answer
