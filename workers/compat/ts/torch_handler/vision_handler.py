"""The base of handlers whose input is an image."""

import itertools
from functools import cached_property
from typing import Any

import torch

from ts._libraries import require
from ts._optimize.optimizer import is_ours
from ts._pictures import check_pixels, check_prepared, lift_pixel_limit, open_picture
from ts.handler_utils.timer import timed
from ts.torch_handler._inputs import check_shape, image_file, payload, refusing_pictures, target_class, to_rgb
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
        """The work for the CPU, which helpers may share since each request is by itself."""
        values = [value if isinstance(value, list) else image_file(value) for value in map(payload, data)]
        # Under an envelope, one request has several rows. A subclass may pass rows that are not the batch's.
        owners = getattr(self.context, "request_processor", None) or ()
        requests = map(id, owners) if len(owners) == len(values) else itertools.count()
        groups = itertools.groupby(values, lambda _: next(requests))
        with refusing_pictures():
            return [row for _, own in groups for row in self._prepare_request(list(own))]

    def _prepare_request(self, values: list[Any]) -> list[Any]:
        if len(values) == 1:
            return [self._prepare(values[0])]
        check_pixels(value for value in values if not isinstance(value, list))
        rows, size_bytes = [], 0
        for value in values:
            rows.append(row := self._prepare(value))
            if not isinstance(value, list):
                check_prepared(size_bytes := size_bytes + getattr(row, "nbytes", 0))
        return rows

    def _prepare(self, value: Any) -> Any:
        return (self._jpegs and self._jpegs.accept(value)) or self._tensor(value)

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
        with refusing_pictures():
            image = open_picture(value, upright=properties.get("exif_orientation", self._upright))
        if any(map(_sets_short_side, getattr(self.image_processing, "transforms", [self.image_processing]))):
            check_shape(image)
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


def _sets_short_side(step: Any) -> bool:
    """Whether it is torchvision's Resize with one size, and no limit for the long side."""
    if type(step).__name__ != "Resize" or getattr(step, "max_size", True):
        return False
    return isinstance(step.size, int) or len(step.size) == 1
