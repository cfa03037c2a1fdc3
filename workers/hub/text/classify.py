"""Text classification, with the model's labels or with the request's. Both answer `{label: score}`."""

from typing import Any

import numpy as np
import torch
import transformers

from workers.hub.forms import MAX_TEXT_CHARS, MAX_TEXTS, ClassifyForm, ZeroShotForm
from workers.hub.inputs import as_object, parse, refusal
from workers.hub.labels import Labels
from workers.hub.loading import Loader
from workers.hub.text.base import Asked, TextTask, sent_a_list
from workers.hub.text.encoders import PlainEncoder, logits_of
from workers.hub.text.tokens import Tokens

MAX_PAIRED_CHARS = 10 * MAX_TEXT_CHARS  # Each text is tokenized again for each label.


class TextClassification(TextTask[Asked[ClassifyForm]]):
    def __init__(self, loader: Loader) -> None:
        self.encoder = PlainEncoder(loader, transformers.AutoModelForSequenceClassification, logits_of)
        self._labels = Labels(self.encoder.model.config, loader.options.top_k)

    def prepare(self, row: Any) -> Asked[ClassifyForm]:
        values = as_object(row, "inputs")
        form = parse(ClassifyForm, values)
        if form.text_pair and len(form.text_pair) != len(form.inputs):
            raise refusal("text_pair must have one text for each of the inputs")
        pairs = list(zip(form.inputs, form.text_pair, strict=True)) if form.text_pair else None
        return Asked(form, self.encoder.tokenize(pairs or form.inputs, form), sent_a_list(values))

    def answer(self, prepared: Asked[ClassifyForm], output: np.ndarray) -> Any:
        answers = self._labels(torch.from_numpy(output), prepared.form)
        return answers if prepared.as_list else answers[0]

    def most_reply_bytes(self, prepared: Asked[ClassifyForm], number_bytes: int) -> int:
        return len(prepared.tokens.texts) * self._labels.most_bytes(prepared.form)


class ZeroShotClassification(TextTask[Asked[ZeroShotForm]]):
    """A model that judges entailment is asked whether each text implies each label."""

    def __init__(self, loader: Loader) -> None:
        self.encoder = PlainEncoder(loader, transformers.AutoModelForSequenceClassification, logits_of)
        self._pipeline = transformers.ZeroShotClassificationPipeline(
            model=self.encoder.model, tokenizer=self.encoder.tokenizer, device=loader.device
        )
        if self._pipeline.entailment_id == -1:
            labels = list(self.encoder.model.config.label2id)[:5]
            raise ValueError(
                f"zero-shot classification needs a label for entailment, and the model has {labels}"
            )

    def prepare(self, row: Any) -> Asked[ZeroShotForm]:
        values = as_object(row, "inputs")
        form = parse(ZeroShotForm, values)
        labels = form.candidate_labels = list(dict.fromkeys(form.candidate_labels))
        if form.hypothesis_template.count("{}") != 1:
            raise refusal("hypothesis_template: it needs one {} where the label goes")
        if len(labels) * len(form.inputs) > MAX_TEXTS:
            raise refusal(f"A request may have at most {MAX_TEXTS} pairs of a text and a label")
        if len(labels) * sum(map(len, form.inputs)) > MAX_PAIRED_CHARS:
            raise refusal(
                f"The texts' characters times the number of labels may be at most {MAX_PAIRED_CHARS}"
            )
        # Not `format`, which would let a request ask for a field a gigabyte wide.
        hypotheses = [form.hypothesis_template.replace("{}", label) for label in labels]
        tokenizer, room = self.encoder.tokenizer, self.encoder.max_tokens // 2
        if max(Tokens.of(tokenizer(hypotheses, verbose=False)).lengths) > room:
            raise refusal(f"candidate_labels: a label in its template may have at most {room} tokens")
        pairs = [(text, hypothesis) for text in form.inputs for hypothesis in hypotheses]
        # The longer side of a pair is cut first, so a hypothesis that fits in half of the room stays whole.
        return Asked(form, self.encoder.tokenize(pairs, form), sent_a_list(values))

    def answer(self, prepared: Asked[ZeroShotForm], output: np.ndarray) -> Any:
        form = prepared.form
        logits = torch.from_numpy(output).reshape(len(form.inputs), len(form.candidate_labels), 1, -1)
        answers = []
        for text, rows in zip(form.inputs, logits, strict=True):
            judged = [
                {"sequence": text, "candidate_label": label, "logits": row}
                for label, row in zip(form.candidate_labels, rows, strict=True)
            ]
            ranked = self._pipeline.postprocess(judged, multi_label=form.multi_label)
            answers.append(dict(zip(ranked["labels"], ranked["scores"], strict=True)))
        return answers if prepared.as_list else answers[0]
