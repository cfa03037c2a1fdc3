"""Logprobs, biases, token ids and lengths through the routes, on tiny models against a plain forward pass."""

import random
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import openai
import pytest
import torch

from tests.support.server import Server
from tests.workers.hub.generation import scripted
from tests.workers.hub.generation.test_turns import model_of, save

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

MODELS = {
    "fused": {},
    "paged": {"kind": "gemma"},
    "batches": {"suppress_tokens": list(range(100))},  # Logprobs come before such a rule.
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def models(folder):
    return {name: scripted.save(folder / name, scripted.tokenizer(), **each) for name, each in MODELS.items()}


@pytest.fixture(scope="module")
def client(folder, models):
    save(folder / "t5", model_of("t5", decoder_start_token_id=0, num_decoder_layers=2))
    hubs = {"fused": {"cache_tokens": 1280}, "paged": {}, "batches": {"max_new_tokens": 9}, "t5": {}}
    served = [
        {"name": name, "url": str(folder / name), "config": {"hub": hub | {"task": "text-generation"}}}
        for name, hub in hubs.items()
    ]
    with Server({"models": served}) as server:
        for name in hubs:
            server.wait_ready(name)
        assert "Using fused layers" in server.log
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
            yield client


def some_tokens(count, seed=0):
    return random.Random(seed).choices(range(94), k=count)  # These are printable ASCII.


@torch.inference_mode()
def own_odds(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(dim=1)


@pytest.mark.parametrize("name", MODELS)
def test_a_prompts_logprobs_are_the_models_own_beside_other_requests_and_when_asked_again(
    client, models, name
):
    # The longest take several steps, and together they overfill the cache.
    prompts = [some_tokens(count) for count in (600, 1, 2, 257, 700, 600)]
    with ThreadPoolExecutor(1) as threads:
        threads.submit(client.completions.create, model=name, prompt=prompts[0], max_tokens=9)
        reply = client.completions.create(model=name, prompt=prompts, max_tokens=1, logprobs=2, echo=True)
    for tokens, choice in zip(prompts, reply.choices, strict=True):
        odds, found = own_odds(models[name], tokens), choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        expected = odds[range(len(tokens) - 1), tokens[1:]].tolist()
        assert found.token_logprobs[1:-1] == pytest.approx(expected, abs=2e-3)
        best = [max(top.values()) for top in found.top_logprobs[1:]]
        assert best == pytest.approx(odds.max(dim=1).values.tolist(), abs=2e-3)
        assert choice.text.startswith("".join(found.tokens[:-1]))
        assert found.text_offset == list(range(len(tokens) + 1))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_replys_logprobs_come_before_any_bias_temperature_or_grammar(client, models, name, stream):
    words, messages = scripted.tokenizer(), [{"role": "user", "content": "Hello"}]
    asked = {"model": name, "messages": messages, "max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    asked |= {"temperature": 2, "seed": 3, "logit_bias": {"200": 5}, "frequency_penalty": 1}
    if name != "batches":
        asked["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"const": "東京"}}}
    else:
        asked["logit_bias"] = dict.fromkeys(map(str, range(256, 320)), -100)
    reply = client.chat.completions.create(**asked, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    entries = [entry for each in choices if each.logprobs for entry in each.logprobs.content]
    alphabet = import_module("transformers.convert_slow_tokenizer").bytes_to_unicode()
    new = words.convert_tokens_to_ids([alphabet[entry.bytes[0]] for entry in entries])
    prompt = words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    odds = own_odds(models[name], prompt + new)[len(prompt) - 1 : -1]
    assert [entry.logprob for entry in entries] == pytest.approx(odds[range(6), new].tolist(), abs=2e-3)
    tops = [each.logprob for entry in entries for each in entry.top_logprobs]
    assert tops == pytest.approx(odds.topk(3).values.flatten().tolist(), abs=2e-3)


def test_the_token_that_ends_a_reply_has_a_logprob_and_no_bytes(client):
    """Evaluation harnesses drop the last entry, whatever it is."""
    asked = {"model": "fused", "logit_bias": {scripted.tokenizer().eos_token_id: 100}}
    (choice,) = client.completions.create(**asked, prompt="aé", echo=True, logprobs=0).choices
    assert (choice.text, choice.finish_reason, choice.logprobs.text_offset) == ("aé", "stop", [0, 1, 1, 2])
    said = client.chat.completions.create(**asked, messages=[{"role": "user", "content": "a"}], logprobs=True)
    (entry,) = said.choices[0].logprobs.content
    assert (entry.token, entry.bytes, entry.top_logprobs) == (scripted.END, None, [])


def test_the_bytes_of_a_prompts_tokens_are_its_text_whatever_the_tokenizer_adds():
    words, ours = scripted.sentencepiece(), "workers.hub.generation."
    sampling, speller = import_module(ours + "sampling"), import_module(ours + "logprobs").Speller(words)
    prompt = sampling.Prompt(words.encode("a é a"), 1, sampling.GREEDY)
    prompt.score_prompt(0, torch.zeros(len(prompt.tokens), len(words)))
    found = [entry["bytes"] for entry in speller.prompt(prompt, "a é a")]
    assert (found[0], b"".join(map(bytes, found[1:])).decode()) == (None, "a é a")


def test_a_prompt_can_be_scored_with_no_reply(client):
    reply = client.completions.create(model="fused", prompt="abc", max_tokens=0, echo=True, logprobs=0)
    (choice,) = reply.choices
    assert (choice.text, choice.logprobs.tokens, reply.usage.completion_tokens) == ("abc", ["a", "b", "c"], 0)


def test_a_long_reply_has_a_logprob_for_each_token_and_may_pass_the_default_length(client):
    asked = {"model": "fused", "prompt": "a", "logit_bias": {"65": 100}}
    reply = client.completions.create(**asked, max_tokens=1100, logprobs=0)
    assert (reply.choices[0].text, reply.choices[0].logprobs.text_offset) == ("b" * 1100, [*range(1, 1101)])


@pytest.mark.parametrize("name", [*MODELS, "t5"])
def test_a_bias_forces_or_bans_a_token(client, name):
    def first(bias):
        asked = {"prompt": [5, 6], "max_tokens": 1, "logprobs": 0, "logit_bias": bias}
        return client.completions.create(model=name, **asked).choices[0].logprobs.token_logprobs

    assert first({"150": 100}) == first({"150": 100, "151": -100}) != first({"150": -100, "151": 100})


def test_token_ids_are_the_text_that_they_spell(client):
    text, ids = (
        client.completions.create(model="fused", prompt=each, max_tokens=5, echo=True).choices
        for each in (f"{scripted.START}Hi", scripted.tokenizer().encode(f"{scripted.START}Hi"))
    )
    assert (text, text[0].text.startswith(f"{scripted.START}Hi")) == (ids, True)


def test_usage_says_how_much_of_a_prompt_was_cached(client):
    prompt = some_tokens(42, seed=1)
    usages = [client.completions.create(model="paged", prompt=prompt, max_tokens=1).usage for _ in range(2)]
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 40]


@pytest.mark.parametrize(
    ("model", "asked", "message"),
    [
        ("fused", {"prompt": [320]}, "prompt: this model's token ids end at 319, not 320"),
        ("fused", {"prompt": [10**30]}, "prompt: this model's token ids end at 319"),
        ("fused", {"prompt": [1] * 1280}, "The prompt has 1280 tokens"),
        ("fused", {"prompt": "a", "logit_bias": {"320": 1}}, "logit_bias: this model's token ids end at"),
        ("paged", {"prompt": "a", "max_tokens": 2048}, "max_tokens: can be at most 2047"),
        ("batches", {"prompt": "a", "max_tokens": 10}, r"at most 9 .* \(config.hub.max_new_tokens\)"),
        ("t5", {"prompt": "w5", "echo": True, "logprobs": 1}, "echo: a model with an encoder"),
    ],
)
def test_what_a_model_cannot_do_is_a_400_that_says_why(client, model, asked, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.completions.create(model=model, **asked)
