"""Makes a worker's GPU the current one, so that a CUDA call which names no device does not go to GPU 0."""

import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from workers.handling.modules import imported


class CurrentGpu:
    """CUDA keeps a current device for each thread, and every thread starts on GPU 0.

    A GPU worker has a process to itself, so every thread of that process is given the worker's GPU: ours, the
    handler's own and its libraries'. That happens once for each thread, and the handler may choose otherwise.
    """

    def __init__(self, device: str) -> None:
        self._index = int(device.partition(":")[2] or 0) if device.startswith("cuda") else 0
        self._thread = threading.local()
        self._pid = os.getpid()

    def install(self) -> None:
        """Call it before any of the handler's code. It imports no torch, but acts when the handler does."""
        if not self._index:
            return
        threading.setprofile(self._on_thread_start)
        sys.meta_path.insert(0, self)
        self.apply()

    def apply(self) -> None:
        """For the calling thread, which may be older than the import of torch."""
        if self._index and not hasattr(self._thread, "done") and (torch := imported("torch")):
            self._set(torch)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """As an import hook, it leaves the finding to the others and acts once torch has been run."""
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, others), None)) is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_set(module: ModuleType) -> None:
                run(module)
                self._set(module)

            spec.loader.exec_module = run_and_set  # type: ignore[method-assign]
        return spec

    def _on_thread_start(self, *_: Any) -> None:
        """Python's only hook into a new thread is its profile function, so this one removes itself."""
        sys.setprofile(None)
        self.apply()

    def _set(self, torch: Any) -> None:
        if os.getpid() == self._pid:  # CUDA does not survive a fork, as into a helper.
            try:
                torch.cuda.set_device(self._index)
            except Exception:
                if torch.cuda.is_available():  # Otherwise another runtime drives the GPU, as ONNX's does.
                    raise
        self._thread.done = True
