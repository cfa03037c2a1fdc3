"""Fused layers and smaller weights on a CPU, on tiny models with random weights, against `generate`."""

import gc
import weakref

import pytest
import torch

from relight.testing import Client
from tests.workers.hub.generation.test_backends import (  # noqa: F401
    build,
    directly,
    ours,
    prompts,
    run,
    tokenizer,
    transformers,
)
from tests.workers.hub.generation.test_turns import PROMPT, complete, generated, model_of, save, words
from ts._optimize import Optimizer

# ruff: noqa: F811
pytestmark = pytest.mark.slow

FUSED, HALF, INT8, ONEDNN = "fused layers", "16-bit weights", "int8", "oneDNN"
# One takes two steps to read, and is then too long to share a call to attention with the others.
SHAPES = (5, 30), (300, 12), (1, 1), (32, 12), (64, 9), (7, 40)


@pytest.fixture(autouse=True)
def any_size_and_speed(transformers, monkeypatch):
    monkeypatch.setattr(ours("tuning"), "MIN_SPEED_UP", 0)
    monkeypatch.setattr(ours("weights"), "MIN_WEIGHTS", 0)
    monkeypatch.setattr(ours("weights"), "MIN_INT8_WEIGHTS", 2048)


@pytest.fixture
def has_half():
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("needs an x86 CPU")


@torch.no_grad()
def as_if_saved(model, dtype=torch.bfloat16):
    """Norms and biases start as ones and zeros, which would hide a mistake."""
    for each in model.parameters():
        each.copy_((each + (each.dim() == 1) * 0.2 * torch.randn_like(each)).to(dtype))
    return model


@pytest.fixture
def tuned(build, tokenizer):
    def tuned(kind="llama", level="exact", saved=torch.bfloat16, shared=False, free=2**40, **options):
        model, backend = build(kind, **options)
        as_if_saved(model, saved)
        optimizer = Optimizer(level, "cpu")
        optimizer.available_memory = lambda: free
        ours("tuning").tune(backend, tokenizer, optimizer, shares_weights=shared)
        return model, backend, optimizer.news()["optimizations"]

    return tuned


@pytest.mark.parametrize(
    ("kind", "options", "in_use"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}, [FUSED, HALF]),
        ("llama", {"num_key_value_heads": 4, "saved": torch.float32}, [FUSED, ONEDNN]),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0}, "shared": True}, [FUSED, ONEDNN]),
        ("mistral", {"sliding_window": None, "head_dim": 16}, [FUSED, HALF]),
        ("qwen2", {"tie_word_embeddings": True}, [FUSED, HALF]),
        ("qwen3", {"head_dim": 16, "saved": torch.float16}, [FUSED, HALF]),
        ("mistral", {"sliding_window": 32}, [HALF]),
        ("gpt2", {}, [HALF]),
        ("gemma", {"shared": True, "attention_bias": True}, [ONEDNN]),
    ],
)
def test_exact_gives_the_tokens_of_generate(tuned, has_half, kind, options, in_use):
    model, backend, record = tuned(kind, **options)
    assert record["inUse"] == list(record["gains"]) == in_use
    assert {*in_use, *record["notInUse"]} - {ONEDNN} == {FUSED, HALF}
    expected = [directly(model, prompt) for prompt in prompts(*SHAPES)]
    assert run(backend, prompts(*SHAPES)) == expected
    assert run(backend, prompts(*SHAPES)) == expected  # This time their starts are in the cache.


def test_onednn_copies_no_weights(tuned, has_half):
    model, backend, record = tuned(shared=True)
    assert ONEDNN in record["inUse"]
    assert {each.data_ptr() for each in backend.model.parameters()} <= {
        *map(torch.Tensor.data_ptr, model.parameters())
    }


def test_requests_that_overfill_the_cache_get_their_own_tokens_from_fused_layers(tuned):
    model, backend, record = tuned(cache_tokens=128)
    asked = prompts((40, 60), (30, 70), (50, 40), (20, 90))
    assert FUSED in record["inUse"]
    assert run(backend, asked) == [directly(model, prompt) for prompt in asked]


