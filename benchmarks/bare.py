"""The same models with no server. Each runs in a process of its own, as it would in a server."""

import contextlib
import importlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import inputs
from benchmarks.servers import HERE
from workers import host

Work = tuple[int, Callable[[], object]]  # How many items one call does, and the call.


@contextlib.contextmanager
def running(load: Callable[..., Work], *args: object) -> Iterator[Callable[[int], float]]:
    """Load one of the models below. Gives a function that runs it for some seconds, and says how fast."""
    work = f"{load.__module__}.{load.__name__}(*{args!r})"
    code = f"import benchmarks.bare, {load.__module__}; benchmarks.bare.main({work})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=HERE.parent, **pipes) as process:

        def per_s(seconds: int) -> float:
            print(seconds, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        per_s(1)
        yield per_s


def main(work: Work) -> None:
    # Without this the main thread faults its tensors' pages in on every call, and a server would beat it.
    host.keep_freed_memory()
    items, call = work
    for line in sys.stdin:
        started, calls = time.monotonic(), 0
        while (elapsed_s := time.monotonic() - started) < int(line):
            call()
            calls += 1
        print(items * calls / elapsed_s, flush=True)


def deep(rows: int) -> Work:
    handler = _module("deep").Handler()
    handler.initialize(None)
    return 1, lambda: handler.handle([{"body": {"x": inputs.X, "rows": rows}}], None)


def resnet50(batch_size: int) -> Work:
    """On pictures that are decoded and on the device already."""
    import torch

    layout = {"device": _device(), "memory_format": torch.channels_last}
    model = _module("resnet50").ResNet50().to(**layout).eval()
    batch = torch.randn(batch_size, 3, 224, 224).to(**layout)
    return batch_size, torch.inference_mode()(lambda: model(batch).cpu())


def encoder(name: str, tf32: bool = False) -> Work:
    """On texts that are tokenized, on the device and sorted by length, so that little is padding."""
    import torch
    import transformers

    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    model = transformers.AutoModel.from_pretrained(name).to(_device())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    groups: list[list[str]] = [[]]
    for text in sorted(_texts(), key=lambda text: len(text.split())):
        if groups[-1] and (len(groups[-1]) + 1) * len(text.split()) > (4096 if inputs.on_a_gpu() else 384):
            groups.append([])
        groups[-1].append(text)
    batches = [tokenizer(group, padding=True, return_tensors="pt").to(_device()) for group in groups]
    return len(_texts()), torch.inference_mode()(lambda: [model(**each)[0][:, 0].cpu() for each in batches])


def sentence_transformers(name: str, size: int) -> Work:
    """One call of `encode` for each request's texts."""
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(name, device=_device()), _texts()
    return len(texts), lambda: [model.encode(texts[at : at + size]) for at in range(0, len(texts), size)]


def _texts() -> list[str]:
    return [body.decode() for body in inputs.passages().bodies]


def _device() -> str:
    return "cuda" if inputs.on_a_gpu() else "cpu"


def _module(name: str) -> Any:
    sys.path.insert(0, str(HERE / "handlers"))
    return importlib.import_module(name)
