"""What a handler imports. Importing it starts nothing, and does not import torch."""

from relight.messages import HTTPError, Request, Upload
from relight.models import Model, ModelError, model
from relight.tasks import task

__all__ = ["HTTPError", "Model", "ModelError", "Request", "Upload", "model", "task"]
