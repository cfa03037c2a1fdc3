"""Several LoRA adapters and their base on one engine, where their requests share steps and a cache.

Each adapter has token ids of its own: the base's, plus an offset. The engine finds a cached prefix by its
ids, so it cannot take one adapter's for another's. And the model can tell from a step's ids alone which
adapter each token is for, so a step needs no other input, and a CUDA graph replays any mix of adapters.
"""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import transformers
from torch.nn import functional

from workers.hub.adapters.folders import laid_over
from workers.hub.adapters.loading import apply_adapter, read_settings, saved_shapes
from workers.hub.generation.engine import NO_RULES
from workers.hub.generation.weights import Joined
from workers.hub.loader import Loader, local_view

_TRIAL_TOKENS = 16
_MATRIX = re.compile(r".*\.lora_[AB]\.weight")
# The other ways to start a LoRA, such as PiSSA, take it out of the base's own weights.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class Routes:
    """Which adapter each token of the current pass is for. The base is number 0."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.chosen = torch.empty(0)  # A column, with a row for each token.

    def follow(self, tokens: torch.Tensor) -> torch.Tensor:
        """Begin a pass over these tokens, and return them without their offsets."""
        self.chosen = tokens.reshape(-1, 1) // self.vocabulary
        return tokens % self.vocabulary

    def before_pass(self, _model: Any, args: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A hook, so that no part of the model sees an offset."""
        return args, batch | {"input_ids": self.follow(batch["input_ids"])}

    def __deepcopy__(self, _: Any) -> Self:
        return self  # A faster copy of the model must follow the same routes.


class Update(NamedTuple):
    """What adapters add to a linear layer. Their matrices stand side by side, as those of one wide LoRA."""

    down: torch.Tensor
    up: torch.Tensor  # It includes the scale.
    owners: torch.Tensor  # For each rank, the number of its adapter.

    @classmethod
    def of(cls, layer: Any, owner: int) -> Self:
        """From one of peft's layers."""
        down, up = (each["default"].weight.detach() for each in (layer.lora_A, layer.lora_B))
        return cls(down, up * layer.scaling["default"], torch.full([len(down)], owner, device=down.device))


class Adapted(torch.nn.Module):
    """A linear layer and its update. Without `routes`, all of the update is for every token."""

    def __init__(self, base: torch.nn.Module, update: Update, routes: Routes | None) -> None:
        super().__init__()
        self.base, self.update, self.routes = base, update, routes

    @property
    def weight(self) -> Any:
        return self.base.weight  # Some models ask a layer for its dtype in this way.

    def forward(self, input: torch.Tensor) -> Any:
        down, up, owners = self.update
        ranks = functional.linear(input.reshape(-1, input.shape[-1]).to(down.dtype), down)
        if self.routes:
            ranks = ranks.where(owners == self.routes.chosen, 0)
        output = self.base.forward(input)
        return (output + functional.linear(ranks, up).view(output.shape)).to(output.dtype)


def add_adapters(model: Any, folders: Mapping[str, Path]) -> dict[str, int]:
    """Put them all into the model, and return the offset of each. Raises ValueError if one cannot share."""
    if not folders:
        return {}
    if model.config.is_encoder_decoder:
        raise cannot_share("config.hub.adapters: the model has an encoder")
    routes, updates = Routes(len(model.get_input_embeddings().weight)), defaultdict(list)
    for number, (name, folder) in enumerate(folders.items(), 1):
        try:
            _check_plain(folder)
            tuned = apply_adapter(model, folder)
            for path, update in _updates_in(model, number).items():
                updates[path].append(update)
        except ValueError as error:
            raise ValueError(f"config.hub.adapters.{name}: {error}") from None
        tuned.unload()
    for path, each in updates.items():
        downs, ups, owners = zip(*each, strict=True)
        update = Update(torch.cat(downs), torch.cat(ups, dim=1), torch.cat(owners))
        model.set_submodule(path, Adapted(model.get_submodule(path), update, routes))
    model.register_forward_pre_hook(routes.before_pass, with_kwargs=True)
    _try_a_pass(model.eval())
    return {name: number * routes.vocabulary for number, name in enumerate(folders, 1)}


