"""The base of handlers whose input is English text, looked up in a vocabulary."""

import os
import re
import string
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from ts._libraries import require
from ts.handler_utils.text_utils import get_tokenizer
from ts.torch_handler.base_handler import BaseHandler
from ts.torch_handler.contractions import CONTRACTION_MAP
from ts.utils.util import CLEANUP_REGEX

# No word boundaries, as in TorchServe: the same archive must see the same tokens.
CONTRACTIONS_PATTERN = re.compile("|".join(CONTRACTION_MAP), re.IGNORECASE | re.ASCII)

_DROP_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextHandler(BaseHandler):
    source_vocab: Any = None
    input_text: Any = None
    tokenizer: Any = staticmethod(get_tokenizer("basic_english"))

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        self.source_vocab = self._load_checkpoint(self.get_source_vocab_path(context))

    def get_source_vocab_path(self, ctx: Any) -> str:
        name = (ctx.manifest or {}).get("model", {}).get("sourceVocab") or "source_vocab.pt"
        path = os.path.join(ctx.system_properties["model_dir"], name)
        if not os.path.isfile(path):
            raise FileNotFoundError(f"A text handler needs its vocabulary: pack {name} with --extra-files")
        return path

    @cached_property
    def lig(self) -> Any:
        return require("captum.attr", "explanations").LayerIntegratedGradients(
            self.model, self.model.embedding
        )

    def _remove_html_tags(self, text: str) -> str:
        # A "<" with no ">" after it on its line costs a scan of the rest, so skip what cannot hold a tag.
        return "\n".join(_without_html(line) for line in text.split("\n"))

    def _expand_contractions(self, text: str) -> str:
        def spelled_out(match: re.Match[str]) -> str:
            words = CONTRACTION_MAP[match[0].lower()]
            return words.capitalize() if match[0][0].isupper() else words

        return CONTRACTIONS_PATTERN.sub(spelled_out, text).replace("'", "")

    def _remove_accented_characters(self, text: str) -> str:
        return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()

    def _remove_punctuation(self, text: str) -> str:
        return text.translate(_DROP_PUNCTUATION)

    _remove_puncutation = _remove_punctuation  # Older subclasses call it by TorchServe's first spelling.

    def _tokenize(self, text: str) -> list[str]:
        return list(self.tokenizer(text))

    def get_word_token(self, input_tokens: Iterable[str]) -> list[str]:
        return list(input_tokens)

    def summarize_attributions(self, attributions: torch.Tensor) -> torch.Tensor:
        shares = attributions.softmax(dim=1 if attributions.dim() == 2 else 0)
        return torch.div(shares, shares.sum(dim=-1).norm())


def _without_html(line: str) -> str:
    end = line.rfind(">") + 1
    rest = (CLEANUP_REGEX.sub("", piece) for piece in line[end:].split("<"))
    return CLEANUP_REGEX.sub("", line[:end]) + "<".join(rest)
