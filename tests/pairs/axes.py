"""The three things that the table crosses. A row has one kind of handler, one protocol, and some features."""

from collections.abc import Callable
from dataclasses import dataclass, field

GENERATION, EMBEDDINGS, RERANKING = "text-generation", "embeddings", "reranking"
SPEECH, CLASSIFICATION = "automatic-speech-recognition", "text-classification"
NO_TASK = ""


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    name: str
    config: dict = field(default_factory=dict, kw_only=True)  # What it adds to model-config.yaml.
    slow: bool = field(default=False, kw_only=True)  # Its rows are left to `make test-slow`.

    def __repr__(self):
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Kind(Part):
    """Its source is handlers/NAME.py, unless it is a hub model."""

    # It does the first that the protocol takes.
    tasks: tuple = (NO_TASK, GENERATION, EMBEDDINGS, RERANKING, SPEECH, CLASSIFICATION)
    names_its_task: bool = False  # Otherwise the setting `task` does.
    hub: bool = False
    is_engine: bool = False  # Its source stands in for the program `vllm`, and it speaks only OpenAI's API.


@dataclass(frozen=True, eq=False, repr=False)
class Protocol(Part):
    ask: Callable  # Given a `Client` and a question, it returns the answer.
    tasks: tuple = (NO_TASK, GENERATION, EMBEDDINGS)


@dataclass(frozen=True, eq=False, repr=False)
class Feature(Part):
    prove: Callable  # Given a `Trial`, it puts the feature to use, and fails unless it is really on.
    server: dict = field(default_factory=dict)  # What it adds to the server's settings.
    version: str = ""  # A further version of the model that it needs.
