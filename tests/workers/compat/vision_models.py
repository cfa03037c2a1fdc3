"""Small vision models, as a `--model-file`. Their weights follow a formula, not a random generator."""

import torch
from torch import nn


def _fill(model):
    for number, weight in enumerate(model.parameters()):
        weight.data = (
            torch.sin(torch.arange(weight.numel()).double() ** 2 + number).float().view_as(weight) / 3
        )


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 8, 4, stride=4),
            nn.Tanh(),
            nn.Conv2d(8, 8, 4, stride=4),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(32, 7),
        )
        _fill(self)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 7, 3, stride=28)
        _fill(self)

    def forward(self, images):
        return {"out": self.head(images)}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(12, 30)
        _fill(self)

    def forward(self, images):
        return [self.find(image) for image in images]

    def find(self, image):
        rows = self.head(nn.functional.adaptive_avg_pool2d(image, 2).flatten()).view(6, 5).sigmoid()
        return {"boxes": rows[:, :4] * image.shape[2], "scores": rows[:, 4], "labels": torch.arange(6) % 4}
