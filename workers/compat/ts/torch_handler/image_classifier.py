from typing import Any

import torch
from PIL import Image

from ts.handler_utils.timer import timed
from ts.torch_handler import _transforms
from ts.torch_handler.vision_handler import VisionHandler
from ts.utils.util import map_class_to_label


class ImageClassifier(VisionHandler):
    """Answers `{label: probability}` for the `topk` likeliest classes, best first."""

    topk = 5
    image_processing = _transforms.imagenet()
    _takes_imagenet = _has_row_for_each_request = True

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        self._check_labels(lambda: [self.image_processing(Image.new("RGB", (224, 224)))[None]])
        config = self.model_yaml_config
        # A subclass may feed the model other shapes or call its layers itself, so it has to opt in.
        plain = type(self) is ImageClassifier and self.device.type == "cpu" and not config.get("pt2")
        if plain and config.get("channelsLast", self._fast_paths.level != "off"):
            self._try_channels_last = False
            # Two images: some reshapes accept this layout only in a batch of one.
            sample = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
            self._adopt_channels_last(lambda: self.model(sample.clone()))

    def set_max_result_classes(self, topk: int) -> None:
        self.topk = topk

    def get_max_result_classes(self) -> int:
        return self.topk

    @timed
    def postprocess(self, data: Any) -> Any:
        probabilities, classes = data.softmax(dim=1).topk(min(self.topk, data.shape[1]), dim=1)
        return map_class_to_label(probabilities.tolist(), self.mapping, classes.tolist())
