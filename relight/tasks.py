"""Declaring what a handler does, so that the clients made for that task can call it."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

TaskName = Literal[
    "embeddings",
    "reranking",
    "text-generation",
    "text-classification",
    "zero-shot-classification",
    "token-classification",
    "question-answering",
    "summarization",
    "translation",
    "automatic-speech-recognition",
    "image-classification",
    "object-detection",
    "image-feature-extraction",
]
TASK_ATTRIBUTE = "__relight_task__"


def task(name: str) -> Callable[[Handler], Handler]:
    """Decorate `predict`, or its class, with a task such as "embeddings" or "text-generation"."""
    if not isinstance(name, str):
        raise TypeError('relight.task takes the name of a task, as in @relight.task("embeddings")')

    def declare(handler: Handler) -> Handler:
        setattr(handler, TASK_ATTRIBUTE, name)
        return handler

    return declare
