"""An adapter's folder is a model on every task, and its answers are those of peft."""

import base64
import contextlib
import io
import shutil
from importlib import import_module

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from app.config.settings import ModelSettings, Settings
from app.registry.resolve import resolve
from app.sources.opener import Opener
from app.sources.scratch import Scratch
from tests.workers.hub import tiny
from tests.workers.hub.sounds import RATE, recording
from workers import host

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

LLAMA = "LlamaForCausalLM"
TEXT = "a b c"


@pytest.fixture(scope="module")
def transformers():
    return import_module("transformers")


@pytest.fixture(scope="module")
def peft():
    return import_module("peft")


@pytest.fixture
def serve(tmp_path):
    """A folder, opened as one server would open it, and loaded in this process."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(contextlib.closing(Scratch()))

        def load(folder, hub=None, **options):
            opener = Opener(settings=Settings(state_dir=tmp_path, engine_cache_size=0), scratch=scratch)
            stack.callback(opener.close, for_good=True)
            declared = ModelSettings(url=str(folder), config={"hub": hub or {}}, **options)
            served = tiny.InProcess(resolve(declared, opener).spec)
            served.task = served.handler.entry.target.__self__
            return served

        yield load


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def tuned(tmp_path):
    return tmp_path / "tuned"


def tokens(folder, *texts):
    return import_module("transformers").AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")


def scores(logits, names=None):
    odds = logits[0].softmax(-1).tolist()
    names = names or [f"LABEL_{index}" for index in range(len(odds))]
    return pytest.approx(dict(zip(names, odds, strict=True)), abs=1e-4)


def check_generates_as(served, model, folder, prompt=TEXT):
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(folder)
    given = tokenizer(prompt, return_tensors="pt")
    (whole,) = model.generate(**given, max_new_tokens=8, do_sample=False)
    new = whole[given.input_ids.shape[1] :].tolist()
    sampling = import_module("workers.hub.generation.sampling")
    backend = served.task._decoder._backend
    backend.run([asked := sampling.Prompt(given.input_ids[0].tolist(), 8, sampling.GREEDY)])
    assert asked.generated == new


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("LoraConfig", {"use_rslora": True, "rank_pattern": {"q_proj": 4}}),
        ("LoraConfig", {"use_dora": True}),
        ("LoraConfig", {"init_lora_weights": "pissa"}),  # It changes the weights of the base too.
        ("LoraConfig", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("LoraConfig", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("LoraConfig", {"bias": "all"}),
        ("IA3Config", {}),
        ("VeraConfig", {"r": 4}),
    ],
)
def test_generation(transformers, peft, serve, base, tuned, method, settings):
    tiny.save(base, LLAMA, eos_token_id=None, attention_bias=True)
    config = getattr(peft, method)(task_type="CAUSAL_LM", **settings)
    model = tiny.save_adapter(tuned, transformers.AutoModelForCausalLM.from_pretrained(base), config)
    check_generates_as(serve(tuned), model, base)
    with pytest.raises(AssertionError):
        check_generates_as(serve(base), model, base)


@pytest.mark.parametrize(
    ("tied", "with_config"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_an_adapter_may_bring_new_tokens(transformers, serve, base, tuned, tied, with_config):
    tiny.save(base, LLAMA, eos_token_id=None, tie_word_embeddings=tied)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<sql>"])
    tokenizer.save_pretrained(tuned)
    (model := transformers.AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(len(tokenizer))
    if with_config:
        model.config.save_pretrained(tuned)
    model = tiny.save_adapter(tuned, model, task_type="CAUSAL_LM")
    check_generates_as(serve(tuned), model, tuned, "a <sql>")
    if not tied:
        weights = load_file(file := tuned / "adapter_model.safetensors")
        save_file({name: each.clone() for name, each in weights.items() if "lm_head" not in name}, file)
        with pytest.raises(RuntimeError, match=r"no output layer|lacks \['lm_head"):
            serve(tuned)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("BertModel", {}),
        ("DistilBertForMaskedLM", {"hidden_dim": 16}),
        ("RobertaForMaskedLM", {}),
        (LLAMA, {"pad_token_id": 0}),
        ("BertForSequenceClassification", {"id2label": {0: "bad", 1: "good"}}),
    ],
)
def test_a_classifier_has_its_own_number_of_labels(transformers, serve, base, tuned, architecture, settings):
    tiny.save(base, architecture, **settings)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label={0: "x", 1: "y", 2: "z"}, ignore_mismatched_sizes=True
    )
    model = tiny.save_adapter(tuned, model, task_type="SEQ_CLS")
    logits = model(tokens(base, TEXT).input_ids).logits
    assert serve(tuned)(TEXT) == scores(logits)
    model.config.save_pretrained(tuned)
    assert serve(tuned)(TEXT) == scores(logits, "xyz")


def test_tags_for_tokens_and_answers_to_questions(transformers, serve, base, tuned, tmp_path):
    tiny.save(base, "BertForMaskedLM")
    for kind, task_type, settings, body in [
        ("TokenClassification", "TOKEN_CLS", {"num_labels": 5}, {"inputs": TEXT}),
        ("QuestionAnswering", "QUESTION_ANS", {}, {"question": "a", "context": TEXT}),
    ]:
        model = getattr(transformers, f"BertFor{kind}").from_pretrained(base, **settings)
        merged = shutil.copytree(base, tmp_path / kind)
        model = tiny.save_adapter(tuned, model, task_type=task_type, target_modules=["value"])
        model.merge_and_unload().save_pretrained(merged)
        found, expected = (
            import_module("workers.hub.forms").listed(serve(each)(body)) for each in (tuned, merged)
        )
        assert expected and found == [pytest.approx(each, abs=1e-4) for each in expected]


def test_embeddings_as_sentence_transformers_saves_them(peft, serve, base, tuned):
    library = import_module("sentence_transformers")
    modules = library.sentence_transformer.modules
    parts = [modules.Transformer(tiny.save(base)), modules.Pooling(16, "cls"), modules.Dense(16, 4)]
    model = library.SentenceTransformer(modules=parts)
    before = model.encode(TEXT)
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save_pretrained(str(tuned), create_model_card=False)
    assert not (tuned / "model.safetensors").exists()
    assert serve(tuned)(TEXT) == pytest.approx(model.encode(TEXT), abs=1e-4) != before


def test_embeddings_keep_the_pooling_of_their_base(transformers, serve, base, tuned, tmp_path):
    library = import_module("sentence_transformers")
    modules = library.sentence_transformer.modules
    parts = [modules.Transformer(tiny.save(tmp_path / "plain")), modules.Pooling(16, "cls")]
    library.SentenceTransformer(modules=parts).save_pretrained(str(base), create_model_card=False)
    model = tiny.save_adapter(
        tuned, transformers.AutoModel.from_pretrained(base), task_type="FEATURE_EXTRACTION"
    )
    expected = model(**tokens(base, TEXT)).last_hidden_state[0, 0].tolist()
    assert serve(tuned)(TEXT) == pytest.approx(expected, abs=1e-4)


def test_embeddings_from_an_adapter_that_was_trained_under_a_head(transformers, serve, base, tuned):
    tiny.save(base, LLAMA)
    model = tiny.save_adapter(
        tuned,
        transformers.AutoModelForCausalLM.from_pretrained(base),
        task_type="CAUSAL_LM",
        target_modules=["v_proj"],
    )
    expected = model(**tokens(base, TEXT), output_hidden_states=True).hidden_states[-1][0].mean(0).tolist()
    assert serve(tuned, task="embeddings")(TEXT) == pytest.approx(expected, abs=1e-4)


def test_a_classifier_with_an_adapter_that_was_trained_without_its_head(transformers, serve, base, tuned):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny.save(base, "BertForSequenceClassification")
    )
    tiny.save_adapter(tuned, model.bert, target_modules=["value"])
    expected = scores(model(**tokens(base, TEXT)).logits)
    assert serve(tuned, task="text-classification")(TEXT) == expected != serve(base)(TEXT)


def test_a_reranker_on_a_base_with_no_head(transformers, serve, base, tuned):
    model = transformers.BertForSequenceClassification.from_pretrained(tiny.save(base), num_labels=1)
    model = tiny.save_adapter(tuned, model, task_type="SEQ_CLS")
    (found,) = serve(tuned, task="reranking")(
        {"query": "a", "documents": [TEXT], "function_to_apply": "none"}
    )
    assert found["score"] == pytest.approx(model(**tokens(base, "a", TEXT)).logits.item(), abs=1e-4)


def test_summaries(transformers, serve, base, tuned):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    tiny.save(base, "BartForConditionalGeneration", **sizes, init_std=0.5, forced_eos_token_id=None)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    model = tiny.save_adapter(tuned, model, task_type="SEQ_2_SEQ_LM")
    (new,) = model.generate(input_ids=tokens(base, TEXT).input_ids, max_new_tokens=8)
    expected = transformers.AutoTokenizer.from_pretrained(base).decode(new, skip_special_tokens=True)
    found = [serve(each)({"inputs": TEXT, "max_new_tokens": 8})["summary_text"] for each in (tuned, base)]
    assert found[0] == expected != found[1]


def test_speech(transformers, serve, base, tuned):
    transformers.set_seed(0)
    convolutions = {"conv_dim": [16], "conv_stride": [320], "conv_kernel": [400], "vocab_size": 8}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**tiny.SIZES, **convolutions)).save_pretrained(
        base
    )
    (base / "vocab.json").write_text('{"<pad>":0,"<s>":1,"</s>":2,"<unk>":3,"|":4,"a":5,"b":6,"c":7}')
    transformers.Wav2Vec2CTCTokenizer(base / "vocab.json").save_pretrained(base)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(base)
    model = tiny.save_adapter(
        tuned, transformers.Wav2Vec2ForCTC.from_pretrained(base), target_modules=["v_proj", "projection"]
    )
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(base, base.with_name("merged")))
    sound = np.sin(np.arange(RATE) ** 1.5 / 1000) * np.hanning(RATE)
    body = {"inputs": base64.b64encode(recording(sound.astype("float32"), "wav")).decode()}
    assert serve(tuned)(body) == serve(merged)(body) != serve(base)(body)


def test_pictures(transformers, serve, base, tuned):
    transformers.ViTModel(transformers.ViTConfig(**tiny.SIZES, image_size=32)).save_pretrained(base)
    (processor := transformers.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(base)
    model = transformers.ViTForImageClassification.from_pretrained(base, num_labels=3)
    model = tiny.save_adapter(tuned, model, modules_to_save=["classifier"])
    (picture := Image.radial_gradient("L").convert("RGB")).save(file := io.BytesIO(), "PNG")
    assert serve(tuned)(file.getvalue()) == scores(model(**processor(picture, return_tensors="pt")).logits)


def test_pictures_with_a_model_of_timms(transformers, serve, base, tuned):
    config = transformers.TimmWrapperConfig.from_dict({"architecture": "test_resnet", "num_classes": 5})
    config.pretrained_cfg = {"input_size": [3, 32, 32]}
    transformers.TimmWrapperForImageClassification(config).save_pretrained(base)
    resized = {"num_labels": 3, "ignore_mismatched_sizes": True}
    model = transformers.AutoModelForImageClassification.from_pretrained(base, **resized)
    model = tiny.save_adapter(tuned, model, target_modules=["conv2"], modules_to_save=["fc"])
    (picture := Image.radial_gradient("L").convert("RGB")).save(file := io.BytesIO(), "PNG")
    pixels = transformers.AutoImageProcessor.from_pretrained(base)(picture)
    assert serve(tuned)(file.getvalue()) == scores(model(**pixels).logits)


@pytest.mark.parametrize(
    ("architecture", "settings", "told"),
    [
        (LLAMA, {"hidden_size": 32}, "size mismatch for"),
        (LLAMA, {"num_hidden_layers": 2}, "only one of them has model.layers.1"),
        ("GPT2LMHeadModel", {}, "Target modules"),
    ],
)
def test_a_wrong_base_is_named(transformers, serve, base, tuned, tmp_path, architecture, settings, told):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(base, LLAMA))
    tiny.save_adapter(tuned, model, task_type="CAUSAL_LM", target_modules=["q_proj"])
    other = tiny.save(tmp_path / "other", architecture, **settings)
    with pytest.raises(RuntimeError, match=f"the adapter does not fit a {architecture}: .*{told}.*the base"):
        serve(tuned, {"base": other})


@pytest.mark.parametrize("change", [{"peft_type": "NEWER"}, {"use_newer": True}])
def test_what_peft_does_not_know_is_not_ignored(transformers, serve, base, tuned, change):
    tiny.save_adapter(tuned, transformers.AutoModel.from_pretrained(tiny.save(base)))
    tiny.change_json(tuned / "adapter_config.json", **change)
    with pytest.raises(RuntimeError, match=r"(?i)uses \w*newer, which peft .* does not know"):
        serve(tuned)


def test_every_method_that_needs_peft_to_make_the_call_is_refused(peft):
    from workers.hub.adapters.folders import _NOT_IN_LAYERS

    plain = peft.tuners.tuners_utils.BaseTuner.forward
    methods = {
        name.value for name, kind in peft.PEFT_TYPE_TO_TUNER_MAPPING.items() if kind.forward is not plain
    }
    assert methods - {"ADALORA"} == _NOT_IN_LAYERS.keys()  # Its call only adds to the loss.


def mapped_from(tensor):
    """The file in which a tensor lies, if it does."""
    with open("/proc/self/maps") as maps:
        for span, *_, name in map(str.split, maps):
            if tensor.data_ptr() in range(*(int(each, 16) for each in span.split("-"))):
                return name if name.startswith("/") else None
    return None


@pytest.mark.skipif(not host.LINUX, reason="only Linux says what a process has mapped")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapters_on_one_base_have_one_copy_of_it(transformers, serve, base, tmp_path, dtype):
    tiny.save(base, "DistilBertForMaskedLM", hidden_size=128, hidden_dim=128, vocab_size=40_000)
    transformers.AutoModelForMaskedLM.from_pretrained(base, dtype=dtype).save_pretrained(base)
    files = []
    for size in 2, 40:  # Their ranks and their heads differ.
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=size, dtype="float32"
        )
        model = tiny.save_adapter(tmp_path / f"tuned{size}", model, task_type="SEQ_CLS", r=size)
        served = serve(tmp_path / f"tuned{size}", {"top_k": size})
        assert served(TEXT) == scores(model(tokens(base, TEXT).input_ids).logits)
        backbone = served.task.encoder.model.distilbert
        files += [backbone.embeddings.word_embeddings.weight, backbone.transformer.layer[0].ffn.lin1.weight]
    (file,) = set(map(mapped_from, files))
    assert file.endswith(".safetensors" if dtype is torch.float32 else ".weights")