@pytest.mark.parametrize("reply_tokens", [1, 6])
def test_the_next_turn_of_a_chat_reads_little_more_than_its_new_tokens(build, reply_tokens):
    model, backend = build()
    first, second = prompts((403, reply_tokens), (6, 1))
    second.tokens[:0] = first.tokens + run(backend, [first])[0]
    expected, read = directly(model, second), []
    model.model.norm.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].shape[1]))
    assert run(backend, [second]) == [expected]
    assert sum(read) <= 6 + 4


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_fast_uses_int8_and_mostly_chooses_the_models_own_token(tuned, kind):
    model, backend, record = tuned(kind, "fast", initializer_range=0.1)
    asked = prompts(*[(length, 1) for length in range(1, 41)])
    found = run(backend, asked)
    assert INT8 in record["inUse"] and INT8 in record["gains"]
    assert ours("weights").Int8Linear in map(type, backend.model.modules())
    assert sum(tokens == directly(model, each) for tokens, each in zip(found, asked, strict=True)) >= 34


@pytest.mark.parametrize(
    ("limit", "value", "why"), [("MAX_DIVERGENCE", 1e-9, "nats"), ("MIN_SPEED_UP", 1e9, "times the speed")]
)
def test_int8_that_is_too_far_off_or_no_quicker_is_not_used(tuned, monkeypatch, limit, value, why):
    monkeypatch.setattr(ours("tuning"), limit, value)
    model, backend, record = tuned(level="fast", initializer_range=0.1)
    assert why in record["notInUse"][INT8]
    assert run(backend, asked := prompts((9, 30))) == [directly(model, *asked)]


@pytest.mark.parametrize(
    ("fault", "why"), [(lambda _, hidden: hidden, "scores are not those"), (lambda *_: 1 / 0, "ZeroDivision")]
)
def test_fused_layers_that_are_wrong_or_raise_cost_only_the_speed(tuned, monkeypatch, fault, why):
    monkeypatch.setattr(ours("fused")._Norm, "__call__", fault)
    model, backend, record = tuned()
    assert why in record["notInUse"][FUSED]
    assert run(backend, asked := prompts((9, 30))) == [directly(model, *asked)]


@pytest.mark.parametrize(
    ("options", "why"), [({"free": 1000}, "free memory"), ({"kind": "mamba"}, "whole batches")]
)
def test_the_record_says_why_a_model_keeps_its_weights(tuned, options, why):
    _, _, record = tuned(level="fast", **options)
    assert why in record["notInUse"][HALF] and why in record["notInUse"][INT8]


def test_a_model_with_a_layer_from_elsewhere_is_not_fused():
    class Adapted(torch.nn.Linear):
        pass

    model = model_of()
    model.model.layers[1].mlp.up_proj = Adapted(32, 32)
    with pytest.raises(Exception, match=r"layers\.1\.mlp\.up_proj comes from"):
        ours("fused").Fused(model)


def test_the_weights_that_were_replaced_are_freed(tuned, has_half):
    model, backend, _ = tuned()
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None and len(run(backend, prompts((5, 3)))[0]) == 3


@pytest.mark.parametrize("neighbour", [1e6, torch.inf, torch.nan, 0.0])
def test_int8_keeps_a_row_within_rounding_whatever_is_beside_it(neighbour):
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(48, 192), torch.randn(48), torch.randn(2, 192)
    rows[0, 7], weight[:, 7] = 30, weight[:, 7] / 30  # Without the rotation, this channel spoils the rest.
    rows[1] *= neighbour
    expected = torch.nn.functional.linear(rows[0], weight, bias)
    found = ours("weights").Int8Linear(weight, bias)(rows)[0]
    assert (found - expected).norm() < 0.045 * expected.norm()


@pytest.mark.parametrize(("level", "in_use"), [("off", []), ("exact", [FUSED, HALF])])
def test_a_served_model_says_what_it_uses(tmp_path, has_half, level, in_use):
    model = as_if_saved(model_of())
    with Client(save(tmp_path, model), config={"optimize": level}) as client:
        assert complete(client, PROMPT, [1] * 9)[0] == words(generated(model))
        (described,) = client.get(f"/models/{client.name}").json()
    assert described["handler"]["optimizations"]["inUse"] == in_use
