"""Adapters that share an engine with their base, against peft's `generate` for each alone."""

import random
from importlib import import_module
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.cuda_graphs import Graph
from tests.workers.hub import tiny
from tests.workers.hub.generation.test_backends import directly, ours, recorded, run  # noqa: F401
from tests.workers.hub.tiny import Served

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

SIZES = {"num_hidden_layers": 2, "eos_token_id": None, "hidden_size": 128, "intermediate_size": 128}
LORAS = {
    "wide": {"r": 4, "use_rslora": True},
    "narrow": {"target_modules": ["v_proj", "c_attn"], "lora_alpha": 32},
}


@pytest.fixture(scope="module")
def transformers():
    return import_module("transformers")


@pytest.fixture
def build(transformers, tmp_path):
    """The handler, and peft's model for each name. None is the base."""

    def build(architecture="LlamaForCausalLM", loras=LORAS, hub=None, optimize="off", change=None, **sizes):
        base = tiny.save(tmp_path / "base", architecture, **SIZES | sizes)
        kind = getattr(transformers, architecture)
        kind.from_pretrained(base, dtype="bfloat16").save_pretrained(base)  # So 16 bits can hold them.
        models = {None: kind.from_pretrained(base, dtype="float32")}
        for seed, (name, lora) in enumerate(loras.items()):
            model = kind.from_pretrained(base, dtype="float32")
            models[name] = tiny.save_adapter(tmp_path / name, model, seed=seed, **lora)
        if change:
            change(tmp_path / name)
        adapters = {name: tmp_path / name for name in loras}
        return Served(tmp_path / "base", hub=hub, adapters=adapters, batch_size=8, optimize=optimize), models

    return build


def prompt_for(served, name, tokens, new_tokens=8):
    offset = served.task._offsets[name] if name else 0
    return ours("sampling").Prompt(list(tokens), new_tokens, ours("sampling").GREEDY, offset=offset)


@pytest.mark.parametrize(
    ("architecture", "optimize", "paths"),
    [
        ("LlamaForCausalLM", "off", []),
        ("LlamaForCausalLM", "exact", ["fused layers"]),
        ("Qwen3ForCausalLM", "exact", ["fused layers"]),
        ("GPT2LMHeadModel", "exact", []),
    ],
)
def test_requests_for_each_adapter_and_the_base_share_steps(
    build, monkeypatch, architecture, optimize, paths
):
    monkeypatch.setattr(ours("tuning"), "MIN_SPEED_UP", 0)  # It then takes 16-bit weights where it can.
    served, models = build(architecture, optimize=optimize, num_key_value_heads=2)
    in_use = served.description.optimizations["inUse"]
    assert [path for path in in_use if "16-bit" not in path] == paths
    assert "its scores are not" not in str(served.description.optimizations)
    engine, chance = served.task._decoder._backend, random.Random(0)
    names = [*models] * 2
    asked = [
        prompt_for(served, name, chance.choices(range(5, 60), k=chance.randint(1, 30))) for name in names
    ]
    for prompt in asked:
        engine.add(prompt)
    assert [len(engine.step()) for _ in range(8)] == [len(asked)] * 8
    assert [each.generated for each in asked] == list(map(directly, map(models.get, names), asked))


def test_a_cached_prefix_is_reused_for_its_own_adapter_and_no_other(build):
    served, models = build()
    engine, texts = served.task._decoder._backend, set()
    for cached in 0, 40:
        for name, model in models.items():
            prompt = prompt_for(served, name, range(5, 46))
            assert (run(engine, [prompt]), prompt.cached_tokens) == ([directly(model, prompt)], cached)
            texts.add(tuple(prompt.generated))
    assert len(texts) == len(models)


def test_requests_that_give_up_their_pages_come_back_to_their_own_adapter(build):
    served, models = build(hub={"cache_tokens": 64})
    names = [*models] * 2
    asked = [prompt_for(served, name, range(5, 17), 30) for name in names]
    assert run(served.task._decoder._backend, asked) == list(map(directly, map(models.get, names), asked))


def test_steps_that_replay_a_graph_mix_adapters(build, transformers, recorded, tmp_path):  # noqa: F811
    served, models = build()
    limits, model = ours("decoding").Capacity(3, 64, 256), served.task._decoder._backend.model
    engine = ours("engine").Engine(
        model, served.task._prompter._tokenizer, limits, attention="sdpa", graphs=True
    )
    recorded.replays = 0
    asked = [prompt_for(served, name, range(5, 12)) for name in models]
    assert run(engine, asked) == list(map(directly, models.values(), asked))
    assert recorded.replays >= 7


@torch.inference_mode()
def test_a_recorded_pass_follows_the_ids_with_no_python(build):
    served, models = build()
    model, tokens = served.task._decoder._backend.model.model, torch.tensor([[5, 6]])
    layer, graph = model.layers[0].self_attn.v_proj, Graph(mock.Mock(fault=None, reserved=0, replays=0))
    graph.capture_begin()
    output = layer(model.embed_tokens(layer.routes.follow(tokens)))
    graph.capture_end()
    tokens[0, 1] += served.task._offsets["narrow"]
    graph.replay()
    for row, name in enumerate([None, "narrow"]):
        right = models[name].get_decoder().layers[0].self_attn.v_proj(model.embed_tokens.weight[5 + row])
        torch.testing.assert_close(output[0, row], right, atol=1e-4, rtol=1e-4)


def test_an_adapters_scores_for_a_prompt_are_pefts(build):
    served, models = build(optimize="exact")
    tokens = list(range(5, 20))
    asked = {name: prompt_for(served, name, tokens, 1) for name in models}
    for prompt in asked.values():
        prompt.scores_prompt, prompt.alternatives = True, 0
    run(served.task._decoder._backend, list(asked.values()))
    for name, prompt in asked.items():
        odds = models[name](torch.tensor([tokens])).logits[0].log_softmax(-1)
        expected = odds[range(len(tokens) - 1), tokens[1:]].tolist()
        assert [each.value for each in prompt.prompt_logprobs] == pytest.approx(expected, abs=0.01)


def spoil(folder):
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({name: each * torch.nan for name, each in weights.items()}, file)


def add_a_rule(folder):
    (folder / "generation_config.json").write_text('{"no_repeat_ngram_size": 2}')


@pytest.mark.parametrize(
    ("lora", "change", "told"),
    [
        ({"use_dora": True}, None, "it has use_dora"),
        ({"init_lora_weights": "pissa"}, None, "'pissa', which changes the base"),
        ({"modules_to_save": ["norm"]}, None, "it has modules_to_save"),
        ({"target_modules": ["lm_head"]}, None, "it brings lm_head.weight"),
        ({}, spoil, "not all finite"),
        ({}, add_a_rule, "asks for NoRepeatNGram"),
    ],
)
def test_an_adapter_that_cannot_share_is_refused_by_name(build, lora, change, told):
    with pytest.raises(RuntimeError, match=rf"config\.hub\.adapters\.odd: .*{told}"):
        build(loras={"odd": lora}, change=change)


def test_a_model_that_generates_in_whole_batches_lists_no_adapters(build):
    with pytest.raises(RuntimeError, match="whole batches, so it cannot share an engine"):
        build(change=lambda folder: add_a_rule(folder.with_name("base")))
