"""Measure text generation on a running server: python -m benchmarks.generation URL TOKENIZER

URL is a model's, such as http://127.0.0.1:8000/predictions/chat. Tokens are counted from the text that
comes back, so any release can be measured alike.
"""

import argparse
import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
from tokenizers import Tokenizer

NEW_TOKENS = (16, 32, 64, 192)
_SENTENCE = (
    "the keeper of the old lighthouse walked down to the harbour every morning and counted the boats that "
    "had come back in the night while the village slept under a grey sky"
)


@dataclass(frozen=True)
class Answer:
    text: str
    first_s: float
    ended: float  # By the monotonic clock.


def workload(count: int) -> list[tuple[str, int]]:
    """Prompts of log-normal length, with a median of 28 words, and how many tokens each asks for."""
    chance = random.Random(0)
    lengths = [min(400, 1 + round(chance.lognormvariate(3.3, 0.7))) for _ in range(count)]
    prompts = [" ".join(chance.choices(_SENTENCE.split(), k=length)) for length in lengths]
    return list(zip(prompts, itertools.cycle(NEW_TOKENS)))


def ask(client: httpx.Client, url: str, prompt: str, new_tokens: int) -> Answer:
    started, first_s, text = time.monotonic(), 0.0, ""
    with client.stream("POST", url, json={"prompt": prompt, "max_new_tokens": new_tokens}) as response:
        response.raise_for_status()
        for piece in response.iter_text():
            first_s, text = first_s or time.monotonic() - started, text + piece
    return Answer(text, first_s, time.monotonic())


def measure(url: str, tokenizer: Tokenizer, clients: int, requests: int) -> tuple[float, float]:
    """Tokens a second, and the median wait for a first token."""
    limits = httpx.Limits(max_connections=None)
    with httpx.Client(timeout=600, trust_env=False, limits=limits) as client:
        ask(client, url, "Hello", 2)
        started = time.monotonic()
        with ThreadPoolExecutor(clients) as threads:
            answers = list(threads.map(lambda asked: ask(client, url, *asked), workload(requests)))
    tokens = sum(len(tokenizer.encode(answer.text, add_special_tokens=False)) for answer in answers)
    elapsed_s = max(answer.ended for answer in answers) - started
    return tokens / elapsed_s, statistics.median(answer.first_s for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("tokenizer", help="a model's name on the hub")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=64)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(arguments.tokenizer)
    per_s, first_s = measure(arguments.url, tokenizer, arguments.clients, arguments.requests)
    print(
        f"{arguments.clients} client(s): {per_s:.1f} tokens/s, and a median of {first_s:.2f} s to the first"
    )


if __name__ == "__main__":
    main()
