"""Real hub models on the fast paths."""

from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod
from pkgutil import resolve_name

import pytest
import torch

from app.sources.hub.describe import handler_for
from examples.archiver import download
from tests.app.cli.commands import Serve
from tests.support.cuda_graphs import Card
from tests.workers.compat.vision_cases import encoded, picture
from ts._optimize import Optimizer, precision
from ts._optimize import model as fast_model
from ts._optimize.model import FastModel
from ts.context import Context
from workers.hub.forms import Truncation
from workers.spec import ModelSpec

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
TEXTS = ["thanks", "No", "Paris", "Café ☕ 東京", "Two hours that I will never get back.", "Not bad. " * 60]


def load(repository, task, level):
    """The text model of a hub handler, and its optimizer."""
    folder = download(repository)
    spec = ModelSpec(name="m", model_dir=folder, handler=handler_for(task), task=task, saved_model=folder)
    context = Context("m", str(folder), None, 32, None, "0", True, None, {})
    context.system_properties.update(device="cpu", optimize=level)
    (handler := resolve_name(spec.handler)()).load(spec, "cpu", context)

    def run(texts):
        tokens = handler.encoder.tokenize(texts, Truncation(truncate=True))
        return handler.encoder.forward(tokens.texts, **dict(tokens.constants))

    return run, Optimizer.of(context)


def test_int8_keeps_even_the_shortest_texts_at_a_cosine_of_0_98(monkeypatch):
    monkeypatch.setattr(fast_model, "speed_up", lambda *_: 2.0)
    monkeypatch.setattr(precision, "_cpu_has_bfloat16", lambda: False)
    (exact, _), (fast, optimizer) = (load(MINILM, "embeddings", level) for level in ("exact", "fast"))
    for texts in TEXTS, *([text] for text in TEXTS):
        assert 0.98 <= torch.cosine_similarity(fast(texts), exact(texts)).min() < 1
    assert "int8" in optimizer.news()["optimizations"]["inUse"]


@pytest.mark.parametrize(("repository", "task"), [(MINILM, "embeddings"), (RERANKER, "reranking")])
def test_the_librarys_models_can_be_recorded_and_bucketed(monkeypatch, repository, task):
    texts = TEXTS if task == "embeddings" else [("Was it good?", text) for text in TEXTS]
    plain, _ = load(repository, task, "off")
    recorder = Card()
    monkeypatch.setattr(FastModel, "__init__", partialmethod(FastModel.__init__, recorder=recorder))
    graphed, optimizer = load(repository, task, "exact")
    for count in (6, 5, 6, 5, 6):
        texts = texts[1:] + texts[:1]
        torch.testing.assert_close(graphed(texts[:count]), plain(texts[:count]), atol=1e-4, rtol=1e-4)
    report = optimizer.news()["optimizations"]
    assert fast_model.GRAPHS in report["inUse"] and not report["notInUse"]
    assert recorder.replays


def test_helpers_prepare_a_hub_models_requests_and_change_no_answer():
    kinds = {
        "text": (MINILM, [text.encode() for text in TEXTS]),
        "pictures": (RESNET, [encoded(picture().rotate(30 * n)) for n in range(6)]),
    }
    models = [
        {"name": f"{kind}{helpers}", "url": f"hf:{repository}", "preprocess_workers": helpers}
        for kind, (repository, _) in kinds.items()
        for helpers in (0, 2)
    ]
    with Serve(settings={"models": models}) as server, ThreadPoolExecutor(7) as pool:
        for kind, (_, bodies) in kinds.items():
            sent = [*bodies, b'{"inputs": 5}'] * 3
            alone, staged = (
                list(pool.map(lambda body, name=name: server.predict(name, content=body), sent))
                for name in (f"{kind}0", f"{kind}2")
            )
            assert [each.status_code for each in staged] == ([200] * 6 + [422]) * 3
            for one, other in zip(alone, staged, strict=True):
                assert other.json() == (pytest.approx(one.json(), abs=1e-4) if one.is_success else one.json())
            report = server.describe(f"{kind}2")["handler"]["optimizations"]
            assert "preprocess helpers" in report["inUse"] and not report["notInUse"]
