"""Many texts through one model: sorted by length, cut into passes by a token budget, and padded."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ts._optimize import shapes
from ts._optimize.model import FastModel
from ts._optimize.optimizer import Optimizer

Encoded = Mapping[str, Any]  # One text's features, such as input_ids, as sequences of one length.

# The most tokens in one pass, padding included. This bounds its memory.
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 4096, 16384
# What a further pass costs, in tokens: reading the weights again on a CPU, and idle cores on a GPU.
CPU_OVERHEAD, GPU_OVERHEAD = 48, 768
CPU_STEP = 4  # Lengths this close count as one, which keeps the planning short.
SHORTEST_BUCKET = 16

# Fast paths are chosen on these while the model loads, so that the choice depends on no client.
SAMPLE_TEXTS = [
    "Yes",  # The shortest texts lose most to rounding.
    "help",
    "Why not?",
    "Where is the nearest station?",
    "The committee met on 3 March 2021, and agreed to spend $4.5 million on new schools.",
    "She did not like the film at all, although her friends had found it wonderful.",
    "def add(a, b): return a + b",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "Das Wetter ist heute schön, aber morgen soll es regnen.",
    "cheap flights london to new york!!",
]


class TextModel:
    def __init__(
        self, optimizer: Optimizer, model: FastModel, pad: Mapping[str, int], max_tokens: int, *, left: bool
    ) -> None:
        self._model = model
        self._pad = pad
        self._max_tokens = max_tokens
        self._left = left
        on_cpu = optimizer.device == "cpu"
        self._budget = CPU_PASS_TOKENS if on_cpu else GPU_PASS_TOKENS
        self._overhead = CPU_OVERHEAD if on_cpu else GPU_OVERHEAD
        optimizer.use("batches by token budget")

    def __call__(self, texts: Sequence[Encoded], **constants: Hashable) -> torch.Tensor:
        """One float32 row for each text, on the CPU, in the order given."""
        lengths = list(map(_length, texts))
        groups = shapes.passes(lengths, self._width, budget=self._budget, overhead=self._overhead)
        with torch.inference_mode():
            outputs = [self._model(self._padded([texts[i] for i in group]), **constants) for group in groups]
            order = torch.tensor(list(itertools.chain.from_iterable(groups))).argsort()
            return torch.cat(outputs).float().cpu()[order]

    def settle(self, samples: Sequence[Encoded]) -> None:
        self._model(self._padded(samples))

    def _width(self, length: int) -> int:
        if self._model.wants_few_shapes:
            return max(min(shapes.bucket(length, SHORTEST_BUCKET), self._max_tokens), length)
        return length + -length % CPU_STEP

    def _padded(self, texts: Sequence[Encoded]) -> dict[str, torch.Tensor]:
        longest = max(map(_length, texts))
        width = self._width(longest) if self._model.wants_few_shapes else longest
        features = {}
        for name in texts[0]:
            rows = np.full((len(texts), width), self._pad.get(name) or 0, dtype=np.int64)
            for row, text in zip(rows, texts, strict=True):
                start = width - len(text[name]) if self._left else 0
                row[start : start + len(text[name])] = text[name]
            features[name] = torch.from_numpy(rows)
        return features


def _length(text: Encoded) -> int:
    return len(text["input_ids"])
