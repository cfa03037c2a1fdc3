"""LiteLLM and LangChain with their defaults, on tiny hub models. The right answers are transformers' own."""

import socket
from importlib import import_module
from types import SimpleNamespace

import openai
import pytest

from tests.support.server import Server
from tests.workers.hub import tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
QUIET = {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL} | {
    "LITELLM_MODE": "PRODUCTION",  # It then reads no .env file.
    "LANGSMITH_TRACING": "false",
    "TIKTOKEN_CACHE_DIR": "",  # LiteLLM sets this to its own copy of OpenAI's vocabularies.
}
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
LABELS = dict(enumerate(["one", "two", "three", "four", "five", "six"]))
TEXTS = ["a dog", "two cats", "tax law"]
NEW_TOKENS = 4
MESSAGES = [{"role": "user", "content": "a cat"}]


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    """The libraries' calls home are switched off, and one that is not gets no address."""
    look_up, others = socket.getaddrinfo, []

    def only_ours(host, *args, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not this machine")
        return look_up(host, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_ours)
        for name, value in QUIET.items():
            patch.setenv(name, value)
        yield
    assert not others


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "embed")
    tiny.save(folder / "rank", "BertForSequenceClassification", num_labels=1)
    tiny.save(folder / "mood", "BertForSequenceClassification", id2label=LABELS)
    tiny.save(folder / "chat", "LlamaForCausalLM", TEMPLATE, eos_token_id=None)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    tasks = {"embed": "embeddings", "rank": "reranking", "mood": "text-classification"}
    models = [
        {"url": folder / name, "task": task, "min_workers": 1, "optimize": "off"}
        for name, task in (tasks | {"chat": "text-generation"}).items()
    ]
    with Server({"models": models, "default_startup_timeout": 500, "isolation": "thread"}) as server:
        for model in models:
            assert server.admin.put(f"/models/{model['url'].name}?synchronous=true", timeout=500).is_success
        yield server


