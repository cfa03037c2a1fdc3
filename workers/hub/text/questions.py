"""Question answering: the span of a context that best answers a question. transformers has no pipeline."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from typing_extensions import TypedDict

from relight import Request
from workers.description import Facts
from workers.hub.forms import QuestionForm
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, refusal
from workers.hub.text.encoders import TokenEncoder, Tokens
from workers.hub.text.lengths import shorten
from workers.hub.text.windows import Frame, Window

# What SQuAD models are trained with.
WINDOW_TOKENS = 384
SHARED_TOKENS = 128

Span = tuple[int, int]  # Characters of the context.


class Answer(TypedDict):
    answer: str
    score: float
    start: int
    end: int


class _Question(NamedTuple):
    form: QuestionForm
    tokens: Tokens
    windows: list[Window]


class QuestionAnswering(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self.encoder = TokenEncoder(loader, transformers.AutoModelForQuestionAnswering, _start_and_end)
        return self.encoder.facts()

    def prepare(self, form: QuestionForm, request: Request) -> _Question:
        limit = self.encoder.max_tokens
        width = form.max_seq_len or min(WINDOW_TOKENS, limit)
        if width > limit:
            raise refusal(f"max_seq_len: at most {limit} for this model")
        # Each window must be mostly new context.
        question = shorten(self.encoder.count, form.question, width)
        frame = Frame(self.encoder.tokenizer, question)
        if frame.length > width // 2:
            asked = frame.length if question == form.question else f"more than {width}"
            raise refusal(f"question: it takes {asked} tokens, which is over half of max_seq_len ({width})")
        most = (width - frame.length) // 2
        if (form.doc_stride or 0) > most:
            raise refusal(f"doc_stride: at most {most} with this question and max_seq_len")
        stride = min(SHARED_TOKENS, most) if form.doc_stride is None else form.doc_stride
        windows, tokens = frame.windows([form.context], width, stride)
        if not len(windows[0].tokens):
            raise refusal("context: it has no words")
        return _Question(form, tokens.counted_in(request), windows)

    def predict(self, batch: list[_Question], requests: list[Request]) -> list[Answer | list[Answer]]:
        return list(map(self._best, batch, self.encoder.run(batch, requests)))

    def _best(self, prepared: _Question, output: np.ndarray) -> Answer | list[Answer]:
        form = prepared.form
        scores: dict[Span, float] = {}
        no_answer = 1.0
        for window, logits in zip(prepared.windows, output, strict=True):
            # The first token stands for "no answer". The question's tokens take no share of the probability.
            kept = logits[[0, *range(window.first, window.first + len(window.tokens))]]
            starts, ends = torch.from_numpy(kept).softmax(dim=0).T
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            for span, score in _best_spans(starts[1:], ends[1:], _spans(window, form.align_to_words), form):
                scores[span] = max(score, scores.get(span, 0))
            scores = _highest(scores, form.top_k)
        if form.handle_impossible_answer:
            scores = _highest(scores | {(0, 0): no_answer}, form.top_k)
        answers = [_answer(form.context, span, score) for span, score in scores.items()]
        return answers if form.top_k > 1 else answers[0]


def _start_and_end(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    output = model(**batch)
    return torch.stack([output.start_logits, output.end_logits], dim=2)


def _spans(window: Window, whole_words: bool) -> list[Span]:
    """For each token of the context, where it stands, or where the window's part of its word does."""
    starts, ends = window.tokens["start"], window.tokens["end"]
    if whole_words:
        words = window.tokens["opens_word"].cumsum()
        starts, ends = starts[words.searchsorted(words)], ends[words.searchsorted(words, "right") - 1]
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _highest(scores: dict[Span, float], count: int) -> dict[Span, float]:
    return dict(sorted(scores.items(), key=lambda item: -item[1])[:count])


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
