"""Export a model's own layers as two graphs: its encoder, and one pass of its decoder."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def export(model: Any, sample: list[Tensor]) -> list[Any]:
    """`sample` has the encoder's input for two rows, and its mask if it is text."""
    from ts._optimize.engines.export import to_openvino  # Only the converter needs torch's compiler.

    any_size = torch.export.Dim.DYNAMIC  # The export fails if the model's code depends on such a size.
    is_text = len(sample) > 1
    length = any_size if is_text else torch.export.Dim.STATIC
    inputs = [sample[0], torch.zeros_like(sample[1][:, None, None].float())] if is_text else sample
    input_sizes = [{0: any_size, 1: length}, {0: any_size, 3: length}][: len(inputs)]
    encoder = _Encoder(model)
    memory = encoder(inputs)
    rows, heads, positions, width = memory[0].shape
    # The sizes differ from each other and from 1, so that none is taken for a rule.
    past = [torch.zeros(7, heads, 5, width) for _ in memory]
    tokens, parents = torch.zeros(3 * rows, 4, dtype=torch.long), torch.arange(3 * rows)
    step = tokens, torch.zeros(1, 1, 4, 9), parents, past, memory, torch.zeros(rows, 1, 1, positions)
    step_sizes = (
        {0: any_size, 1: any_size},
        {2: any_size, 3: any_size},
        {0: any_size},
        [{0: any_size, 2: any_size} for _ in past],
        [{0: any_size, 2: length} for _ in memory],
        {0: any_size, 3: length},
    )
    programs = (
        torch.export.export(encoder, (inputs,), dynamic_shapes=(input_sizes,)),
        torch.export.export(_Decoder(model), step, dynamic_shapes=step_sizes),
    )
    return list(map(to_openvino, programs))


class _Encoder(torch.nn.Module):
    """Gives the keys and values that the decoder's layers make of the input."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        with _attention(self.model, _attend):
            # This pass of the decoder only fills the cache. The rest of it is left out of the graph.
            self.model(
                encoder_outputs=self.model.get_encoder()(*inputs),
                decoder_input_ids=torch.zeros(inputs[0].shape[0], 1, dtype=torch.long),
                decoder_attention_mask=torch.zeros(1, 1, 1, 1),
                cache=cache,
                use_cache=True,
            )
        return [each.contiguous() for each in _tensors(cache.cross_attention_cache)]


class _Decoder(torch.nn.Module):
    """Gives the scores after each new token, and then the `past` of the next pass.

    `parents` says which row of `past` each row of `tokens` continues. `memory` is the encoder's output, and
    has one row for all the beams of an input.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        tokens: Tensor,
        causal: Tensor,
        parents: Tensor,
        past: list[Tensor],
        memory: list[Tensor],
        padding: Tensor,
    ) -> list[Tensor]:
        cache = EncoderDecoderCache(_cache([each.index_select(0, parents) for each in past]), _cache(memory))
        with _attention(self.model, functools.partial(_attend_in_decoder, memory, padding)):
            output = self.model(
                encoder_outputs=(memory[0][:, 0],),  # With a full cache, only its shape is read.
                attention_mask=padding,
                decoder_input_ids=tokens,
                decoder_attention_mask=causal,
                cache=cache,
                use_cache=True,
            )
        return [output.logits, *_tensors(cache.self_attention_cache)]


@contextlib.contextmanager
def _attention(model: Any, function: Any) -> Iterator[None]:
    """This changes every model of the process, which is the converter's."""
    ALL_ATTENTION_FUNCTIONS[model.config._attn_implementation] = function
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[model.config._attn_implementation]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if (bias := options.get("position_bias")) is not None:
        mask = bias if mask is None else mask + bias
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=options["scaling"]).transpose(1, 2), None


def _attend_in_decoder(
    memory: list[Tensor],
    padding: Tensor,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    beams, heads, length, width = query.shape
    if any(key is each for each in memory):
        # An input's beams attend to it as if they were the tokens of one sequence.
        query, mask = query.transpose(1, 2).reshape(key.shape[0], -1, heads, width).transpose(1, 2), padding
    elif (bias := options.get("position_bias")) is not None:
        mask = mask + bias
    weights = (query * options["scaling"] @ key.transpose(2, 3) + mask).softmax(-1)
    return (weights @ value).transpose(1, 2).reshape(beams, length, heads, width), None


def _cache(tensors: list[Tensor]) -> Any:
    cache = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        cache.layers.append(layer := DynamicLayer())
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values  # `update` would copy them at each step.
    return cache


def _tensors(cache: Any) -> list[Tensor]:
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]
