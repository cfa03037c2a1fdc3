"""What the tasks share: loading a model, and running many texts through it."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import transformers

from ts.context import Context
from workers.hub.options import HubOptions

Input = TypeVar("Input")

MAX_PASS_TOKENS = 8192  # In one forward pass, padding included; this bounds its memory.
_SHORT_TOKENS = 32  # Padding up to this length costs less than a further pass.
_NO_LIMIT = 1_000_000  # Tokenizers give a huge length for "unknown".


class Task(abc.ABC, Generic[Input]):
    """Creating one loads the model."""

    def __init__(self, folder: Path, device: str, options: HubOptions) -> None:
        self.folder = folder
        self.device = device
        self.options = options
        self.load()

    @abc.abstractmethod
    def load(self) -> None: ...

    @abc.abstractmethod
    def read(self, row: Any, url_path: str | None) -> Input:
        """Check one request, or raise its refusal."""

    @abc.abstractmethod
    def run(self, inputs: list[Input], context: Context) -> list[Any]: ...

    def example(self) -> Any:
        """A request body that works, where JSON can show one."""
        return None

    def pretrained(self, loader: Any, **arguments: Any) -> Any:
        trusted = self.options.trust_remote_code
        try:
            return loader.from_pretrained(self.folder, trust_remote_code=trusted, **arguments)
        except ValueError as error:
            if trusted or "trust_remote_code" not in str(error):
                raise
        raise PermissionError(
            "this model needs Python code from its repository, which is not run unless you ask for it. If "
            "you trust it, pass --trust-remote-code, or set config.hub.trust_remote_code = true in TOML"
        )

    def load_model(self, loader: Any) -> Any:
        dtype = self.options.dtype or ("float32" if self.device == "cpu" else "auto")
        model, report = self.pretrained(loader, dtype=dtype, output_loading_info=True)
        # The library makes up what is missing, and the answers would be noise. No task uses a lone pooler.
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"the model has no weights for {self.options.task}: it lacks {missing[:4]}")
        return model.to(self.device).eval()


class TextTask(Task[Input]):
    """A task with one forward pass for each text. A text that is too long is cut to fit."""

    def load_text_model(self, loader: Any) -> None:
        self.model = self.load_model(loader)
        self.tokenizer = self.pretrained(transformers.AutoTokenizer)
        self.max_tokens = token_limit(self.model, self.tokenizer)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def encode(self, texts: list[str], pairs: list[str] | None = None) -> list[dict[str, list[int]]]:
        columns = self.tokenizer(texts, pairs, truncation=True, max_length=self.max_tokens)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def forward(
        self, requests: list[list[dict[str, list[int]]]], step: Callable[[Any], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run `step` on the encoded texts of all requests, and give each request its rows."""
        encoded = list(itertools.chain.from_iterable(requests))
        passes = list(similar_lengths([len(text["input_ids"]) for text in encoded]))
        outputs = [
            step(self.tokenizer.pad([encoded[i] for i in indices], return_tensors="pt").to(self.device))
            for indices in passes
        ]
        order = torch.tensor(list(itertools.chain.from_iterable(passes))).argsort()
        rows = torch.cat(outputs).float().cpu()[order]
        return list(torch.split(rows, [len(texts) for texts in requests]))


def token_limit(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
    # RoBERTa and its kin count positions from just past the padding token.
    skipped = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    positions -= 0 if skipped is None else skipped + 1
    limit: int = min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
    return limit if limit < _NO_LIMIT else MAX_PASS_TOKENS


def similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Group positions into passes, so that short texts are not padded to the length of a long one."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and (
            lengths[index] * (len(group) + 1) > MAX_PASS_TOKENS
            or lengths[index] > max(2 * lengths[group[0]], _SHORT_TOKENS)
        ):
            yield group
            group = []
        group.append(index)
    yield group
