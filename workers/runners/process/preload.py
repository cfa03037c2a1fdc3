"""Imported only by the fork server, so that each child starts with torch in memory and CUDA untouched."""

import gc
import os

# Leave the server's process group: a signal meant for the server must not end us while it drains.
os.setsid()
os.chdir("/")  # The folder that we began in may be a model's, and be removed.

import torch.multiprocessing  # noqa: E402, F401

import workers.runners.process.child  # noqa: E402, F401

gc.freeze()  # Or each child's collector would write to, and so copy, the pages that they share.
