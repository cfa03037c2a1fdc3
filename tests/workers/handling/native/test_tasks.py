"""A handler that declares its task answers the clients made for that task."""

import io

import cohere
import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from tests.support.faulty import error_of

EMBEDDERS = [
    "def predict(texts: list[str]): return [[len(text), 0] for text in texts]",
    "def predict(text: str) -> list[float]: return [len(text), 0]",
    "class Embedder:\n  def load(self): ...\n  async def predict(self, text: str): return [len(text), 0]",
    "def predict(batch: list[In]): return [[len(item.text), 0] for item in batch]",
]


@pytest.fixture
def client(server):
    http = httpx.Client(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=http
    ) as client:
        yield client


@pytest.mark.parametrize("source", EMBEDDERS)
def test_embeddings(server, typed, client, source):
    post = typed(f"class In(BaseModel):\n  text: str\n@relight.task('embeddings')\n{source}")
    found = client.embeddings.create(model=post.name, input=["a", "abc"])
    assert [each.embedding for each in found.data] == [[1, 0], [3, 0]]
    assert client.embeddings.create(model=post.name, input="ab").data[0].embedding == [2, 0]
    assert server.client.post("/embed", json={"inputs": "ab"}).json() == [[1, 0]]
    assert InferenceClient(f"{server.url}/hf/{post.name}").feature_extraction("ab").tolist() == [2, 0]
    assert post(json={"inputs": ["ab"]}).json() == [[2, 0]]


def test_reranking(server, typed):
    post = typed("""
        @relight.task("reranking")
        def predict(query: str, documents: list[str]) -> list[float]:
            return [document.count(query) / len(document) for document in documents]
    """)
    client = cohere.ClientV2(base_url=server.url, api_key="unused", httpx_client=server.client)
    ranked = client.rerank(model=post.name, query="a", documents=["b", "ab"]).results
    assert [(each.index, each.relevance_score) for each in ranked] == [(1, 0.5), (0, 0)]
    assert server.client.post("/rerank", json={"query": "a", "texts": ["a"]}).json() == [
        {"index": 0, "score": 1}
    ]


def test_a_chat_streams_and_may_say_how_it_ended(typed, client, isolation):
    source = """
        class Message(BaseModel):
            role: str
            content: str

        @relight.task("text-generation")
        def predict(messages: list[Message], max_new_tokens: int = 9):
            yield from messages[-1].content[:max_new_tokens]
            yield {"text": "", "finish_reason": "length", "prompt_tokens": 3, "completion_tokens": 2}
    """
    asked = {"model": typed(source, isolation=isolation).name, "max_tokens": 2}
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": "abc"}]
    whole = client.chat.completions.create(messages=messages, **asked)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("ab", "length")
    assert whole.usage.total_tokens == 5
    chunks = client.chat.completions.create(messages=messages, stream=True, **asked)
    assert [text for chunk in chunks if (text := chunk.choices[0].delta.content)] == ["a", "b"]
    assert client.completions.create(prompt="xyz", **asked).choices[0].text == "xy"
    with pytest.raises(openai.BadRequestError, match="does not take the parameter 'temperature'"):
        client.chat.completions.create(messages=messages, temperature=0.5, **asked)


def test_a_handler_of_prompts_takes_a_chat_of_one_message(server, typed, client):
    name = typed("def predict(prompt: str): return prompt.upper()", task="text-generation").name
    message = {"role": "user", "content": "ab"}
    assert client.chat.completions.create(model=name, messages=[message]).choices[0].message.content == "AB"
    assert InferenceClient(f"{server.url}/hf/{name}").text_generation("ab") == "AB"
    with pytest.raises(openai.BadRequestError, match="one message"):
        client.chat.completions.create(model=name, messages=[message] * 2)


def test_speech(typed, client):
    post = typed("""
        @relight.task("automatic-speech-recognition")
        def predict(audio: bytes, language: str = "en") -> str:
            return f"{audio.decode()} in {language}"
    """)
    heard = client.audio.transcriptions.create(model=post.name, file=("a.wav", b"words"), language="fr")
    assert heard.text == "words in fr"


def test_labels_for_texts_and_pictures(server, typed):
    text = typed("@relight.task('text-classification')\ndef predict(text: str): return {text: 0.75}")
    (label,) = InferenceClient(f"{server.url}/hf/{text.name}").text_classification("good")
    assert (label.label, label.score) == ("good", 0.75)
    picture = typed("""
        @relight.task("image-classification")
        def predict(image: Image, top_k: int = 1):
            return {f"{image.width} wide": 1 / top_k}
    """)
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    client = InferenceClient(f"{server.url}/hf/{picture.name}")
    labels = [client.image_classification(file.getvalue(), top_k=top_k)[0] for top_k in (None, 2)]
    assert [(each.label, each.score) for each in labels] == [("3 wide", 1), ("3 wide", 0.5)]
    assert error_of(picture(content=b"text"), 422).startswith("image: ")
