"""Choosing tokens. This needs no model."""

from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from workers.hub.generation.forms import GenerateForm
from workers.hub.generation.sampling import GREEDY, Prompt, Sampling, choose

ODDS = [0.1, 0.5, 0.15, 0.25]


def draw(sampling, tokens, generated):
    return Prompt(tokens, 1, sampling, generated=generated)


def scores(rows):
    return torch.tensor([ODDS] * rows).log()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, [each**2 for each in ODDS]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 0.5, 0, 0.25]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_settings_say(settings, weights):
    draws = [draw(Sampling(**{"top_k": 0, "seed": seed, **settings}), [], []) for seed in range(4000)]
    counts = Counter(choose(scores(4000), draws).tolist())
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("typical_p", [1e-6, 0.3, 0.6, 0.95])
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 12, 1.0), (0.8, 9, 0.95)])
def test_typical_sampling_draws_what_the_librarys_warpers_leave(typical_p, temperature, top_k, top_p):
    library = import_module("transformers")
    row = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    warpers = [
        library.TemperatureLogitsWarper(temperature),
        library.TopKLogitsWarper(top_k),
        library.TopPLogitsWarper(top_p),
        library.TypicalLogitsWarper(typical_p),
    ]
    expected = library.LogitsProcessorList(warpers)(None, row).softmax(dim=1)[0]
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "typical_p": typical_p}
    draws = [draw(Sampling(**settings, seed=seed), [], []) for seed in range(4000)]
    shares = choose(row.repeat(4000, 1), draws).bincount(minlength=12) / 4000
    assert (shares > 0).tolist() == (expected > 0).tolist()
    assert shares.tolist() == pytest.approx(expected.tolist(), abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [
        {"top_h": 0.6},
        {"epsilon_cutoff": 0.07},
        {"eta_cutoff": 0.3},
        {"top_h": 0.9, "top_k": 6, "top_p": 0.95, "epsilon_cutoff": 0.05, "eta_cutoff": 0.2},
    ],
)
def test_a_models_own_cutoffs_leave_the_tokens_that_generate_draws_from(rules):
    library = import_module("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    model = library.GPT2LMHeadModel(library.GPT2Config(**sizes)).eval()
    saved = library.GenerationConfig(do_sample=True, temperature=1.3, **rules)
    shown = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([[1, 2]]), saved, max_new_tokens=1, **shown)
    expected = output.scores[0].softmax(dim=1)[0]
    draws = [draw(Sampling.of(GenerateForm(prompt="a", seed=seed), saved), [], []) for seed in range(500)]
    shares = choose(output.logits[0].repeat(500, 1), draws).bincount(minlength=12) / 500
    assert 1 < expected.count_nonzero() < 12
    assert (shares > 0).tolist() == (expected > 0).tolist()
    assert shares.tolist() == pytest.approx(expected.tolist(), abs=0.07)


def test_a_draw_depends_on_its_seed_and_position_and_not_on_its_neighbours():
    draws = [draw(Sampling(top_k=3, seed=7), [], [0] * position) for position in range(20)]
    alone = [choose(scores(1), [draw]).item() for draw in draws]
    neighbours = [draw(GREEDY, [], []), draw(Sampling(top_k=0, temperature=9, typical_p=0.2), [], [])]
    together = choose(scores(22), neighbours + draws).tolist()
    assert (together[0], together[2:], len(set(alone))) == (1, alone, 3)


@pytest.mark.parametrize(
    ("sampling", "prompt", "generated", "token"),
    [
        (Sampling(repetition_penalty=3), [1], [], 3),
        (Sampling(presence_penalty=1), [1], [], 1),
        (Sampling(presence_penalty=1), [], [1], 3),
        (Sampling(presence_penalty=0.5), [], [1, 1], 1),
        (Sampling(frequency_penalty=0.5), [], [1, 1], 3),
    ],
)
def test_penalties(sampling, prompt, generated, token):
    assert choose(scores(2), [draw(sampling, prompt, generated), draw(GREEDY, [1], [1])]).tolist() == [
        token,
        1,
    ]


@pytest.mark.parametrize(
    ("asked", "saved", "expected"),
    [
        ({}, {}, GREEDY),
        (
            {"temperature": 0},
            {"do_sample": True, "repetition_penalty": 1.1},
            Sampling(repetition_penalty=1.1),
        ),
        ({"do_sample": False, "top_p": 0.5}, {}, GREEDY),
        ({"top_p": 0.5}, {}, Sampling(top_k=50, top_p=0.5)),
        ({"typical_p": 0.9}, {}, Sampling(top_k=50, typical_p=0.9)),
        ({}, {"do_sample": True, "typical_p": 0.9}, Sampling(top_k=50, typical_p=0.9)),
        ({"top_k": 0}, {"do_sample": True, "temperature": 0.6, "top_k": 20}, Sampling(0.6, top_k=0)),
    ],
)
def test_a_requests_settings_go_over_the_models(asked, saved, expected):
    config = SimpleNamespace(**{"do_sample": False, **saved})
    assert Sampling.of(GenerateForm(prompt="a", seed=0, **asked), config) == expected
