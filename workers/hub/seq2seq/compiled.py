"""Make a Runtime look like the model that it was converted from."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from transformers import (
    LogitsProcessorList,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from ts._optimize.engines.runtime import Arrays
from workers.hub.seq2seq.runtime import Runtime

_HIDDEN = np.finfo(np.float32).min / 2  # Added to the attention's score for a token that it must not see.
_POSITIONS_AT_ONCE = 1024  # The engine keeps its largest buffers, and a larger batch is no quicker.


class CompiledModel:
    """Has the model's `get_encoder`, `generate` and call. It holds one batch, so make one for each.

    The encoder's real output stays here, as the keys and values that each layer of the decoder attends to.
    The caller gets a tensor of row numbers in its place, which it may slice or repeat in the same way.
    """

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        self._memory: Arrays = []  # Those keys and values, and then the mask of the input's padding.
        self._past: Arrays = []  # The decoder's own keys and values after its last pass.
        self._places: dict[tuple[int, ...], int] = {}  # Where those are for an input's row and some tokens.

    def get_encoder(self) -> Any:
        return self._encode

    def __call__(self, encoder_outputs: Any, decoder_input_ids: torch.Tensor, **_: Any) -> Seq2SeqLMOutput:
        self._places = {}
        return self.step(encoder_outputs, decoder_input_ids)

    def generate(self, **arguments: Any) -> Any:
        if "encoder_outputs" not in arguments:
            arguments["encoder_outputs"] = self._encode(arguments["input_ids"], arguments["attention_mask"])
        driver = copy.copy(self._model)
        # `generate` reads the signature. Without a cache of its own, it passes all tokens at every step.
        driver.forward = functools.wraps(self._model.forward)(functools.partial(self.step))
        driver._get_logits_processor = self._rules
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Between steps, torch's idle threads would spin on the engine's cores.
        try:
            return driver.generate(**arguments | {"use_cache": False})
        finally:
            torch.set_num_threads(threads)

    def _rules(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        slow = SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor
        rules = self._model._get_logits_processor(*args, **kwargs)
        return LogitsProcessorList(_Suppression(each) if type(each) in slow else each for each in rules)

    def step(self, encoder_outputs: Any, decoder_input_ids: torch.Tensor, **others: Any) -> Seq2SeqLMOutput:
        """If each sequence is one token longer than one of the last pass, only that token is scored."""
        if (mask := others.get("decoder_attention_mask")) is not None and not mask.all():
            raise NotImplementedError("the decoder's tokens are padded")
        rows, tokens = encoder_outputs[0][:, 0, 0].int().tolist(), decoder_input_ids.numpy()
        sequences = [(row, *each) for row, each in zip(rows, tokens.tolist(), strict=True)]
        parents = [self._places.get(each[:-1], -1) for each in sequences]
        known = tokens.shape[1] - 1
        if -1 in parents:
            known, parents = 0, [0] * len(rows)
            self._past = [np.empty_like(each[:1, :, :0]) for each in self._memory[:-1]]
        new = np.ascontiguousarray(tokens[:, known:])
        causal = np.triu(np.full((1, 1, new.shape[1], tokens.shape[1]), _HIDDEN), known + 1)
        inputs = [new, causal, np.array(parents), *self._past, *self._memory_of(rows)]
        logits, *self._past = self._runtime.decode(inputs)
        self._places = {each: place for place, each in enumerate(sequences)}
        return Seq2SeqLMOutput(logits=torch.from_numpy(logits.copy()))

    def _memory_of(self, rows: list[int]) -> Arrays:
        """The beams of one input share its keys and values, where torch copies them for each."""
        span = range(rows[0], rows[-1] + 1)
        if rows != [row for row in span for _ in range(len(rows) // len(span))]:
            return [each[rows] for each in self._memory]
        return [each[span.start : span.stop] for each in self._memory]

    def _encode(self, inputs: torch.Tensor, attention_mask: torch.Tensor | None = None) -> BaseModelOutput:
        if (
            not inputs.is_floating_point()
            and inputs.max() >= self._model.get_input_embeddings().num_embeddings
        ):
            raise IndexError("a token has no embedding")  # The engine would read zeros.
        masks = [] if attention_mask is None else [(attention_mask.numpy() == 0)[:, None, None] * _HIDDEN]
        arrays = [np.ascontiguousarray(inputs.numpy()), *masks]
        memory: Arrays = []
        size = max(1, _POSITIONS_AT_ONCE // inputs.shape[-1])
        for start in range(0, len(inputs), size):
            outputs = self._runtime.encode([each[start : start + size] for each in arrays])
            memory = memory or [np.empty((len(inputs), *each.shape[1:]), np.float32) for each in outputs]
            for whole, part in zip(memory, outputs, strict=True):
                whole[start : start + size] = part
        rows, _, length, _ = memory[0].shape
        self._memory = memory + (masks or [np.zeros((rows, 1, 1, length), np.float32)])
        self._places = {}
        return BaseModelOutput(torch.arange(float(rows))[:, None, None].expand(rows, length, 1))


class _Suppression:
    """The same rule, without its search of the whole vocabulary at every step, a quarter of a step's time."""

    def __init__(self, rule: Any) -> None:
        self._rule = rule
        self._penalties: torch.Tensor | None = None

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> Any:
        if type(self._rule) is SuppressTokensAtBeginLogitsProcessor:
            return self._rule(tokens, scores) if tokens.shape[-1] == self._rule.begin_index else scores
        if self._penalties is None:
            self._penalties = self._rule(tokens, torch.zeros_like(scores[:1]))
        return scores + self._penalties
