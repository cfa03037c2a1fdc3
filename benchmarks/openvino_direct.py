"""MiniLM and ResNet-50 on OpenVINO with no server, as someone would export them by hand.

Each does the tokenizing or decoding that a request needs. `benchmarks.bare` runs them.
"""

import contextlib
import io
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import inputs
from benchmarks.bare import Work
from benchmarks.servers import CACHE
from ts._optimize import shapes, text


def embeddings(name: str, int8: bool, size: int) -> Work:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [body.decode() for body in inputs.passages(256).bodies] if size > 1 else [inputs.QUERY]

    def passes(some: list[str]) -> list[list[np.ndarray]]:
        """The texts are grouped by length as relight groups them, so that little is padding."""
        rows = tokenizer(some)["input_ids"]
        sizes = {"budget": text.CPU_PASS_TOKENS, "overhead": text.CPU_OVERHEAD}
        groups = ([rows[at] for at in each] for each in shapes.passes(list(map(len, rows)), int, **sizes))
        padded = (np.array([ids + [0] * (len(group[-1]) - len(ids)) for ids in group]) for group in groups)
        return [[ids, (ids > 0).astype(np.int64)] for ids in padded]

    def mean(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = model(input_ids=ids, attention_mask=mask)[0]
        return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1))

    samples = passes([body.decode() for body in inputs.passages(64).bodies])
    run = _engine(name, transformers.AutoModel, mean, samples, int8)
    requests = [texts[at : at + size] for at in range(0, len(texts), size)]
    return len(texts), lambda: [run(each) for request in requests for each in passes(request)]


def pictures(name: str, int8: bool, size: int) -> Work:
    processor, jpeg = transformers.AutoImageProcessor.from_pretrained(name), inputs.flower().bodies[0]

    def batch(count: int) -> list[np.ndarray]:
        images = [Image.open(io.BytesIO(jpeg)) for _ in range(count)]
        return [processor(images=images, return_tensors="pt")["pixel_values"].numpy()]

    kind = transformers.AutoModelForImageClassification
    run = _engine(name, kind, lambda model, pixels: model(pixels).logits, [batch(2)], int8)
    return size, lambda: run(batch(size))


def _engine(
    name: str, kind: Any, step: Callable[..., Any], samples: list[Any], int8: bool
) -> Callable[..., Any]:
    import openvino

    if not (file := CACHE / f"{name.replace('/', '-')}-{'int8' if int8 else 'float32'}.xml").exists():

        class Whole(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
                return step(self.model, *tensors)

        (whole := Whole()).model = kind.from_pretrained(name).eval()
        example = tuple(map(torch.from_numpy, max(samples, key=lambda arrays: len(arrays[0]))))
        is_text = example[0].dim() == 2
        sizes = dict.fromkeys(range(2 if is_text else 1), torch.export.Dim.DYNAMIC)
        program = torch.export.export(
            whole, example, dynamic_shapes=(tuple(itertools.repeat(sizes, len(example))),)
        )
        graph = openvino.convert_model(program)
        if int8:
            import nncf

            nncf.disable_logging()
            kind = nncf.ModelType.TRANSFORMER if is_text else None
            with contextlib.redirect_stdout(sys.stderr):  # The figures go to standard output.
                graph = nncf.quantize(graph, nncf.Dataset(samples), model_type=kind)
        openvino.save_model(graph, file, compress_to_fp16=False)
    request = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True)[0]
