"""Many texts through one model: sorted by length, cut into passes by a token budget, and padded.

Some models, such as FNet and ConvBERT, let padding change the answer. Those get passes of one length each.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ts._optimize import shapes
from ts._optimize.checks import Judge
from ts._optimize.engines.int8 import MIN_TOKENS
from ts._optimize.model import FastModel
from ts._optimize.optimizer import Optimizer

Encoded = Mapping[str, Any]  # One text's features, such as input_ids, as sequences of one length.

# The most tokens in one pass, padding included. This bounds its memory.
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 4096, 16384
# What a further pass costs, in tokens: reading the weights again on a CPU, and idle cores on a GPU.
CPU_OVERHEAD, GPU_OVERHEAD = 48, 768
CPU_STEP = 4  # Lengths this close count as one, which keeps the planning short.
SHORTEST_BUCKET = 16
# Padding is tried up to this width at load, and used no further. Some models change their ways at a length.
MAX_PADDED_WIDTH = 512
PADDING = "padding texts to one length"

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
        self._optimizer = optimizer
        self._model = model
        self._pad = pad
        self._widest = min(max_tokens, MAX_PADDED_WIDTH)  # To which a text may be padded.
        self._left = left
        on_cpu = optimizer.device == "cpu"
        # The engine's int8 leaves very short texts to float32, so those get passes of their own.
        self._least_for_int8 = MIN_TOKENS if on_cpu and optimizer.level == "fast" else 0
        self._budget = CPU_PASS_TOKENS if on_cpu else GPU_PASS_TOKENS
        self._overhead = CPU_OVERHEAD if on_cpu else GPU_OVERHEAD
        optimizer.use("batches by token budget")

    def __call__(self, texts: Sequence[Encoded], **constants: Hashable) -> torch.Tensor:
        """One float32 row for each text, on the CPU, in the order given."""
        if len(texts) == 1:
            return torch.as_tensor(self._model(self._batch(texts), **constants)).float().cpu()
        groups = self._passes(list(map(_length, texts)))
        with torch.inference_mode():
            outputs = [self._model(self._batch([texts[i] for i in group]), **constants) for group in groups]
            order = torch.tensor(list(itertools.chain.from_iterable(groups))).argsort()
            return torch.cat(outputs).float().cpu()[order]

    def settle(self, samples: Sequence[Encoded], **constants: Hashable) -> None:
        """Find out whether the model masks padding, and then have it choose its fast paths."""
        try:
            self._try_padding(min(samples, key=_length), constants)
        except Exception as error:
            self._widest = 0
            self._optimizer.drop(PADDING, error)
            samples = [max(samples, key=_length)]
        if self._optimizer.level != "off":
            self._model(self._batch(samples), **constants)

    def _try_padding(self, text: Encoded, constants: Mapping[str, Hashable]) -> None:
        """Raises unless the text gives the same with no padding, the least and the most."""
        plainly = partial(self._model.plainly, **constants)
        expected = plainly(self._padded([text], _length(text)))
        for width in {_length(text) + 1, self._widest} if _length(text) < self._widest else ():
            Judge().compare(plainly(self._padded([text], width)), expected, self._model.noise)

    def _passes(self, lengths: Sequence[int]) -> list[list[int]]:
        """The positions of the texts in each pass. One that is too long to pad goes only with its equals."""
        kinds: dict[int, list[int]] = defaultdict(list)
        for index, length in enumerate(lengths):
            is_short = length < self._least_for_int8 and length <= self._widest
            kinds[-1 if is_short else max(length, self._widest)].append(index)
        plan = partial(shapes.passes, width_of=self._width, budget=self._budget, overhead=self._overhead)
        return [
            [kind[i] for i in group] for kind in kinds.values() for group in plan([lengths[i] for i in kind])
        ]

    def _width(self, length: int) -> int:
        few = self._model.wants_few_shapes
        wanted = shapes.bucket(length, SHORTEST_BUCKET) if few else length + -length % CPU_STEP
        return max(min(wanted, self._widest), length)

    def _batch(self, texts: Sequence[Encoded]) -> dict[str, torch.Tensor]:
        longest = max(map(_length, texts))
        return self._padded(texts, self._width(longest) if self._model.wants_few_shapes else longest)

    def _padded(self, texts: Sequence[Encoded], width: int) -> dict[str, torch.Tensor]:
        features = {}
        for name in texts[0]:
            rows = np.full((len(texts), width), self._pad.get(name) or 0, dtype=np.int64)
            for row, text in zip(rows, texts, strict=True):
                start = width - len(text[name]) if self._left else 0
                row[start : start + len(text[name])] = text[name]
            features[name] = torch.from_numpy(rows)
        return features


def text_model(
    optimizer: Optimizer,
    model: Any,
    step: Callable[..., Any],
    *,
    pad: Mapping[str, int],
    max_tokens: int,
    samples: Sequence[Encoded],
    constants: Mapping[str, Hashable],
    left: bool = False,
    vectors: bool = False,
) -> TextModel:
    """A quicker `step(model, features)`, which gives one row for each text. It takes unpadded texts.

    `samples` and `constants` are the model's inputs for `SAMPLE_TEXTS`.
    """
    fast = FastModel(optimizer, model, step, batched=True, private=True, vectors=vectors, channels_last=False)
    texts = TextModel(optimizer, fast, pad, max_tokens, left=left)
    texts.settle(samples, **constants)
    return texts


def _length(text: Encoded) -> int:
    return len(text["input_ids"])
