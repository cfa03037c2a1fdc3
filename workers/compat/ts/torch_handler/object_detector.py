from typing import Any

import torch

from ts.handler_utils.timer import timed
from ts.torch_handler import _transforms
from ts.torch_handler.vision_handler import VisionHandler
from ts.utils.util import map_class_to_label


class ObjectDetector(VisionHandler):
    """Answers `[{label: [x1, y1, x2, y2], "score": score}, ...]` for scores of `threshold` or more."""

    threshold = 0.5
    image_processing = _transforms.whole_image()
    _fixed_shapes = False

    def _batch(self, images: list[torch.Tensor]) -> Any:
        # torchvision's detectors take a list when sizes differ, and once scripted take nothing else.
        if len({image.shape for image in images}) > 1 or self._wants_a_list():
            return [image.to(self.device) for image in images]
        return super()._batch(images)

    def _wants_a_list(self) -> bool:
        if not isinstance(self.model, torch.jit.ScriptModule):
            return False
        forward: Any = self.model.forward
        return isinstance(forward.schema.arguments[1].type, torch.ListType)

    @timed
    def postprocess(self, data: Any) -> Any:
        if isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], list):
            data = data[1]  # Once scripted, they return their training losses first.
        return [self._objects(found) for found in data]

    def _objects(self, found: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
        sure = found["scores"] >= self.threshold
        boxes, labels, scores = (found[key][sure].tolist() for key in ("boxes", "labels", "scores"))
        named = map_class_to_label([[box] for box in boxes], self.mapping, [[label] for label in labels])
        # A class named "score" would lose its box to the score.
        named = [{"score_": box["score"]} if "score" in box else box for box in named]
        return [box | {"score": score} for box, score in zip(named, scores, strict=True)]
