"""Where an adapter's base comes from, and what the two are for together. No model is loaded here."""

import contextlib
import json
import os

import pytest

from app.config.load import load_settings
from app.config.settings import ModelSettings, Settings
from app.registry.lazy import resolve_for_listing
from app.registry.reload import files_of
from app.sources.hub import adapters, describe
from app.sources.opener import Opener
from app.sources.scratch import Scratch
from workers.errors import ServingError
from workers.hub.adapters.folders import laid_over


def save(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def model(architecture="LlamaForCausalLM", **config):
    return {"config.json": {"architectures": [architecture], **config}, "model.safetensors": ""}


def adapter(base, **settings):
    config = {"peft_type": "LORA", "base_model_name_or_path": base and str(base), **settings}
    return {"adapter_config.json": config, "adapter_model.safetensors": ""}


@pytest.fixture
def store(tmp_path):
    return save(tmp_path / "store", {})


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """What was asked of the hub, whose repositories are the folders in `tmp_path / "hub"`."""
    urls = []

    def fetch(url, *_, **__):
        urls.append(url)
        return describe.SavedModel(url, tmp_path / "hub" / url.removeprefix("hf:").partition("@")[0])

    for module in adapters, describe:
        monkeypatch.setattr(module, "fetch", fetch)
    save(tmp_path / "hub/org/base", model())
    return urls


@pytest.fixture
def spec_of(store, fetched, monkeypatch):
    monkeypatch.setattr(describe, "_LIBRARIES", ())  # Only a worker needs them.
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(contextlib.closing(Scratch()))

        def open_model(url, hub=None, from_api=False, allowed_urls=(), **options):
            settings = Settings(model_store=store, allowed_urls=list(allowed_urls))
            opener = Opener(settings=settings, scratch=scratch, from_api=from_api)
            stack.callback(opener.close, for_good=True)
            declared = ModelSettings(url=str(url), config={"hub": hub or {}}, **options)
            return resolve_for_listing(declared, opener).spec

        yield open_model


def test_the_base_is_a_folder_or_else_a_repository(spec_of, store, tmp_path, fetched, monkeypatch):
    here, beside = save(tmp_path / "home/here", model()), save(store / "beside", model())
    monkeypatch.chdir(here.parent)
    for name, found in (
        (here, here),
        ("./here", here),
        ("beside", beside),
        ("org/base", tmp_path / "hub/org/base"),
    ):
        assert spec_of(save(store / "tuned", adapter(name, revision="v2"))).base_model == found
    assert fetched == ["hf:org/base@v2"]


def test_a_setting_names_another_base(spec_of, store, tmp_path):
    tuned = save(store / "tuned", adapter("/on/the/trainer"))
    with pytest.raises(ServingError, match=r"'/on/the/trainer', which is not there.*config\.hub\.base"):
        spec_of(tuned)
    assert spec_of(tuned, {"base": "hf:org/base"}).base_model == tmp_path / "hub/org/base"


def test_a_configuration_names_folders_from_where_it_stands(tmp_path):
    base, one = save(tmp_path / "base", {}), save(tmp_path / "one", {})
    table = 'config.hub = { base = "base", adapters = { one = "./one", two = "hf:org/two" } }'
    save(tmp_path, {"config.toml": f'[[models]]\nurl = "base"\n{table}'})
    (declared,) = load_settings(tmp_path / "config.toml").models
    assert declared.config["hub"] == {"base": str(base), "adapters": {"one": str(one), "two": "hf:org/two"}}


@pytest.mark.parametrize("name", ["{private}", "../private", "tuned/../../private", "file://{private}"])
def test_the_api_reaches_no_folder_through_an_adapter(spec_of, store, tmp_path, name):
    private, told = tmp_path / "private", set()
    save(store / "tuned", adapter(name.format(private=private)))
    for _ in "before it exists", "after":
        with pytest.raises(ServingError, match="is not there or may not be read") as refusal:
            spec_of("tuned", from_api=True)
        told.add(refusal.value.message)
        save(private, model())
    assert len(told) == 1


def test_the_api_reaches_a_base_that_it_could_have_registered(spec_of, store, tmp_path, fetched):
    for base in save(store / "base", model()), save(tmp_path / "approved/base", model()):
        save(store / "tuned", adapter(base))
        assert spec_of("tuned", from_api=True, allowed_urls=["file://.*/approved/.*"]).base_model == base
    save(store / "tuned", adapter("org/base"))
    with pytest.raises(ServingError, match="hf:org/base does not match any allowed URL"):
        spec_of("tuned", from_api=True)
    assert fetched == []
    assert spec_of("tuned", from_api=True, allowed_urls=["hf:org/.*"]).task == "text-generation"


def test_an_adapter_from_the_hub_names_no_folder(spec_of, tmp_path, fetched, monkeypatch):
    private = save(tmp_path / "home/org/base", model())
    monkeypatch.chdir(tmp_path / "home")
    save(tmp_path / "hub/org/tuned", adapter(private))
    with pytest.raises(ServingError, match="which an adapter from the hub may not read"):
        spec_of("hf:org/tuned")
    save(tmp_path / "hub/org/tuned", adapter("org/base"))
    assert spec_of("hf:org/tuned").base_model == tmp_path / "hub/org/base"
    assert spec_of("hf:org/tuned", {"base": str(private)}).base_model == private


def test_a_lazy_model_fetches_neither_its_base_nor_its_adapters(spec_of, store, fetched):
    assert spec_of(save(store / "tuned", adapter("org/base")), lazy=True).lazy
    listed = spec_of(save(store / "base", model()), {"adapters": {"sql": "hf:org/sql"}}, lazy=True)
    assert (list(listed.adapters), fetched) == (["sql"], [])


@pytest.mark.parametrize(
    ("files", "told"),
    [
        (adapter("org/base", peft_type="PROMPT_TUNING"), "needs a handler of your own: prompt tuning"),
        (adapter("org/base", alora_invocation_tokens=[5]), "needs a handler of your own: aLoRA"),
        (adapter("org/base", peft_type=None), "has no peft_type"),
        (adapter(None), "names none"),
        ({"adapter_config.json": {"peft_type": "LORA"}}, "with no adapter_model.safetensors"),
        (adapter("tuned"), "has an adapter itself"),
        (adapter("."), "has no config.json and weights"),
    ],
)
def test_what_cannot_be_served_is_named_before_a_download(spec_of, store, fetched, files, told, monkeypatch):
    monkeypatch.chdir(store)
    with pytest.raises(ServingError, match=told):
        spec_of(save(store / "tuned", files))
    assert fetched == []


@pytest.mark.parametrize(
    ("files", "hub", "told"),
    [
        (model(), {"base": "hf:org/base"}, "base is for a peft adapter alone"),
        (model(), {"adapters": {"one": "hf:org/base"}}, "adapters.one: hf:org/base is not a peft adapter"),
        (model(), {"adapters": {"one": "https://example.com/one.zip"}}, "neither a folder nor of the form"),
        (model(), {"adapters": {"a/b": "one"}}, "should match pattern"),
        (model("BertModel"), {"adapters": {"one": "one"}}, "does not go with embeddings"),
        (adapter("org/base"), {"adapters": {"one": "one"}}, "adapters is for a base"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(spec_of, store, files, hub, told):
    with pytest.raises(ServingError, match=told):
        spec_of(save(store / "m", files), hub)


def card(tag):
    return {"README.md": f"---\npipeline_tag: {tag}\n---\n"}


@pytest.mark.parametrize(
    ("base", "settings", "own", "task"),
    [
        (model("BertForMaskedLM") | card("fill-mask"), {"task_type": "SEQ_CLS"}, {}, "text-classification"),
        (model("BertForMaskedLM"), {"task_type": "FEATURE_EXTRACTION"}, {}, "embeddings"),
        (model("GPT2LMHeadModel"), {"task_type": "TOKEN_CLS"}, {}, "token-classification"),
        (model("GPT2LMHeadModel"), {"task_type": "CAUSAL_LM"}, {}, "text-generation"),
        (model("T5ForConditionalGeneration") | card("translation"), {}, {"README.md": "Hi"}, "translation"),
        (
            model("T5ForConditionalGeneration") | card("translation"),
            {},
            card("summarization"),
            "summarization",
        ),
        (
            model("WhisperForConditionalGeneration"),
            {"task_type": "SEQ_2_SEQ_LM"},
            {},
            "automatic-speech-recognition",
        ),
        (
            model("ViTModel"),
            {"auto_mapping": {"base_model_class": "ViTForImageClassification"}},
            {},
            "image-classification",
        ),
    ],
)
def test_the_task_is_the_adapters_and_otherwise_its_bases(spec_of, store, base, settings, own, task):
    assert spec_of(save(store / "tuned", adapter(save(store / "base", base), **settings) | own)).task == task


@pytest.mark.parametrize(
    ("own", "hidden"),
    [
        ({"generation_config.json": {}}, set()),
        ({"vocab.txt": ""}, {"tokenizer.json", "tokenizer_config.json"}),
        ({"tokenizer_config.json": {"chat_template": "its own"}}, {"chat_template.jinja"}),
        ({"preprocessor_config.json": {}}, {"processor_config.json"}),
    ],
)
def test_none_of_the_bases_files_is_read_in_place_of_the_adapters(tmp_path, own, hidden):
    names = [f"{kind}_config.json" for kind in ("tokenizer", "generation", "processor")]
    base = save(
        tmp_path / "base", model() | {name: {} for name in (*names, "tokenizer.json", "chat_template.jinja")}
    )
    tuned = save(tmp_path / "tuned", adapter(base) | own)
    expected = {file.name: file for file in [*base.iterdir(), *tuned.iterdir()] if file.name not in hidden}
    with laid_over(base, tuned) as folder:
        assert {file.name: file.readlink() for file in folder.iterdir()} == expected


def test_adapters_share_a_folder_for_their_base_until_that_changes(spec_of, store):
    base = save(store / "base", model())
    one, two = (spec_of(save(store / name, adapter(base))) for name in ("one", "two"))
    assert one.weights_dir == two.weights_dir != spec_of("one", {"dtype": "bfloat16"}).weights_dir
    assert base / "model.safetensors" in files_of(one, ModelSettings(url="one"), store).paths
    os.utime(base / "model.safetensors", (0, 0))
    assert spec_of("one").weights_dir != one.weights_dir


def test_a_shared_folder_goes_with_the_last_of_its_models():
    with contextlib.closing(Scratch()) as scratch, contextlib.ExitStack() as second:
        with contextlib.ExitStack() as first:
            (folder := scratch.shared_name("base", first)).mkdir()
            assert scratch.shared_name("base", second) == folder
        assert folder.exists()
        second.close()
        assert not folder.exists()
