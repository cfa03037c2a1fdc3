"""The handler of every hub model. What differs between them is the task."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ts.context import Context
from ts.utils.util import PredictionException
from workers.hub.classify import ImageClassification, TextClassification
from workers.hub.embed import Embeddings
from workers.hub.generate import TextGeneration
from workers.hub.options import HubOptions
from workers.hub.rerank import Reranking
from workers.hub.task import Task

_TASKS: dict[str | None, type[Task[Any]]] = {
    "text-classification": TextClassification,
    "embeddings": Embeddings,
    "reranking": Reranking,
    "text-generation": TextGeneration,
    "image-classification": ImageClassification,
}


class HubHandler:
    def initialize(self, context: Context) -> None:
        assert context.manifest is not None and context.model_yaml_config is not None
        transformers.logging.disable_progress_bar()  # It would end up in the log.
        self._options = options = HubOptions.model_validate(context.model_yaml_config["hub"])
        folder = Path(context.manifest["model"]["serializedFile"])
        self._task = _TASKS[options.task](folder, context.system_properties["device"], options)

    def handle(self, rows: list[Any], context: Context) -> list[Any]:
        if context.get_request_header(0, "describe") == "True":
            return [{"task": self._options.task, "example": self._task.example()}]
        if context.get_request_header(0, "explain") == "True":
            raise PredictionException("Hub models give no explanations", 501)
        # Every refusal comes before any work, so splitting the batch to find its request costs little.
        inputs = [
            self._task.read(row, context.get_request_header(i, "url_path")) for i, row in enumerate(rows)
        ]
        with torch.inference_mode():
            return self._task.run(inputs, context)
