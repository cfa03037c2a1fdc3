import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException


class SentimentHandler(BaseHandler):
    """Takes text, and answers `{"label": "POSITIVE" or "NEGATIVE", "score": probability}`."""

    def initialize(self, context):
        folder, gpu = context.system_properties["model_dir"], context.system_properties["gpu_id"]
        self.device = context.system_properties.get("device") or ("cpu" if gpu is None else f"cuda:{gpu}")
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder).to(self.device).eval()
        self.initialized = True

    def preprocess(self, data):
        texts = [text_of(row) for row in data]
        batch = self.tokenizer(texts, padding=True, verbose=False, return_tensors="pt")
        longest, limit = batch["input_ids"].shape[1], self.tokenizer.model_max_length
        if longest > limit:  # Cutting it would judge a review by its start alone.
            raise PredictionException(f"The text has {longest} tokens, and this model takes {limit}", 400)
        return batch

    def inference(self, data):
        with torch.inference_mode():
            return self.model(**data.to(self.device)).logits

    def postprocess(self, data):
        scores, classes = data.softmax(dim=1).max(dim=1)
        return [
            {"label": self.model.config.id2label[index], "score": score}
            for index, score in zip(classes.tolist(), scores.tolist(), strict=True)
        ]


def text_of(row):
    text = row.get("data") or row.get("body")
    if isinstance(text, bytes | bytearray):
        text = text.decode(errors="replace")
    if not (text and isinstance(text, str)):
        raise PredictionException('Send the text as the body, or in a field "data"', 400)
    return text
