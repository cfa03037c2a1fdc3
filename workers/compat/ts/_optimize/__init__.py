"""A model's `optimize` setting: the fast paths, each guarded on every call and compared now and then.

Importing the package does not import torch, though most of its modules do.
"""

from ts._optimize.optimizer import Optimizer

__all__ = ["Optimizer"]
