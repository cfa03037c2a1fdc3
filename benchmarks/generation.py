"""Measure greedy generation on a running server: python -m benchmarks.generation URL MODEL

URL is the root of any OpenAI-style API, such as http://127.0.0.1:8000/v1. Every run sends the same prompts,
and servers remember prompts, so start the server afresh for each run.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import httpx

NEW_TOKENS = (16, 32, 64, 192)
CHAT_WORDS, TURN_WORDS, TURNS = 1200, 6, 7
_SENTENCE = (
    "the keeper of the old lighthouse walked down to the harbour every morning and counted the boats that "
    "had come back in the night while the village slept under a grey sky"
)


class Answer(NamedTuple):
    tokens: int
    first_s: float


Ask = Callable[[str, int], Answer]  # Given a prompt, and the most tokens to add.


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_SENTENCE.split(), k=count))


def workload(count: int, seed: int) -> list[tuple[str, int]]:
    """Prompts of log-normal length, with a median of 28 words, and how many tokens each asks for."""
    chance = random.Random(seed)
    lengths = [min(400, 1 + round(chance.lognormvariate(3.3, 0.7))) for _ in range(count)]
    return list(zip((words(chance, length) for length in lengths), itertools.cycle(NEW_TOKENS)))


def complete(client: httpx.Client, model: str, prompt: str, new_tokens: int) -> Answer:
    asked = {"model": model, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    started, first_s, last = time.monotonic(), 0.0, ""
    with client.stream("POST", "completions", json=asked | streamed) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                first_s, last = first_s or time.monotonic() - started, line
    return Answer(json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"], first_s)


def throughput(ask: Ask, clients: int, requests: int) -> str:
    started = time.monotonic()
    with ThreadPoolExecutor(clients) as threads:
        answers = list(threads.map(lambda asked: ask(*asked), workload(requests, seed=clients)))
    tokens = sum(answer.tokens for answer in answers)
    per_s = tokens / (time.monotonic() - started)
    first_s = statistics.median(answer.first_s for answer in answers)
    return f"{per_s:.1f} tokens/s over {tokens} tokens, and a median of {first_s:.2f} s to the first"


def next_turn(ask: Ask) -> str:
    """A long prompt, and then the same with a few more words each time."""
    chance = random.Random(0)
    turns = [words(chance, CHAT_WORDS), *(" " + words(chance, TURN_WORDS) for _ in range(TURNS))]
    first_s, *later_s = (ask(chat, 1).first_s for chat in itertools.accumulate(turns))
    next_ms = 1000 * statistics.median(later_s)
    return f"a median of {next_ms:.0f} ms to a token, after {first_s:.2f} s for the first {CHAT_WORDS} words"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model", help="its name on the server")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=32, help="from those clients together")
    arguments = parser.parse_args()
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with httpx.Client(base_url=arguments.url, timeout=600, trust_env=False, limits=limits) as client:
        ask = partial(complete, client, arguments.model)
        ask("Hello", 2)
        print("One client:", throughput(ask, 1, len(NEW_TOKENS)))
        print(f"{arguments.clients} clients:", throughput(ask, arguments.clients, arguments.requests))
        print("The next turn:", next_turn(ask))


if __name__ == "__main__":
    main()
