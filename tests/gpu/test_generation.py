"""Many prompts at once through a real server, against the plain model reading each text alone."""

import random
import re
from importlib import import_module

import pytest
import torch

from tests.gpu.support import DEVICE, answer, together
from tests.support.server import Server

pytestmark = pytest.mark.slow

WORDS = 200
# Rounding may decide a near tie either way. This is how far below the best score a chosen token's may be.
ALLOWED = {"float32": 0.01, "bfloat16": 0.25}
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A Llama with random weights, whose tokens are the words w0 to w199, in each precision."""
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
    with Server({"device": DEVICE, "models": models}) as server:
        yield server, model.to(DEVICE).eval()


@pytest.mark.parametrize("dtype", ALLOWED)
def test_generation(row, served, dtype):
    (server, plain), chance = served, random.Random(0)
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
