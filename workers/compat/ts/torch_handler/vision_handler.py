"""The base of handlers whose input is an image."""

from functools import cached_property
from typing import Any

import torch

from ts._libraries import require
from ts._optimize.optimizer import is_ours
from ts._pictures import lift_pixel_limit
from ts.handler_utils.timer import timed
from ts.torch_handler._inputs import payload, read_image, target_class, to_rgb
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException

EXPLANATION_STEPS = 15


class VisionHandler(BaseHandler):
    """Takes an image file, the same in base64, or a nested list that is used as the tensor as it is."""

    image_processing: Any  # From a PIL image to a tensor; each subclass has its own.
    keep_image_mode = False  # Whether `image_processing` reads palettes, depths and alpha for itself.
    _takes_imagenet = False  # Whether a built-in handler's `image_processing` is `_transforms.imagenet`.
    _jpegs: Any = None
    _upright = True

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        self._upright = context.system_properties.get("exif_orientation", True)
        if not context.system_properties.get("limit_max_image_pixels", True):
            lift_pixel_limit()
        optimizer = self._fast_paths
        if optimizer.level == "fast" and optimizer.on_cuda and is_ours(type(self)) and self._takes_imagenet:
            # It needs torchvision, which a subclass may not.
            from ts.torch_handler._gpu_jpeg import JpegDecoder

            self._jpegs = JpegDecoder(optimizer, self._tensor, upright=self._upright)

    @timed
    def preprocess(self, data: Any) -> Any:
        rows = self.prepare_rows(data)
        return self._batch(self._jpegs.decode(rows) if self._jpegs else rows)

    def prepare_rows(self, data: Any) -> list[Any]:
        """The work for the CPU, which helpers may share since each row is by itself."""
        return [
            (self._jpegs and self._jpegs.accept(value)) or self._tensor(value) for value in map(payload, data)
        ]

    def _batch(self, images: list[torch.Tensor]) -> Any:
        if len({image.shape for image in images}) > 1:
            shapes = ", ".join(str(list(image.shape)) for image in images)
            raise PredictionException(f"The inputs of one batch must have one shape, not {shapes}", 400)
        if self._fast_paths.on_cuda:  # Stacked here, pinned images would be copied into unpinned memory.
            images = list(map(self._fast_paths.to_device, images))
        return torch.stack(images).to(self.device)

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, list):
            try:
                return torch.tensor(value, dtype=torch.float32)
            except (TypeError, ValueError, OverflowError) as error:
                raise PredictionException(f"The input is a list, but not a tensor: {error}", 400) from None
        # A subclass may skip `initialize`, or the `handle` that sets the context.
        properties = getattr(self.context, "system_properties", {})
        image = read_image(value, upright=properties.get("exif_orientation", self._upright))
        if self.keep_image_mode:
            return self.image_processing(image)
        image = to_rgb(image, keep_grey=True)
        try:
            return self.image_processing(image)
        except (RuntimeError, ValueError, TypeError):  # The transform may need three channels.
            if image.mode == "RGB":
                raise
        return self.image_processing(to_rgb(image))

    @cached_property
    def ig(self) -> Any:
        return require("captum.attr", "explanations").IntegratedGradients(self.model)

    def get_insights(self, tensor_data: Any, _: Any, target: Any = 0) -> Any:
        """Integrated gradients for the class `target`, shaped like the input."""
        try:
            return self.ig.attribute(
                tensor_data, target=target_class(target), n_steps=EXPLANATION_STEPS
            ).tolist()
        except IndexError as error:
            raise PredictionException(
                f"The target is not one of the model's classes: {error}", 400
            ) from error
