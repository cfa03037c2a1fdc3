"""The right answer to a question. Both the handlers and the tests use it."""

import zlib

DOCUMENTS = ["one", "two", "three"]  # What a reranker is asked to rank.


def answer(task, build, question):
    """It differs for each question, and for each build of a model's files."""
    text = f"{build} says {question}"
    numbers = [(byte + 1) / 257 for byte in zlib.crc32(text.encode()).to_bytes(4)]
    scores = {"reranking": numbers[: len(DOCUMENTS)], "text-classification": {text: 1.0}}
    return {"embeddings": numbers, **scores}.get(task, text)
