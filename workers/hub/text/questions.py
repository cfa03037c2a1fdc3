"""Question answering: the span of a context that best answers a question. transformers has no pipeline."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from typing_extensions import TypedDict

from relight import Request
from workers.description import Facts
from workers.hub.forms import MAX_TEXTS, QuestionForm
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, refusal
from workers.hub.text.encoders import TokenEncoder, Tokens

# What SQuAD models are trained with.
WINDOW_TOKENS = 384
SHARED_TOKENS = 128

Span = tuple[int, int]  # Characters of the context.


class Answer(TypedDict):
    answer: str
    score: float
    start: int
    end: int


class _Window(NamedTuple):
    first: int  # The position of its first token of the context.
    spans: list[Span]  # For that token, and each of the context's after it.


class _Question(NamedTuple):
    form: QuestionForm
    tokens: Tokens
    windows: list[_Window]


class QuestionAnswering(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self.encoder = TokenEncoder(loader, transformers.AutoModelForQuestionAnswering, _start_and_end)
        return self.encoder.facts()

    def prepare(self, form: QuestionForm) -> _Question:
        width, stride = self._sizes(form)
        features = self.encoder.tokenizer(
            [(form.question, form.context)],
            truncation="only_second",
            max_length=width,
            stride=stride,
            return_overflowing_tokens=True,
        )
        if len(features.pop("overflow_to_sample_mapping")) > MAX_TEXTS:
            raise refusal(f"context: it may fill at most {MAX_TEXTS} of the model's windows")
        if 1 not in features.sequence_ids(0):
            raise refusal("context: it has no words")
        windows = [_window(encoding, form.align_to_words) for encoding in features.encodings]
        return _Question(form, Tokens.of(features), windows)

    def predict(self, batch: list[_Question], requests: list[Request]) -> list[Answer | list[Answer]]:
        return list(map(self._best, batch, self.encoder.run(batch, requests)))

    def _best(self, prepared: _Question, output: np.ndarray) -> Answer | list[Answer]:
        form = prepared.form
        scores: dict[Span, float] = {}
        no_answer = 1.0
        for window, logits in zip(prepared.windows, output, strict=True):
            # The first token stands for "no answer". The question's tokens take no share of the probability.
            kept = logits[[0, *range(window.first, window.first + len(window.spans))]]
            starts, ends = torch.from_numpy(kept).softmax(dim=0).T
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            for span, score in _best_spans(starts[1:], ends[1:], window.spans, form):
                scores[span] = max(score, scores.get(span, 0))
        if form.handle_impossible_answer:
            scores[0, 0] = no_answer
        best = sorted(scores.items(), key=lambda item: -item[1])[: form.top_k]
        answers = [_answer(form.context, span, score) for span, score in best]
        return answers if form.top_k > 1 else answers[0]

    def _sizes(self, form: QuestionForm) -> tuple[int, int]:
        """A window's tokens, and how many it shares with the next. Each window must be mostly new context."""
        limit, tokenizer = self.encoder.max_tokens, self.encoder.tokenizer
        width = form.max_seq_len or min(WINDOW_TOKENS, limit)
        if width > limit:
            raise refusal(f"max_seq_len: at most {limit} for this model")
        asked = len(tokenizer.tokenize(form.question)) + tokenizer.num_special_tokens_to_add(pair=True)
        if asked > width // 2:
            raise refusal(f"question: it takes {asked} tokens, which is over half of max_seq_len ({width})")
        most = (width - asked) // 2
        if (form.doc_stride or 0) > most:
            raise refusal(f"doc_stride: at most {most} with this question and max_seq_len")
        return width, min(SHARED_TOKENS, most) if form.doc_stride is None else form.doc_stride


def _start_and_end(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    output = model(**batch)
    return torch.stack([output.start_logits, output.end_logits], dim=2)


def _window(encoding: Any, whole_words: bool) -> _Window:
    first, count = encoding.sequence_ids.index(1), encoding.sequence_ids.count(1)
    if not whole_words:
        return _Window(first, encoding.offsets[first : first + count])
    words = encoding.word_ids[first : first + count]
    spans = {word: encoding.word_to_chars(word, sequence_index=1) for word in set(words)}
    return _Window(first, [spans[word] for word in words])


def _best_spans(
    starts: torch.Tensor, ends: torch.Tensor, spans: list[Span], form: QuestionForm
) -> Iterator[tuple[Span, float]]:
    """The window's `top_k` different spans. Several runs of tokens can be the same words."""
    scores = starts.outer(ends).triu().tril(min(form.max_answer_len, len(spans)) - 1).flatten()
    seen: set[Span] = set()
    candidates = scores.topk(min(len(scores), 16 * form.top_k))
    for score, position in zip(candidates.values.tolist(), candidates.indices.tolist(), strict=True):
        start, end = divmod(position, len(spans))
        span = spans[start][0], spans[end][1]
        if 0 <= end - start < form.max_answer_len and span not in seen:
            seen.add(span)
            yield span, score


def _answer(context: str, span: Span, score: float) -> Answer:
    text = context[span[0] : span[1]].lstrip()  # Some tokenizers count a word's space as part of it.
    return {"answer": text, "score": score, "start": span[1] - len(text), "end": span[1]}
