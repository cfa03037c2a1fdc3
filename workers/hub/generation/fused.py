"""The engine's forward pass for Llama and its kin on a CPU, in fewer calls to torch.

It also lets each request attend only to its own part of the cache. The library's pass scores every new token
against the cache of every request, and then masks the others out.
"""

import itertools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ts._optimize.optimizer import Unsafe
from workers.hub.generation.adapters import Adapted, is_plain_lora, joined, routes_of

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # Their layers differ only in biases and in two norms.
_MOST_PADDING = 128  # Reading this many more tokens costs about as much as another call to attention.


def check_fusable(model: Any) -> None:
    """Raises Unsafe unless the model is made only of LoRA and the library's code that `Fused` stands for."""
    family = model.config.model_type
    if family not in FAMILIES:
        raise Unsafe(f"they are written for {', '.join(FAMILIES)}, and this is {family}")
    if getattr(model.config, "sliding_window", None):
        raise Unsafe("the model attends within a sliding window")
    known = (f"transformers.models.{family}.", "transformers.activations", "torch.nn.modules.")
    for name, module in model.named_modules():
        is_lora = isinstance(module, Adapted) or is_plain_lora(module)
        if not (is_lora or type(module).__module__.startswith(known)):
            raise Unsafe(f"{name or 'the model'} comes from {type(module).__module__}")


class _Span(NamedTuple):
    """One request's part of a step."""

    rows: range  # Its new tokens, among those of the step.
    slots: torch.Tensor  # Where all of its tokens are in the cache, the new ones last.


class _Group:
    """Requests with equally many new tokens, which share a call to attention. The longest comes first."""

    def __init__(self, spans: list[_Span], heads_per_key: int) -> None:
        self.requests, new, longest = len(spans), len(spans[0].rows), len(spans[0].slots)
        self.rows = self.requests * new
        slots = pad_sequence([span.slots for span in spans], batch_first=True, padding_value=-1)
        # Padding repeats a request's own token, since a mask would not hide a NaN of another's.
        self._slots = slots.where(slots >= 0, slots[:, :1]).flatten()
        last_seen = torch.tensor([[len(span.slots)] for span in spans]) + torch.arange(-new, 0)
        unseen = torch.arange(longest) > last_seen.repeat_interleave(heads_per_key, dim=1)[:, None, :, None]
        self._mask = torch.where(unseen, -torch.inf, 0.0) if self.rows > 1 else None

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The heads that share a key are passed as further queries, so that it is read only once."""
        _, key_heads, width = keys.shape
        shape = self.requests, -1, key_heads, width
        keys = keys.index_select(0, self._slots).view(shape).transpose(1, 2)
        values = values.index_select(0, self._slots).view(shape).transpose(1, 2)
        if self.rows > self.requests:
            queries = queries.view(self.rows, key_heads, -1).transpose(0, 1)
        queries = queries.reshape(self.requests, key_heads, -1, width)
        found = functional.scaled_dot_product_attention(queries, keys, values, self._mask)
        if self.rows > self.requests:
            found = found.reshape(key_heads, self.rows, -1).transpose(0, 1)
        return found.reshape(self.rows, -1)


def _grouped(spans: list[_Span]) -> Iterator[list[_Span]]:
    """A request that reads a prompt is alone. The others join those of about their own length."""
    yield from ([span] for span in spans if len(span.rows) > 1)
    group: list[_Span] = []
    for span in sorted((each for each in spans if len(each.rows) == 1), key=lambda each: -len(each.slots)):
        if sum(len(group[0].slots) - len(each.slots) for each in (*group, span) if group) > _MOST_PADDING:
            yield group
            group = []
        group.append(span)
    if group:
        yield group


class _Step(NamedTuple):
    """What every layer needs to know of a step."""

    groups: list[_Group]
    written: torch.Tensor  # The slots of the new tokens.
    cos: torch.Tensor
    sin: torch.Tensor  # Its first half is negated.


class _Norm:
    """RMS normalization by way of a row's length, which takes half as long as `torch.rms_norm`."""

    def __init__(self, norm: Any) -> None:
        root = math.sqrt(len(norm.weight))
        self._weight = norm.weight.detach() * root
        self._least = torch.tensor(math.sqrt(norm.variance_epsilon) * root)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        lengths: torch.Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        return hidden.div(lengths.hypot_(self._least)).mul_(self._weight)


