"""Text classification, with the model's labels or with the request's. Both answer `{label: score}`."""

import numpy as np
import torch
import transformers

from relight import Request
from workers.description import Facts
from workers.hub.forms import MAX_TEXT_CHARS, MAX_TEXTS, ClassifyForm, ZeroShotForm, like, listed
from workers.hub.labels import Labels, Scores, clean_labels
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, add_up, refusal
from workers.hub.text.encoders import PlainEncoder, Tokenized, logits_of

MAX_PAIRED_CHARS = 10 * MAX_TEXT_CHARS  # Each text is tokenized again for each label.


class TextClassification(HubHandler):
    def build(self, loader: Loader) -> Facts:
        self.encoder = PlainEncoder(loader, transformers.AutoModelForSequenceClassification, logits_of)
        self._labels = Labels(self.encoder.model.config, loader.options.top_k)
        return self.encoder.facts(labels=self._labels.names)

    def prepare(self, form: ClassifyForm, request: Request) -> Tokenized[ClassifyForm]:
        texts = listed(form.inputs)
        if form.text_pair and len(form.text_pair) != len(texts):
            raise refusal("text_pair must have one text for each of the inputs")
        request.reserve(size=len(texts) * self._labels.most_bytes(form))
        pairs = list(zip(texts, form.text_pair, strict=True)) if form.text_pair else None
        return Tokenized(form, self.encoder.tokenize(pairs or texts, form).counted_in(request))

    def predict(
        self, batch: list[Tokenized[ClassifyForm]], requests: list[Request]
    ) -> list[Scores | list[Scores]]:
        return [
            like(form.inputs, self._labels(torch.from_numpy(logits), form))
            for (form, _), logits in zip(batch, self.encoder.run(batch, requests), strict=True)
        ]


class ZeroShotClassification(HubHandler):
    """A model that judges entailment is asked whether each text implies each label."""

    def build(self, loader: Loader) -> Facts:
        self.encoder = PlainEncoder(loader, transformers.AutoModelForSequenceClassification, logits_of)
        clean_labels(self.encoder.model.config)
        self._pipeline = transformers.ZeroShotClassificationPipeline(
            model=self.encoder.model, tokenizer=self.encoder.tokenizer, device=loader.device
        )
        if self._pipeline.entailment_id == -1:
            labels = list(self.encoder.model.config.label2id)[:5]
            raise ValueError(
                f"zero-shot classification needs a label for entailment, and the model has {labels}"
            )
        return self.encoder.facts()

    def prepare(self, form: ZeroShotForm, request: Request) -> Tokenized[ZeroShotForm]:
        texts = listed(form.inputs)
        labels = form.candidate_labels = list(dict.fromkeys(form.candidate_labels))
        if form.hypothesis_template.count("{}") != 1:
            raise refusal("hypothesis_template: it needs one {} where the label goes")
        if len(labels) * len(texts) > MAX_TEXTS:
            raise refusal(f"A request may have at most {MAX_TEXTS} pairs of a text and a label")
        if add_up(request, "characters", len(labels) * sum(map(len, texts))) > MAX_PAIRED_CHARS:
            raise refusal(
                f"The texts' characters times the number of labels may be at most {MAX_PAIRED_CHARS}"
            )
        self.encoder.check_repeats(texts, len(labels), "The texts' tokens times the number of labels")
        # Not `format`, which would let a request ask for a field a gigabyte wide.
        hypotheses = [form.hypothesis_template.replace("{}", label) for label in labels]
        room = self.encoder.max_tokens // 2
        special = self.encoder.tokenizer.num_special_tokens_to_add()
        if any(self.encoder.count(hypothesis) + special > room for hypothesis in hypotheses):
            raise refusal(f"candidate_labels: a label in its template may have at most {room} tokens")
        pairs = [(text, hypothesis) for text in texts for hypothesis in hypotheses]
        # The longer side of a pair is cut first, so a hypothesis that fits in half of the room stays whole.
        return Tokenized(form, self.encoder.tokenize(pairs, form).counted_in(request))

    def predict(
        self, batch: list[Tokenized[ZeroShotForm]], requests: list[Request]
    ) -> list[Scores | list[Scores]]:
        return [
            like(form.inputs, self._scores(form, logits))
            for (form, _), logits in zip(batch, self.encoder.run(batch, requests), strict=True)
        ]

    def _scores(self, form: ZeroShotForm, output: np.ndarray) -> list[Scores]:
        texts = listed(form.inputs)
        logits = torch.from_numpy(output).reshape(len(texts), len(form.candidate_labels), 1, -1)
        answers = []
        for text, rows in zip(texts, logits, strict=True):
            judged = [
                {"sequence": text, "candidate_label": label, "logits": row}
                for label, row in zip(form.candidate_labels, rows, strict=True)
            ]
            ranked = self._pipeline.postprocess(judged, multi_label=form.multi_label)
            answers.append(dict(zip(ranked["labels"], ranked["scores"], strict=True)))
        return answers
