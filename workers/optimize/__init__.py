"""A model's `optimize` setting: the fast paths, each guarded on every call and compared now and then.

This is part of `ts` because handlers need it even when their archive has a `workers` package of its own.
Importing it does not import torch.
"""

from workers.optimize.optimizer import Optimizer

__all__ = ["Optimizer"]
