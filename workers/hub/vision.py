"""The tasks that read a picture: classification, object detection and features."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from PIL import Image

from ts.context import Context
from ts.torch_handler._inputs import read_image, to_rgb
from workers.hub.forms import DetectionForm, Form, LabelsForm
from workers.hub.inputs import as_file, parse, refusal
from workers.hub.labels import Labels
from workers.hub.loading import Loader
from workers.hub.task import Task, in_groups
from workers.optimize import Optimizer

MAX_ASPECT_RATIO = 100  # Resizing by the shorter side would blow a thin strip up to gigabytes.

F = TypeVar("F", bound=Form)


class Picture(NamedTuple, Generic[F]):
    form: F
    tensors: dict[str, torch.Tensor]  # The model's inputs, as a batch of one.
    size: tuple[int, int]  # Width and height, as a viewer shows it.


class _PictureTask(Task[Picture[F], torch.Tensor]):
    form: Any
    kind: Any  # The class of transformers that loads the model.

    def __init__(self, loader: Loader) -> None:
        self.model = loader.model(self.kind)
        self.processor = loader.pretrained(transformers.AutoImageProcessor)
        self._upright: bool = loader.context.system_properties["exif_orientation"]
        self._names = list(self.processor(images=Image.new("RGB", (64, 64))))
        self._forward = Optimizer.of(loader.context).model(self.model, self._step, batched=True, private=True)

    @staticmethod
    def forward(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        logits: torch.Tensor = model(**inputs).logits
        return logits

    def prepare(self, row: Any) -> Picture[F]:
        file, parameters = as_file(row, self.form)
        form = parse(self.form, parameters)
        image = to_rgb(read_image(file, upright=self._upright))
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise refusal(f"The image's longer side is over {MAX_ASPECT_RATIO} times its shorter one")
        return Picture(form, dict(self.processor(images=image, return_tensors="pt")), image.size)

    def run(self, inputs: list[Picture[F]], context: Context) -> list[torch.Tensor]:
        # Some processors keep the aspect ratio. Padding them to one size would change the answers.
        return in_groups(inputs, lambda picture: picture.tensors["pixel_values"].shape, self._run_together)

    def _run_together(self, pictures: list[Picture[F]]) -> list[torch.Tensor]:
        batch = (torch.cat([each.tensors[name] for each in pictures]) for name in self._names)
        return list(self._forward(*batch).float().cpu())

    def _step(self, model: Any, *tensors: torch.Tensor) -> torch.Tensor:
        inputs = dict(zip(self._names, tensors, strict=True))
        return self.forward(model, inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)})


class ImageClassification(_PictureTask[LabelsForm]):
    form = LabelsForm
    kind = transformers.AutoModelForImageClassification

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._labels = Labels(self.model.config, loader.options.top_k)

    def answer(self, prepared: Picture[LabelsForm], output: torch.Tensor) -> dict[str, float]:
        return self._labels(output[None], prepared.form)[0]


class _Detections(NamedTuple):
    logits: torch.Tensor
    pred_boxes: torch.Tensor


class ObjectDetection(_PictureTask[DetectionForm]):
    form = DetectionForm
    kind = transformers.AutoModelForObjectDetection

    @staticmethod
    def forward(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = model(**inputs)
        return torch.cat([output.logits, output.pred_boxes], dim=2)

    def answer(self, prepared: Picture[DetectionForm], output: torch.Tensor) -> list[dict[str, Any]]:
        (found,) = self.processor.post_process_object_detection(
            _Detections(output[None, :, :-4], output[None, :, -4:]),
            prepared.form.threshold,
            [prepared.size[::-1]],
        )
        columns = found["scores"].tolist(), found["labels"].tolist(), found["boxes"].int().tolist()
        names, corners = self.model.config.id2label, ("xmin", "ymin", "xmax", "ymax")
        return [
            {"score": score, "label": names[label], "box": dict(zip(corners, box, strict=True))}
            for score, label, box in sorted(zip(*columns, strict=True), reverse=True)
        ]


class ImageFeatures(_PictureTask[Form]):
    form = Form
    kind = transformers.AutoModel

    @staticmethod
    def forward(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = getattr(model, "get_image_features", model)(**inputs)  # CLIP and its kin also read text.
        pooled = getattr(output, "pooler_output", None)
        vectors: torch.Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled
        return vectors.flatten(1)

    def answer(self, prepared: Picture[Form], output: torch.Tensor) -> np.ndarray:
        return output.numpy()
