"""From token vectors to one vector, as a sentence-transformers model's own files describe it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ts.torch_handler._checkpoints import load_checkpoint

Step = Callable[[Tensor], Tensor]


def _weighted_sum(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights.unsqueeze(2)).sum(dim=1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _weighted_sum(tokens, weights) / weights.sum(dim=1, keepdim=True).clamp(min=1)


def _at(tokens: Tensor, positions: Tensor) -> Tensor:
    return tokens[torch.arange(len(tokens)), positions]


# By name, with the flag that older files use, in the order of joining. Padding may be on either side.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens, mask: _at(tokens, mask.argmax(dim=1))),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask.unsqueeze(2) == 0, -1e9).amax(dim=1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda tokens, mask: _weighted_sum(tokens, mask) / mask.sum(dim=1, keepdim=True).clamp(min=1).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda tokens, mask: _mean(tokens, mask.cumsum(dim=1) * mask)),
    "lasttoken": ("lasttoken", lambda tokens, mask: _at(tokens, mask.cumsum(dim=1).argmax(dim=1))),
}


class Pooling:
    """The modules after the transformer. A model without modules.json gets the mean of its tokens."""

    def __init__(self, folder: Path, device: str) -> None:
        self.modes = ["mean"]
        self.includes_prompt = True
        self._steps: list[Step] = []
        for module in read_json(folder / "modules.json") or []:
            kind, path = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                self._read_modes(read_json(path / "config.json"))
            elif kind == "Dense":
                self._steps.append(_dense(path, device))
            elif kind == "Normalize":
                self._steps.append(torch.nn.functional.normalize)
            elif kind != "Transformer" or path != folder:
                raise ValueError(f"the sentence-transformers module {module['type']} is not supported")

    def __call__(self, tokens: Tensor, mask: Tensor) -> Tensor:
        vectors = torch.cat([_MODES[mode][1](tokens.float(), mask) for mode in self.modes], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors

    def _read_modes(self, config: dict[str, Any]) -> None:
        flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged
        self.modes = [modes] if isinstance(modes, str) else modes
        self.includes_prompt = config.get("include_prompt", True)
        if not self.modes or not _MODES.keys() >= set(self.modes):
            raise ValueError(f"the pooling mode {modes!r} is not one of {', '.join(_MODES)}")


def _dense(folder: Path, device: str) -> Step:
    config = read_json(folder / "config.json")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
    file = next(folder.glob("*.safetensors"), folder / "pytorch_model.bin")
    weights = load_checkpoint(file, "cpu", trust_pickle=False)
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    # Only ever looked up in torch.nn: importing what the file names would be running remote code.
    activation = getattr(torch.nn, config.get("activation_function", "Tanh").rpartition(".")[2])
    return torch.nn.Sequential(linear, activation()).to(device)


def read_json(file: Path) -> Any:
    """An empty object for a file that the model does not have."""
    return json.loads(file.read_bytes()) if file.is_file() else {}
