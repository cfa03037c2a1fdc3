"""Embeddings and reranking equal sentence-transformers' own, whatever a model's files ask for."""

import io
import json
from importlib import import_module

import numpy as np
import pytest

from tests.workers.hub import tiny
from tests.workers.hub.tiny import Served
from workers.hub import NPY

pytestmark = pytest.mark.slow

TEXTS = ["a cat", "b", "dogs bark at night", "http://localhost/a.png", "long " * 40, "Shouted TEXT"]
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}> {{ m.content }} {% endfor %}[SEP]"
CHAT = {"message": {"method": "forward", "method_output_name": "last_hidden_state", "format": "flat"}}
CUT = {"truncate": True}  # As the library does.
PROMPTS = {"prompts": {"query": "q: ", "passage": "passage: "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def st():
    return import_module("sentence_transformers")


@pytest.fixture(scope="module")
def modules():
    return import_module("sentence_transformers.sentence_transformer.modules")


def same(expected):
    return pytest.approx(np.asarray(expected), abs=2e-5)


def plain(m, base):
    return [m.Transformer(tiny.save(base)), m.Pooling(16)]


def chat(m, base):
    folder = tiny.save(base, "LlamaModel", TEMPLATE)
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    first = m.Transformer(folder, modality_config=text | CHAT, module_output_name="token_embeddings")
    return [first, m.Pooling(16, "lasttoken")]


def with_settings(**text):
    return lambda m, base: [m.Transformer(tiny.save(base), processing_kwargs={"text": text}), m.Pooling(16)]


def routed(m, base):
    router = m.Router.for_query_document(plain(m, base), [*plain(m, base), m.Dense(16, 16)])
    return [router, m.Normalize()]


def static(m, base):
    return [m.StaticEmbedding(m.Transformer(tiny.save(base)).tokenizer, embedding_dim=16)]


MODELS = {
    "chat template": (chat, {}),
    "chat template and prompts": (chat, PROMPTS),
    "use_residual": (lambda m, base: [*plain(m, base), m.Dense(16, 16, use_residual=True)], {}),
    "layer norm": (lambda m, base: [*plain(m, base), m.LayerNorm(16), m.Normalize()], {}),
    "max_length": (with_settings(max_length=6), {}),
    "no special tokens": (with_settings(add_special_tokens=False), {}),
    "fixed width": (with_settings(padding="max_length", max_length=24, padding_side="left"), {}),
    "truncate_dim": (lambda m, base: [*plain(m, base), m.Normalize()], {"truncate_dim": 6}),
    "prompts": (plain, PROMPTS),
    "prompt not pooled": (lambda m, base: [plain(m, base)[0], m.Pooling(16, include_prompt=False)], PROMPTS),
    "lower case": (
        lambda m, base: [m.Transformer(tiny.save(base), do_lower_case=True), m.Pooling(16, "cls")],
        {},
    ),
    "router": (routed, {"truncate_dim": 6}),
    "static": (static, PROMPTS),
}


def saved(st, modules, tmp_path, name):
    build, settings = MODELS[name]
    folder = tmp_path / "model"
    model = st.SentenceTransformer(modules=build(modules, tmp_path / "base"), device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return Served(folder, hub=CUT), st.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize("name", MODELS)
def test_embeddings_are_the_librarys(st, modules, tmp_path, name):
    served, direct = saved(st, modules, tmp_path, name)
    prompt = "passage" if direct.default_prompt_name else None
    replies = served.send(
        TEXTS, {"inputs": TEXTS[0]}, {"inputs": TEXTS, "parameters": {"prompt_name": prompt}}
    )
    answers = [np.array(json.loads(reply.body)) for reply in replies]
    assert answers[0] == same([direct.encode(text) for text in TEXTS])
    assert answers[1] == same(direct.encode(TEXTS[0]))
    assert answers[2] == same([direct.encode(text, prompt_name=prompt) for text in TEXTS])


@pytest.mark.parametrize("name", ["chat template and prompts", "fixed width", "router", "static"])
def test_a_text_that_is_read_in_pieces_has_the_librarys_vector(st, modules, tmp_path, name):
    served, direct = saved(st, modules, tmp_path, name)
    texts = [" ".join(TEXTS) * 50, " " * 6000 + "a cat" + " " * 6000]
    assert np.array(served(texts)) == same(direct.encode(texts))


@pytest.mark.parametrize("name", ["chat template", "max_length", "fixed width", "prompts", "router"])
def test_a_text_that_the_library_would_cut_is_refused_or_marked(st, modules, tmp_path, name):
    served, _ = saved(st, modules, tmp_path, name)
    with pytest.raises(ValueError, match=r"^400 A text has 1\d\d tokens, and this model takes (6|24|64);"):
        served({"inputs": "a " * 100, "truncate": False})
    cut, whole = served.send({"inputs": "a " * 100}, {"inputs": "a", "truncate": False})
    assert (dict(cut.headers)[b"x-truncated"], b"x-truncated" in dict(whole.headers)) == (b"true", False)


def test_a_static_models_tokenizer_does_not_cut_unasked(st, modules, tmp_path):
    (first,) = static(modules, tmp_path / "base")
    first.tokenizer.enable_truncation(8)
    st.SentenceTransformer(modules=[first], device="cpu").save(
        str(tmp_path / "model"), create_model_card=False
    )
    served = Served(tmp_path / "model")
    assert len(served("a " * 8)) == 16
    with pytest.raises(ValueError, match=r"^400 A text has 9 tokens, and this model takes 8;"):
        served("a " * 9)


def test_a_model_that_pads_in_its_own_way_gives_a_text_one_vector(st, modules, tmp_path):
    """Padding on the left moves BERT's positions."""
    first, pooling = with_settings(padding_side="left")(modules, tmp_path / "base")
    model = st.SentenceTransformer(modules=[first, pooling], device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert np.array(Served(tmp_path / "model")(TEXTS[:3])) == same([model.encode(text) for text in TEXTS[:3]])


def test_a_routed_model_that_lacks_weights_is_refused(st, modules, tmp_path):
    saved(st, modules, tmp_path, "router")
    tiny.change_json(tmp_path / "model/document_0_Transformer/config.json", num_hidden_layers=2)
    with pytest.raises(RuntimeError, match=r"it lacks .*encoder\.layer\.1"):
        Served(tmp_path / "model")


def test_a_request_can_shorten_normalise_and_keep_the_raw_vector(st, modules, tmp_path):
    served, direct = saved(st, modules, tmp_path, "layer norm")
    short = direct.encode("a cat", truncate_dim=4, normalize_embeddings=True)
    assert served({"inputs": "a cat", "dimensions": 4}) == same(short)
    del direct[-1]
    assert served({"inputs": "a cat", "normalize": False}) == same(direct.encode("a cat"))
    with pytest.raises(ValueError, match=r"^400 dimensions: this model's vectors have 16"):
        served({"inputs": "a", "dimensions": 17})


def test_a_request_chooses_what_becomes_of_a_long_text(st, modules, tmp_path):
    served, direct = saved(st, modules, tmp_path, "use_residual")
    text = "a " * 30 + "b " * 62
    assert served({"inputs": text, "truncation_direction": "Left"}) == same(direct.encode("b " * 62))
    assert served({"inputs": text}) == same(direct.encode(text))
    with pytest.raises(ValueError, match=r"^400 A text has 94 tokens, and this model takes 64"):
        served({"inputs": text, "truncate": False})


@pytest.mark.parametrize("architecture", ["BertModel", "BertForTokenClassification", "LlamaForCausalLM"])
def test_a_model_without_the_librarys_files_gives_the_mean_of_its_tokens(tmp_path, architecture):
    transformers = import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save(tmp_path, architecture))
    model = transformers.AutoModel.from_pretrained(tmp_path)
    means = [
        model(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0].mean(0).tolist()
        for text in TEXTS
    ]
    assert np.array(Served(tmp_path, "embeddings", CUT)(TEXTS)) == same(means)


def test_an_answer_that_could_be_too_large_is_refused_first_and_a_numpy_file_is_smaller(tmp_path):
    tiny.save(tmp_path)
    served = Served(tmp_path, max_response_size=1000)
    with pytest.raises(ValueError, match=r"^400 .* max_response_size is 1000"):
        served(["a b"] * 10)
    (reply,) = served.send(["a b"] * 10, headers=[(b"accept", NPY.encode())])
    assert (reply.content_type, reply.headers) == (NPY, [(b"x-input-tokens", b"40")])
    assert np.load(io.BytesIO(reply.body)) == same([served("a b")] * 10)


def test_the_rows_of_one_envelope_count_towards_one_answer(tmp_path):
    tiny.save(tmp_path)
    served = Served(tmp_path, max_response_size=2000, envelope="json")
    assert np.shape(served({"instances": ["a"] * 3})["predictions"]) == (3, 16)
    with pytest.raises(ValueError, match=r"^400 .* max_response_size is 2000"):
        served({"instances": ["a"] * 7})


def test_a_batch_that_runs_in_parts_keeps_its_order(tmp_path, monkeypatch):
    tiny.save(tmp_path)
    served = Served(tmp_path, hub=CUT)
    whole = served(TEXTS)
    monkeypatch.setattr("workers.hub.text.encoders.PROGRESS_TOKENS", 8)
    first, second = served.send(TEXTS[:4], TEXTS[4:])
    assert np.array(json.loads(first.body) + json.loads(second.body)) == same(whole)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("BertForSequenceClassification", {}),
        ("BertForSequenceClassification", PROMPTS),
        ("LlamaForCausalLM", PROMPTS),
    ],
)
def test_reranking_is_the_librarys(st, tmp_path, architecture, settings):
    template = TEMPLATE if "Llama" in architecture else None
    base, folder = tiny.save(tmp_path / "base", architecture, template, num_labels=1), tmp_path / "model"
    model = st.CrossEncoder(base, device="cpu", **settings)
    if template:
        model[1].true_token_id, model[1].false_token_id = 5, 6  # This vocabulary has no "yes" or "no".
    model.save(str(folder), create_model_card=False)
    ranked = st.CrossEncoder(str(folder), device="cpu").rank("pets", TEXTS)
    served = Served(folder, hub=CUT)
    assert served({"query": "pets", "documents": TEXTS}) == [
        {"index": each["corpus_id"], "score": pytest.approx(each["score"], abs=1e-4)} for each in ranked
    ]
    # The prompt makes the query the longer text, which gets the odd token.
    query, documents = "a b c " * 300, ["d e f " * 300 + "g", "d e f " * 1000]
    scores = st.CrossEncoder(str(folder), device="cpu").predict([(query, each) for each in documents])
    ranked_long = served({"query": query, "documents": documents})
    assert [each["score"] for each in sorted(ranked_long, key=lambda each: each["index"])] == same(scores)
    (raw,) = served({"query": "pets", "documents": TEXTS, "top_k": 1, "function_to_apply": "none"})
    assert 1 / (1 + np.exp(-raw["score"])) == pytest.approx(ranked[0]["score"], abs=1e-4)
