from itertools import accumulate, chain
from typing import Any

import torch

from ts.handler_utils.text_utils import ngrams_iterator
from ts.handler_utils.timer import timed
from ts.torch_handler._inputs import payload, read_text, target_class
from ts.torch_handler.text_handler import TextHandler
from ts.utils.util import PredictionException, map_class_to_label

MAX_EXPLAINED_WORDS = 1000  # An explanation runs the whole text once for each word.


class _Encoded(tuple[torch.Tensor, list[str]]):
    """A batch. It unpacks as `ids, words`, which is what subclasses written for TorchServe expect."""

    offsets: list[int]
    texts: list[list[str]]


class TextClassifier(TextHandler):
    """Calls a bag-of-n-grams model as `model(ids, offsets)`, and answers `{label: probability}`."""

    ngrams = 2
    _fixed_shapes = False

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        self._check_labels(lambda: [torch.tensor([0]), torch.tensor([0])])

    @timed
    def preprocess(self, data: Any) -> Any:
        return self._encode([self._words(read_text(payload(row))) for row in data])

    def _words(self, text: str) -> list[str]:
        text = self._expand_contractions(self._remove_html_tags(text).lower())
        return self._tokenize(self._remove_punctuation(self._remove_accented_characters(text)))

    def _encode(self, texts: list[list[str]]) -> _Encoded:
        rows = [self._ids(words) for words in texts]
        ids = torch.tensor(list(chain.from_iterable(rows)), dtype=torch.long, device=self.device)
        batch = _Encoded((ids, list(chain.from_iterable(texts))))
        batch.offsets = [0, *accumulate(len(row) for row in rows[:-1])]
        batch.texts = texts
        return batch

    def _ids(self, words: list[str]) -> list[int]:
        vocabulary, tokens = self.source_vocab, ngrams_iterator(words, self.ngrams)
        if not isinstance(vocabulary, dict):  # A vocabulary object has its own rule for unknown tokens.
            return [vocabulary[token] for token in tokens]
        # Never index a defaultdict with a client's words: it would keep every one.
        default_factory = getattr(vocabulary, "default_factory", None)
        if default_factory is None and hasattr(vocabulary, "__missing__"):
            return [vocabulary[token] for token in tokens]
        unknown = default_factory() if default_factory else vocabulary.get("<unk>")
        return [found for token in tokens if (found := vocabulary.get(token, unknown)) is not None]

    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        offsets = torch.tensor(getattr(data, "offsets", [0]), device=self.device)
        return super().inference(data[0], offsets, *args, **kwargs)

    @timed
    def postprocess(self, data: Any) -> Any:
        return map_class_to_label(data.softmax(dim=-1).tolist(), self.mapping)

    def get_insights(self, text_preprocess: Any, _: Any, target: Any = 0) -> Any:
        """For each word, how far the probability of `target` falls when that word is left out."""
        texts = getattr(text_preprocess, "texts", [text_preprocess[1]])
        return [
            {"importances": [self._importances(words, target_class(target))], "words": words}
            for words in texts
        ]

    def _importances(self, words: list[str], target: int) -> Any:
        if len(words) > MAX_EXPLAINED_WORDS:
            message = f"The text has {len(words)} words; at most {MAX_EXPLAINED_WORDS} can be explained"
            raise PredictionException(message, 400)
        shortened = [words[:index] + words[index + 1 :] for index in range(len(words))]
        probabilities = self.inference(self._encode([words, *shortened])).softmax(dim=-1)
        if target not in range(probabilities.shape[1]):
            raise PredictionException(
                f"The target must be a class from 0 to {probabilities.shape[1] - 1}", 400
            )
        return (probabilities[0, target] - probabilities[1:, target]).tolist()