def routes_of(model: Any) -> Routes | None:
    return next((layer.routes for layer in model.modules() if isinstance(layer, Adapted)), None)


def has_own_files(folder: Path) -> bool:
    """Whether an adapter may have a tokenizer or settings. Another copy of the base's would waste memory."""
    return any(not file.name.startswith(("adapter_", "README", ".")) for file in folder.iterdir())


@contextlib.contextmanager
def own_files(loader: Loader, name: str) -> Iterator[Loader]:
    """A loader for the files that one of the model's adapters would have as a model of its own."""
    with (
        laid_over(loader.saved, loader.spec.adapters[name]) as saved,
        local_view(saved, loader.options) as view,
    ):
        yield replace(loader, saved=saved, folder=view)


def own_settings(own: Loader, model: Any, name: str) -> Any:
    if not own.read_json("generation_config.json"):
        return model.generation_config
    settings = transformers.GenerationConfig.from_pretrained(own.folder)
    vars(rest := copy.deepcopy(settings)).update(NO_RULES)
    if rules := [type(rule).__name__ for rule in model._get_logits_processor(rest)]:
        raise cannot_share(f"config.hub.adapters.{name}: its generation_config.json asks for {rules[0]}")
    return settings


def cannot_share(why: str) -> ValueError:
    return ValueError(f"{why}, so it cannot share an engine; serve each adapter as a model of its own")


def is_plain_lora(layer: Any) -> bool:
    """Whether it is a linear layer to which peft adds the product of two matrices, and nothing else."""
    kind = type(layer)
    is_linear = kind.__module__.startswith("peft.tuners.lora.") and "Linear" in kind.__name__
    return is_linear and not layer.lora_variant and layer.lora_B["default"].bias is None


def joined(*layers: Any) -> Any:
    """As `Joined`, for layers that may have adapters."""
    parts: list[Any] = [
        Adapted(each.base_layer, Update.of(each, 1), None) if is_plain_lora(each) else each for each in layers
    ]
    adapted: list[Any] = [each for each in parts if isinstance(each, Adapted)]
    base = Joined(*(each.base if each in adapted else each for each in parts))
    if not adapted:
        return base
    downs, _, owners = zip(*(each.update for each in adapted), strict=True)
    ups = [each.update.up if each in adapted else torch.empty(len(each.weight), 0) for each in parts]
    up = torch.block_diag(*ups)  # type: ignore[no-untyped-call]
    return Adapted(base, Update(torch.cat(downs), up, torch.cat(owners)), adapted[0].routes)


def _check_plain(folder: Path) -> None:
    """Anything else would change the base, and with it the answers of the other adapters."""
    settings = read_settings(folder)
    if settings.peft_type != "LORA":
        raise cannot_share(f"it is {settings.peft_type.value} and not LoRA")
    if (start := settings.init_lora_weights) not in _KEEP_THE_BASE:
        raise cannot_share(f"its init_lora_weights is {start!r}, which changes the base")
    for option in "use_dora", "modules_to_save", "layer_replication", "target_parameters":
        if getattr(settings, option):
            raise cannot_share(f"it has {option}")
    if other := next((name for name in saved_shapes(folder) if not _MATRIX.fullmatch(name)), None):
        raise cannot_share(f"it brings {other}, besides LoRA's matrices")


def _updates_in(model: Any, owner: int) -> dict[str, Update]:
    updates = {}
    for path, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            # The output layer sees only each request's last token.
            if not is_plain_lora(layer) or layer is model.get_output_embeddings():
                raise cannot_share(f"it changes {path}, which is not a plain LoRA on an inner linear layer")
            updates[path] = update = Update.of(layer, owner)
            if not (update.down.isfinite().all() and update.up.isfinite().all()):  # Zero times NaN is NaN.
                raise ValueError(f"its weights for {path} are not all finite numbers")
    return updates


@torch.no_grad()
def _try_a_pass(model: Any) -> None:
    """A layer that gets only some of the tokens, as an expert does, cannot tell whose they are."""
    try:
        model(input_ids=torch.arange(_TRIAL_TOKENS, device=model.device).unsqueeze(0), use_cache=False)
    except RuntimeError as error:
        raise cannot_share(f"config.hub.adapters: the model fails with them ({error!s:.200})") from None
