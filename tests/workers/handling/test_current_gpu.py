"""A worker on the second GPU, with a stand-in for torch, in a process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest

# As in CUDA, each thread starts on device 0, and a call that names no device goes to the current one.
TORCH = """
    import threading, types

    errors, thread = {}, threading.local()

    def synchronize(device=None):
        if error := errors.get(cuda.current_device() if device is None else int(device.partition(":")[2])):
            raise RuntimeError(error)

    cuda = types.SimpleNamespace(
        set_device=lambda index: setattr(thread, "device", index),
        current_device=lambda: getattr(thread, "device", 0),
        is_initialized=lambda: True,
        synchronize=synchronize,
    )
    get_num_threads, set_num_threads = lambda: 1, lambda count: None
"""

WORKER = """
    import json, pathlib, sys
    from workers.handling.handler import Handler
    from workers.messages import Field, Request
    from workers.spec import ModelSpec

    if sys.argv[1] == "early":
        import torch
    spec = ModelSpec(name="m", model_dir=pathlib.Path.cwd(), handler="handler.py", optimize="off")
    handler = Handler(spec, "cuda:1", None)
    assert (fault := handler.load(1).fault) is None, fault
    for body in sys.argv[2:]:
        outcome = handler.run([Request("r", [Field("body", body.encode())])], None, 1)
        print(json.dumps([fault.status, fault.remedy.name]) if (fault := outcome.fault) else
              json.dumps(json.loads(outcome.results[0].body)))
"""


@pytest.fixture
def ask(tmp_path):
    def ask(handler, *bodies, imported="early"):
        for name, source in {"torch.py": TORCH, "handler.py": handler, "worker.py": WORKER}.items():
            (tmp_path / name).write_text(textwrap.dedent(source))
        command = [sys.executable, "worker.py", imported, *bodies]
        return list(map(json.loads, subprocess.check_output(command, cwd=tmp_path).splitlines()))

    return ask


@pytest.mark.parametrize("imported", ["early", "by the handler"])
def test_every_thread_that_runs_model_code_is_on_the_workers_gpu(ask, imported):
    handler = """
        import asyncio, torch
        from concurrent.futures import ThreadPoolExecutor
        from ts.handler_utils.micro_batching import MicroBatching

        where = torch.cuda.current_device
        AT_IMPORT = where()

        class Handler:
            def initialize(self, context):
                self.micro = MicroBatching(self)

            def preprocess(self, data):
                return [where()]

            inference = postprocess = lambda self, data: [*data, where()]

            def handle(self, data, context):
                own = ThreadPoolExecutor().submit(where).result()
                awaited = asyncio.run(asyncio.to_thread(where))
                return [[AT_IMPORT, where(), own, awaited, *self.micro(data, context)]]
    """
    assert ask(handler, "1", imported=imported) == [[1] * 7]


def test_a_handler_that_uses_no_torch_is_not_given_it(ask):
    handler = "import sys\ndef handle(data, context): return [['torch' in sys.modules]]"
    assert ask(handler, "1", imported="never") == [[False]]


def test_a_failure_is_looked_for_on_the_workers_own_gpu_alone(ask):
    handler = """
        import torch
        from ts.utils.util import PredictionException

        def handle(rows, context):
            torch.cuda.set_device(0)
            if rows and rows[0]["body"] == b"bad":
                torch.errors = {0: "CUDA error: out of memory"}
                raise PredictionException("not a number", 400)
            if rows:
                torch.errors = {1: "CUDA error: device-side assert triggered"}
                raise ValueError("the model failed")
    """
    assert ask(handler, "bad", "1") == [[400, "SPLIT"], [500, "REPLACE"]]
