"""Load a saved model's parts, and refuse a model that was not trained for its task."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ts.context import Context
from workers.hub.loading.weights import apply_adapter, check_weights
from workers.hub.options import HubOptions
from workers.optimize import Optimizer
from workers.optimize.sharing import share_weights
from workers.spec import ModelSpec

_NO_LIMIT = 1_000_000  # Tokenizers give a huge length for "unknown".
_DEFAULT_TOKEN_LIMIT = 8192


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    saved: Path
    folder: Path  # The view of `saved` that the libraries load from.
    device: str
    options: HubOptions
    context: Context
    optimizer: Optimizer

    @property
    def dtype(self) -> str:
        return self.options.dtype or ("float32" if self.device == "cpu" else "auto")

    def pretrained(self, kind: Any, **arguments: Any) -> Any:
        with self.explaining_remote_code():
            trusted = self.options.trust_remote_code
            # A model's own code may live in another repository.
            return kind.from_pretrained(
                self.folder, trust_remote_code=trusted, local_files_only=not trusted, **arguments
            )

    def model(self, kind: Any) -> Any:
        """The model on its device, ready to run."""
        self.read_json("generation_config.json")  # The library takes one that it cannot read for none.
        model = self._whole(kind, self.dtype)
        share_weights(model, self.context)
        return model.to(self.device).eval()

    def check_trained(self, kind: Any, subfolder: str = "") -> None:
        """Check a model that another library loads. In their saved dtype, weights are mapped and not read."""
        self._whole(kind, "auto", subfolder)

    def tokenizer(self, model: Any) -> Any:
        return fit_tokenizer(self.pretrained(transformers.AutoTokenizer), model)

    def read_json(self, name: str) -> Any:
        """An empty object for a file that the model does not have."""
        file = self.folder / name
        try:
            return json.loads(file.read_bytes()) if file.is_file() else {}
        except ValueError as error:
            raise ValueError(f"the model's {name} is not valid JSON: {error}") from None

    @contextlib.contextmanager
    def explaining_remote_code(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if self.options.trust_remote_code or "trust_remote_code" not in str(error):
                raise
            raise PermissionError(
                "this model needs Python code from its repository, which is not run unless you ask for it. "
                "If you trust it, pass --trust-remote-code, or set config.hub.trust_remote_code = true"
            ) from None

    def _whole(self, kind: Any, dtype: str, subfolder: str = "") -> Any:
        model, report = self.pretrained(kind, dtype=dtype, subfolder=subfolder, output_loading_info=True)
        apply_adapter(model, self.saved / subfolder)
        check_weights(model, report, self.spec.task)
        return model


def fit_tokenizer(tokenizer: Any, model: Any) -> Any:
    """Give the tokenizer the model's real limit, and both a padding token, which decoders lack."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # The library makes one up if it finds none.
        raise ValueError("the model has no tokenizer: save one in its folder with save_pretrained")
    tokenizer.model_max_length = token_limit(model, tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config := model.config.get_text_config(), "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def token_limit(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
    # RoBERTa and its kin count positions from just past the padding token.
    skipped = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    positions -= 0 if skipped is None else skipped + 1
    limit: int = min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
    return limit if limit < _NO_LIMIT else _DEFAULT_TOKEN_LIMIT
