"""The tasks that read a picture: classification, object detection and features."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from PIL import Image
from pydantic import Field, PositiveInt
from typing_extensions import TypedDict

from ts._optimize.model import FastModel
from workers.hub.forms import Function, LabelsForm
from workers.hub.labels import Labels, Scores, clean_labels
from workers.hub.loader import Loader
from workers.hub.task import HubHandler, in_groups, refusal

MAX_ASPECT_RATIO = 100  # Resizing by the shorter side would blow a thin strip up to gigabytes.

Options = TypeVar("Options")


class Detection(TypedDict):
    score: float
    label: str
    box: dict[str, int]


class Picture(NamedTuple, Generic[Options]):
    options: Options  # What the request asks of the answer.
    tensors: dict[str, torch.Tensor]  # The model's inputs, as a batch of one.
    size: tuple[int, int]  # Width and height, as a viewer shows it.

    @property
    def nbytes(self) -> int:
        """What counts towards the limit for a request with several pictures."""
        return sum(tensor.nbytes for tensor in self.tensors.values())


class _PictureHandler(HubHandler):
    kind: Any  # The class of transformers that loads the model.

    def build(self, loader: Loader) -> None:
        self.model = loader.model(self.kind)
        self.processor = loader.pretrained(transformers.AutoImageProcessor)
        self._together = loader.spec.batch_size
        self._names = list(self.processor(images=Image.new("RGB", (64, 64))))
        step, vectors = partial(_step, self.forward, self._names), isinstance(self, ImageFeatures)
        self._forward = FastModel(
            loader.optimizer, self.model, step, batched=True, private=True, vectors=vectors
        )

    @staticmethod
    def forward(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        logits: torch.Tensor = model(**inputs).logits
        return logits

    def _picture(self, image: Image.Image, options: Options) -> Picture[Options]:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise refusal(f"The image's longer side is over {MAX_ASPECT_RATIO} times its shorter one")
        return Picture(options, dict(self.processor(images=image, return_tensors="pt")), image.size)

    def _run(self, batch: list[Picture[Options]]) -> list[torch.Tensor]:
        # Some processors keep the aspect ratio. Padding them to one size would change the answers.
        return in_groups(batch, lambda picture: picture.tensors["pixel_values"].shape, self._run_together)

    @torch.inference_mode()
    def _run_together(self, pictures: list[Picture[Options]]) -> list[torch.Tensor]:
        """One request may hold more pictures than a batch has requests, so they go a batch at a time."""
        outputs: list[torch.Tensor] = []
        for start in range(0, len(pictures), self._together):
            some = pictures[start : start + self._together]
            batch = (torch.cat([each.tensors[name] for each in some]) for name in self._names)
            outputs.extend(self._forward(*batch).float().cpu())
        return outputs


def _step(
    forward: Callable[..., torch.Tensor], names: list[str], model: Any, *tensors: torch.Tensor
) -> torch.Tensor:
    inputs = dict(zip(names, tensors, strict=True))
    return forward(model, inputs | {"pixel_values": inputs["pixel_values"].to(model.dtype)})


class ImageClassification(_PictureHandler):
    kind = transformers.AutoModelForImageClassification

    def build(self, loader: Loader) -> None:
        super().build(loader)
        self._labels = Labels(self.model.config, loader.options.top_k)

    def prepare(
        self, inputs: Image.Image, top_k: PositiveInt | None = None, function_to_apply: Function | None = None
    ) -> Picture[LabelsForm]:
        return self._picture(inputs, LabelsForm(top_k=top_k, function_to_apply=function_to_apply))

    def predict(self, batch: list[Picture[LabelsForm]]) -> list[Scores]:
        outputs = zip(batch, self._run(batch), strict=True)
        return [self._labels(logits[None], picture.options)[0] for picture, logits in outputs]


class ObjectDetection(_PictureHandler):
    kind = transformers.AutoModelForObjectDetection

    def build(self, loader: Loader) -> None:
        super().build(loader)
        self._labels = clean_labels(self.model.config)

    @staticmethod
    def forward(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = model(**inputs)
        return torch.cat([output.logits, output.pred_boxes], dim=2)

    def prepare(
        self, inputs: Image.Image, threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    ) -> Picture[float]:
        return self._picture(inputs, threshold)

    def predict(self, batch: list[Picture[float]]) -> list[list[Detection]]:
        return list(map(self._detections, batch, self._run(batch)))

    def _detections(self, picture: Picture[float], output: torch.Tensor) -> list[Detection]:
        (found,) = self.processor.post_process_object_detection(
            SimpleNamespace(logits=output[None, :, :-4], pred_boxes=output[None, :, -4:]),
            threshold=picture.options,
            target_sizes=[picture.size[::-1]],
        )
        columns = found["scores"].tolist(), found["labels"].tolist(), found["boxes"].int().tolist()
        corners = ("xmin", "ymin", "xmax", "ymax")
        return [
            {"score": score, "label": self._labels[label], "box": dict(zip(corners, box, strict=True))}
            for score, label, box in sorted(zip(*columns, strict=True), reverse=True)
        ]


class ImageFeatures(_PictureHandler):
    kind = transformers.AutoModel

    @staticmethod
    def forward(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = getattr(model, "get_image_features", model)(**inputs)  # CLIP and its kin also read text.
        pooled = getattr(output, "pooler_output", None)
        vectors: torch.Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled
        return vectors.flatten(1)

    def prepare(self, inputs: Image.Image) -> Picture[None]:
        return self._picture(inputs, None)

    def predict(self, batch: list[Picture[None]]) -> list[np.ndarray]:
        return [vector.numpy() for vector in self._run(batch)]
