"""Many prompts at once through a real server, against the plain model reading each text alone."""

import copy
import random
import re
from importlib import import_module

import pytest
import torch

from tests.gpu.support import DEVICE, answer, together
from tests.support.server import Server
from tests.workers.hub import tiny

pytestmark = pytest.mark.slow

WORDS = 200
# Rounding may decide a near tie either way. This is how far below the best score a chosen token's may be.
ALLOWED = {"float32": 0.01, "bfloat16": 0.25}
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A random Llama whose tokens are the words w0 to w199, in each precision, and an adapter of it."""
    folder, transformers, tokenizers = (
        tmp_path_factory.mktemp("llama"),
        *map(import_module, ["transformers", "tokenizers"]),
    )
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES, vocab_size=WORDS, max_position_embeddings=512, initializer_range=0.1, eos_token_id=None
    )
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    models = [{"name": dtype, "url": str(folder), "config": {"hub": {"dtype": dtype}}} for dtype in ALLOWED]
    adapter = tmp_path_factory.mktemp("adapter")
    tuned = tiny.save_adapter(adapter, copy.deepcopy(model), task_type="CAUSAL_LM")
    models[0]["config"]["hub"]["adapters"] = {"tuned": str(adapter)}
    with Server({"device": DEVICE, "models": models}) as server:
        yield server, model.to(DEVICE).eval(), tuned.to(DEVICE)


@pytest.mark.parametrize("dtype", ALLOWED)
def test_generation(row, served, dtype):
    (server, plain, _), chance = served, random.Random(0)
    asked = [
        (chance.choices(range(3, WORDS), k=chance.randint(1, 200)), chance.randint(1, 40)) for _ in range(48)
    ]

    def generate(prompt, count):
        body = {
            "prompt": " ".join(f"w{token}" for token in prompt),
            "max_new_tokens": count,
            "temperature": 0,
        }
        return [int(word[1:]) for word in answer(server, dtype, json=body).text.split()]

    def shortfall(prompt, count, tokens):
        assert len(tokens) == count
        with torch.inference_mode():
            scores = (
                plain(torch.tensor([prompt + tokens], device=DEVICE)).logits[0, len(prompt) - 1 : -1].cpu()
            )
        return float((scores.amax(dim=1) - scores[range(count), tokens]).max())

    server.wait_ready(dtype)
    replies = together(lambda each: generate(*each), asked)
    error = max(shortfall(*each, tokens) for each, tokens in zip(asked, replies, strict=True))
    ways = re.findall(rf"model={dtype}/.*(Generating .*)", server.log)
    row.update(Error=error, Allowed=ALLOWED[dtype], Notes="; ".join(ways))
    assert error <= ALLOWED[dtype], f"a token was chosen whose score is {error:.2g} below the best"
    wanted = "continuous batching and CUDA graphs" if DEVICE == "cuda" else "with continuous batching"
    assert wanted in ways[-1], "; ".join(ways)


def test_logprobs_of_adapters_samples_and_cached_prompts(row, served):
    """Every token's logprob is the right model's own, whatever else shares its steps."""
    (server, plain, tuned), chance = served, random.Random(0)
    start = chance.choices(range(3, WORDS), k=300)  # It fills a page, which later requests reuse.
    asked = [
        (name, start + chance.choices(range(3, WORDS), k=chance.randint(1, 40)), seed)
        for seed, name in enumerate(["float32", "tuned", "tuned"] * 10)
    ]

    def complete(name, prompt, seed):
        body = {"model": name, "prompt": prompt, "max_tokens": 12, "logprobs": 0, "seed": seed}
        options = {"temperature": seed % 2, "echo": seed % 5 == 0}
        response = server.client.post("/v1/completions", json=body | options)
        assert response.status_code == 200, response.text
        return response.json()

    def error_in(name, prompt, reply):
        logprobs = reply["choices"][0]["logprobs"]
        tokens = prompt + [int(word.strip()[1:]) for word in logprobs["tokens"][-12:]]
        with torch.inference_mode():
            scores = (tuned if name == "tuned" else plain)(torch.tensor([tokens], device=DEVICE)).logits
        expected = scores[0].log_softmax(dim=1)[range(len(tokens) - 1), tokens[1:]].cpu()
        found = torch.tensor([each for each in logprobs["token_logprobs"] if each is not None])
        return float((found - expected[-len(found) :]).abs().max())

    server.wait_ready("float32")
    replies = together(lambda each: complete(*each), asked)
    error = max(error_in(*each[:2], reply) for each, reply in zip(asked, replies, strict=True))
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    row.update(Error=error, Allowed=ALLOWED["float32"], Notes=f"{cached} tokens came from the cache")
    assert error <= ALLOWED["float32"] and cached