@pytest.fixture(scope="module")
def right(folder):
    transformers = import_module("transformers")

    def load(name, kind):
        return kind.from_pretrained(folder / name), transformers.AutoTokenizer.from_pretrained(folder / name)

    model, tokenizer = load("embed", transformers.AutoModel)
    means = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    model, tokenizer = load("rank", transformers.AutoModelForSequenceClassification)
    scores = [model(**tokenizer("cat", text, return_tensors="pt")).logits.sigmoid().item() for text in TEXTS]
    model, tokenizer = load("chat", transformers.AutoModelForCausalLM)

    def continued(special):
        prompt = tokenizer("a cat", add_special_tokens=special, return_tensors="pt")
        whole = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
        return tokenizer.decode(whole[prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    return SimpleNamespace(
        vectors=[pytest.approx(each.tolist(), abs=1e-4) for each in means],
        units=[pytest.approx((each / each.norm()).tolist(), abs=1e-4) for each in means],
        ranks=[(scores.index(each), pytest.approx(each, abs=1e-4)) for each in sorted(scores, reverse=True)],
        reply=letters(continued(False)),
        completion=letters(continued(True)),
    )


def letters(text):
    """How the pieces of words are joined is for the tests of generation."""
    return text.replace("##", "").replace(" ", "")


@pytest.fixture(scope="module")
def litellm(loopback_only):
    litellm = import_module("litellm")
    litellm.disable_hf_tokenizer_download = True
    # For its `huggingface` provider it asks the hub for each model's context, and has no switch for that.
    assert litellm.utils._get_max_position_embeddings
    litellm.utils._get_max_position_embeddings = lambda model_name: None
    return litellm


@pytest.mark.parametrize(
    ("model", "base"),
    [
        ("openai/chat", "/v1"),
        ("hosted_vllm/chat", "/v1"),
        ("huggingface/tgi", ""),
        ("huggingface/tgi", "/hf/chat"),
    ],
)
def test_litellm_chats(litellm, server, right, model, base):
    options = {"api_base": server.url + base, "api_key": "unused", "max_tokens": NEW_TOKENS}
    said = litellm.completion(model, MESSAGES, **options).choices[0].message
    pieces = litellm.completion(model, MESSAGES, stream=True, **options)
    streamed = "".join(piece.choices[0].delta.content or "" for piece in pieces)
    assert letters(said.content) == letters(streamed) == right.reply
    later = litellm.completion(model, [*MESSAGES, said, said.model_dump(), *MESSAGES], **options)
    assert later.usage.completion_tokens == NEW_TOKENS


@pytest.mark.parametrize("provider", ["openai", "text-completion-openai", "hosted_vllm"])
def test_litellm_completes(litellm, server, right, provider):
    options = {"api_base": f"{server.url}/v1", "api_key": "unused", "max_tokens": NEW_TOKENS}
    whole = litellm.text_completion("a cat", f"{provider}/chat", **options).choices[0].text
    pieces = litellm.text_completion("a cat", f"{provider}/chat", stream=True, **options)
    assert (
        letters(whole) == letters("".join(each.choices[0].text or "" for each in pieces)) == right.completion
    )


@pytest.mark.parametrize(
    ("provider", "base"),
    [
        ("openai", "/v1"),
        ("hosted_vllm", "/v1"),
        ("infinity", ""),
        ("jina_ai", "/v1"),
        ("huggingface", "/hf/embed"),
    ],
)
def test_litellm_embeds(litellm, server, right, provider, base):
    # Without its task, LiteLLM would ask the hub what the model is.
    task = {"input_type": "embed"} if provider == "huggingface" else {}
    reply = litellm.embedding(
        f"{provider}/embed", TEXTS, api_base=server.url + base, api_key="unused", **task
    )
    assert [each["embedding"] for each in reply.data] == right.vectors


@pytest.mark.parametrize("provider", ["cohere", "jina_ai", "hosted_vllm", "huggingface", "infinity"])
def test_litellm_reranks(litellm, server, right, provider):
    options = {"top_n": 2, "api_base": server.url, "api_key": "unused"}
    if provider == "infinity":  # Its request is the same as vLLM's, and it reads a document in another shape.
        options["return_documents"] = False
    results = litellm.rerank(f"{provider}/rank", "cat", TEXTS, **options).results
    assert [(each["index"], each["relevance_score"]) for each in results] == right.ranks[:2]
    if provider != "infinity":
        assert results[0]["document"]["text"] == TEXTS[results[0]["index"]]


def test_langchains_embeddings_are_told_how_to_send_text(litellm, server, right):
    embeddings = import_module("langchain_openai").OpenAIEmbeddings
    options = {"model": "embed", "base_url": f"{server.url}/v1", "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings(**options).embed_documents(TEXTS)
    assert embeddings(check_embedding_ctx_length=False, **options).embed_documents(TEXTS) == right.vectors


@pytest.mark.parametrize("path", ["/hf/chat", "?model=chat"])
def test_langchains_hugging_face_endpoint(server, right, path):
    langchain = import_module("langchain_huggingface")
    model = langchain.HuggingFaceEndpoint(endpoint_url=server.url + path, max_new_tokens=NEW_TOKENS)
    assert letters(model.invoke("a cat")) == letters("".join(model.stream("a cat"))) == right.completion
    chat = langchain.ChatHuggingFace(llm=model)
    assert chat.invoke("a cat").usage_metadata["output_tokens"] == NEW_TOKENS
    assert letters("".join(each.content for each in chat.stream("a cat", temperature=0))) == right.reply


def test_langchains_hugging_face_embeddings(server, right):
    embeddings = import_module("langchain_huggingface").HuggingFaceEndpointEmbeddings
    assert embeddings(model_kwargs={"model": f"{server.url}/embed"}).embed_documents(TEXTS) == right.units


def test_teis_predict_gives_every_label_as_the_pipeline_does(server, folder):
    classify = import_module("transformers").pipeline("text-classification", folder / "mood", top_k=None)
    expected = classify(["a dog", {"text": "a", "text_pair": "cat"}])
    found = server.client.post("/predict", json={"inputs": [["a dog"], ["a", "cat"]]}).json()
    assert found == [[pytest.approx(label, abs=1e-4) for label in row] for row in expected]


def test_teis_info_is_true_to_each_model(server):
    embed, rank, mood = (
        server.client.get(f"/info?model={name}").json() for name in ("embed", "rank", "mood")
    )
    assert (embed["model_dtype"], embed["max_input_length"]) == ("float32", tiny.MAX_TOKENS)
    assert embed["model_type"] == {"embedding": {"pooling": "mean"}}
    assert rank["model_type"] == {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    assert mood["model_type"]["classifier"]["label2id"] == {name: number for number, name in LABELS.items()}
