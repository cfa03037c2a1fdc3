"""Answer a question from a folder of notes: embed to find passages, rerank them, and stream an answer."""

import argparse
import os
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import cohere
import numpy as np
import openai

CANDIDATES = 10  # Embeddings find this many passages cheaply, and the reranker reads each with the question.
PASSAGES = 2  # The chat model reads this many.
LEAST_RELEVANCE = 0.01  # Below this, a passage has nothing to do with the question.
TEXTS_IN_A_REQUEST = 256
PASSAGE_CHARS = 600  # Prose of this length is well within the embedding model's 256 tokens.


class Passage(NamedTuple):
    source: str
    text: str


def read_passages(folder: Path) -> list[Passage]:
    """Each paragraph of each text or Markdown file. A long one is split between words."""
    files = sorted(file for file in folder.rglob("*") if file.suffix in (".md", ".txt") and file.is_file())
    return [
        Passage(str(file.relative_to(folder)), text)
        for file in files
        for paragraph in re.split(r"\n\s*\n", file.read_text("utf-8-sig", errors="replace"))
        for text in textwrap.wrap(" ".join(paragraph.split()), PASSAGE_CHARS)
    ]


def embed(client: openai.OpenAI, texts: list[str]) -> np.ndarray:
    """A row of unit length for each text, so that a dot product is a cosine."""
    parts = (texts[start : start + TEXTS_IN_A_REQUEST] for start in range(0, len(texts), TEXTS_IN_A_REQUEST))
    replies = (client.embeddings.create(model="embed", input=part) for part in parts)
    vectors = np.array([each.embedding for reply in replies for each in reply.data])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def nearest(client: openai.OpenAI, question: str, passages: list[Passage]) -> list[Passage]:
    vectors = embed(client, [question, *(passage.text for passage in passages)])
    return [passages[index] for index in np.argsort(-(vectors[1:] @ vectors[0]))[:CANDIDATES]]


def most_relevant(client: cohere.ClientV2, question: str, passages: list[Passage]) -> list[Passage]:
    texts = [passage.text for passage in passages]
    results = client.rerank(model="rerank", query=question, documents=texts, top_n=PASSAGES).results
    return [passages[each.index] for each in results if each.relevance_score >= LEAST_RELEVANCE]


def print_answer(client: openai.OpenAI, question: str, passages: list[Passage]) -> None:
    context = "\n\n".join(passage.text for passage in passages)
    content = f"{context}\n\nAnswer from the text above, in one sentence. {question}"
    chunks = client.chat.completions.create(
        model="chat", messages=[{"role": "user", "content": content}], max_tokens=80, stream=True
    )
    for chunk in chunks:
        cut = " [cut short]" if chunk.choices[0].finish_reason == "length" else ""
        print(chunk.choices[0].delta.content or "", end=cut, flush=True)
    print(f"\n\nFrom {', '.join(dict.fromkeys(passage.source for passage in passages))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--notes", type=Path, default=Path(__file__).with_name("notes"))
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    if not (passages := read_passages(arguments.notes)):
        parser.error(f"{arguments.notes} has no .md or .txt file with text in it")

    key = os.environ.get("RELIGHT_INFERENCE_KEY", "unused")
    client = openai.OpenAI(base_url=f"{arguments.url}/v1", api_key=key)
    reranker = cohere.ClientV2(base_url=arguments.url, api_key=key)
    try:
        candidates = nearest(client, arguments.question, passages)
    except openai.APIConnectionError:
        parser.error(f"no server answers at {arguments.url}; start it with this folder's config.toml")
    except openai.BadRequestError as error:  # Code, tables and some scripts take a token for each character.
        parser.error(f"{error.message}. A lower PASSAGE_CHARS makes shorter passages")
    if best := most_relevant(reranker, arguments.question, candidates):
        print_answer(client, arguments.question, best)
    else:
        print("The notes say nothing about that.")


if __name__ == "__main__":
    main()
