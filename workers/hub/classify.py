"""Text and image classification. Both answer `{label: score}`, best first."""

from typing import Any, NamedTuple

import torch
import transformers
from PIL import ImageOps
from pydantic import AliasChoices, Field

from ts.context import Context
from ts.torch_handler._inputs import read_image, to_rgb
from workers.hub.inputs import Form, Texts, as_object, body_of, parse, refusal
from workers.hub.task import Task, TextTask

MAX_ASPECT_RATIO = 100  # Resizing by the shorter side would blow a thin strip up to gigabytes.


class _TextForm(Form):
    inputs: Texts = Field(validation_alias=AliasChoices("inputs", "text"))
    text_pair: Texts | None = None


class _Texts(NamedTuple):
    encoded: list[dict[str, list[int]]]
    as_list: bool


class TextClassification(TextTask[_Texts]):
    def load(self) -> None:
        self.load_text_model(transformers.AutoModelForSequenceClassification)
        if self.model.config.get_text_config().pad_token_id is None:  # A decoder needs it to batch.
            self.model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id

    def example(self) -> Any:
        return {"inputs": "What a wonderful film"}

    def read(self, row: Any, url_path: str | None) -> _Texts:
        values = as_object(row, "inputs")
        form = parse(_TextForm, values)
        if form.text_pair and len(form.text_pair) != len(form.inputs):
            raise refusal("text_pair must have one text for each of the inputs")
        as_list = isinstance(values.get("inputs", values.get("text")), list)
        return _Texts(self.encode(form.inputs, form.text_pair), as_list)

    def run(self, inputs: list[_Texts], context: Context) -> list[Any]:
        logits = self.forward([each.encoded for each in inputs], lambda batch: self.model(**batch).logits)
        answers = [_labelled(rows, self.model.config, self.options.top_k) for rows in logits]
        return [rows if each.as_list else rows[0] for each, rows in zip(inputs, answers, strict=True)]


class ImageClassification(Task[torch.Tensor]):
    def load(self) -> None:
        self.model = self.load_model(transformers.AutoModelForImageClassification)
        self.processor = self.pretrained(transformers.AutoImageProcessor)

    def read(self, row: Any, url_path: str | None) -> torch.Tensor:
        value = body_of(row)
        image = read_image(value.get("inputs", value) if isinstance(value, dict) else value)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise refusal(f"The image's longer side is over {MAX_ASPECT_RATIO} times its shorter one")
        try:
            image = ImageOps.exif_transpose(image)
        except Exception as error:  # Pillow has no one error for damaged metadata.
            raise refusal(f"The image's EXIF data cannot be read: {error}") from None
        pixels: torch.Tensor = self.processor(images=to_rgb(image), return_tensors="pt")["pixel_values"]
        return pixels

    def run(self, inputs: list[torch.Tensor], context: Context) -> list[Any]:
        # A few processors keep the aspect ratio.
        batches = [torch.cat(inputs)] if len({pixels.shape for pixels in inputs}) == 1 else inputs
        logits = [self.model(pixel_values=each.to(self.device, self.model.dtype)).logits for each in batches]
        return _labelled(torch.cat(logits).float(), self.model.config, self.options.top_k)


def _labelled(logits: torch.Tensor, config: Any, top_k: int) -> list[dict[str, float]]:
    if config.problem_type == "regression":
        scores = logits
    elif config.problem_type == "multi_label_classification" or logits.shape[1] == 1:
        scores = logits.sigmoid()
    else:
        scores = logits.softmax(dim=1)
    best, classes = scores.topk(min(top_k, scores.shape[1]))
    # Worst first and then reversed, so that of two classes with one name (ImageNet's cranes) the best stays.
    rows = [
        {config.id2label[number]: score for number, score in zip(numbers[::-1], row[::-1], strict=True)}
        for numbers, row in zip(classes.tolist(), best.tolist(), strict=True)
    ]
    return [dict(sorted(row.items(), key=lambda item: -item[1])) for row in rows]