class _Layer:
    """It is no torch module, since calling one and reading its parts takes as long as a small kernel."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._heads, self._width = attention.config.num_attention_heads, attention.head_dim
        self._rotated_heads = self._heads + attention.config.num_key_value_heads
        self._first_norm = _Norm(layer.input_layernorm)
        self._second_norm = _Norm(layer.post_attention_layernorm)
        self._head_norms = [_Norm(each) for name, each in attention.named_children() if "_norm" in name]
        self._activation = mlp.act_fn.forward
        self.products = [
            joined(attention.q_proj, attention.k_proj, attention.v_proj),
            joined(attention.o_proj),
            joined(mlp.gate_proj, mlp.up_proj),
            joined(mlp.down_proj),
        ]

    def __call__(self, hidden: torch.Tensor, step: _Step, keys: torch.Tensor, values: torch.Tensor) -> Any:
        into_attention, from_attention, into_mlp, from_mlp = self.products
        heads = into_attention.forward(self._first_norm(hidden)).view(len(hidden), -1, self._width)
        rotated, new_values = heads.tensor_split([self._rotated_heads], dim=1)
        if self._head_norms:
            parts = zip(self._head_norms, rotated.tensor_split([self._heads], dim=1), strict=True)
            rotated = torch.cat([norm(part) for norm, part in parts], dim=1)
        rotated = (rotated * step.cos).addcmul_(rotated.roll(self._width // 2, -1), step.sin)
        queries, new_keys = rotated.tensor_split([self._heads], dim=1)
        keys.index_copy_(0, step.written, new_keys)
        values.index_copy_(0, step.written, new_values)
        if len(step.groups) == 1:
            found = step.groups[0].attend(queries, keys, values)
        else:
            rows = [group.rows for group in step.groups]
            shares = zip(step.groups, queries.split_with_sizes(rows), strict=True)
            found = torch.cat([group.attend(share, keys, values) for group, share in shares])
        hidden = from_attention.forward(found).add_(hidden)
        gate, up = into_mlp.forward(self._second_norm(hidden)).chunk(2, dim=1)
        return from_mlp.forward(self._activation(gate).mul_(up)).add_(hidden)


class Fused(torch.nn.Module):
    """It shares the model's weights, and takes the arguments that the engine gives the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        check_fusable(model)
        config, body = model.config, model.model
        self._heads_per_key = config.num_attention_heads // config.num_key_value_heads
        self._embedding, self._rotation, self._head = body.embed_tokens, body.rotary_emb, model.lm_head
        self._norm, self._routes = _Norm(body.norm), routes_of(model)
        self._layers = [_Layer(layer) for layer in body.layers]
        self._products = torch.nn.ModuleList(each for layer in self._layers for each in layer.products)

    def forward(self, **batch: Any) -> Any:
        (written,), (read,) = batch["write_index"], batch["read_index"]
        read = read if len(read) else written  # The engine lists no reads if every token is new.
        rows = itertools.pairwise(batch["cu_seq_lens_q"].tolist())
        slots = itertools.pairwise(batch["cu_seq_lens_k"]["full_attention"].tolist())
        spans = [_Span(range(*new), read[slice(*every)]) for new, every in zip(rows, slots, strict=True)]
        groups = list(_grouped(spans))
        order = torch.tensor([row for group in groups for span in group for row in span.rows])

        tokens = batch["input_ids"][0, order]
        hidden = self._embedding(self._routes.follow(tokens) if self._routes else tokens)
        cos, sin = (each[0, :, None] for each in self._rotation(hidden, batch["position_ids"][:, order]))
        sin[..., : sin.shape[-1] // 2].neg_()
        step = _Step([_Group(group, self._heads_per_key) for group in groups], written[order], cos, sin)
        cache = batch["cache"].cache_allocators["full_attention"]._kv_token_views
        for index, layer in enumerate(self._layers):
            hidden = layer(hidden, step, *cache[index])
        wanted = hidden[order.argsort()[batch["logits_to_keep"]]]
        return SimpleNamespace(logits=self._head(self._norm(wanted)).unsqueeze(0))
