"""All of a checkpoint is used or its load fails, and a load asks the hub for nothing."""

import contextvars
import logging
import socket
import threading
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.workers.hub import tiny
from tests.workers.hub.tiny import Served

pytestmark = pytest.mark.slow

CLASSIFIER = "BertForSequenceClassification"
RANKED = {"query": "a", "documents": ["b c"]}


@pytest.fixture(scope="module")
def transformers():
    return import_module("transformers")


@pytest.fixture
def looked_up(monkeypatch):
    """The hosts that the test tried to reach. It reaches none."""
    hosts = []

    def refuse(host, *_, **__):
        hosts.append(host)
        raise socket.gaierror("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    return hosts


def add_weights(folder, **tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def add_adapter(transformers, folder, architecture, merged, **settings):
    """Save a LoRA adapter beside the weights, and the same model with it merged in another folder."""
    peft = import_module("peft")
    base = getattr(transformers, architecture).from_pretrained(folder)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(base, config)
    tuned.save_pretrained(folder)
    tiny.change_json(folder / "adapter_config.json", base_model_name_or_path="somebody/base")
    tuned.merge_and_unload().save_pretrained(merged)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(merged)


@pytest.mark.parametrize(
    ("architecture", "task", "body", "numbers"),
    [
        (CLASSIFIER, "text-classification", "a b", lambda answer: answer["LABEL_0"]),
        (CLASSIFIER, "reranking", RANKED, lambda answer: answer[0]["score"]),
        ("BertModel", "embeddings", "a b", list),
    ],
)
def test_an_adapter_is_applied(transformers, tmp_path, looked_up, architecture, task, body, numbers):
    tuned, merged = tmp_path / "tuned", tmp_path / "merged"
    tiny.save(tuned, architecture, num_labels=1)
    untuned = numbers(Served(tuned, task)(body))
    add_adapter(transformers, tuned, architecture, merged)
    expected = pytest.approx(numbers(Served(merged, task)(body)), abs=1e-4)
    assert numbers(Served(tuned, task)(body)) == expected != untuned
    assert looked_up == []


def test_an_adapter_may_bring_the_head_that_its_base_lacks(transformers, tmp_path):
    tuned, merged = tmp_path / "tuned", tmp_path / "merged"
    tiny.save(tuned)
    add_adapter(transformers, tuned, CLASSIFIER, merged, task_type="SEQ_CLS")
    assert Served(tuned, "text-classification")("a") == pytest.approx(Served(merged)("a"), abs=1e-4)


def test_an_adapter_hides_no_weight_that_its_base_lacks(transformers, tmp_path):
    tiny.save(tmp_path)
    add_adapter(transformers, tmp_path, CLASSIFIER, tmp_path / "merged", exclude_modules=["classifier"])
    with pytest.raises(RuntimeError, match=r"it lacks \['classifier"):
        Served(tmp_path, "text-classification")


def test_an_adapter_whose_weights_find_no_place_is_refused(transformers, tmp_path):
    tiny.save(tmp_path)
    add_adapter(transformers, tmp_path, "BertModel", tmp_path / "merged")
    file = tmp_path / "adapter_model.safetensors"
    save_file({key.replace("encoder", "other"): value for key, value in load_file(file).items()}, file)
    with pytest.raises(RuntimeError, match="the adapter does not fit a BertModel"):
        Served(tmp_path)


@pytest.mark.parametrize("task", ["text-classification", "reranking", "embeddings"])
def test_without_peft_an_adapter_stops_the_load(transformers, tmp_path, monkeypatch, task):
    monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)
    tiny.save(tmp_path, CLASSIFIER, num_labels=1)
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(RuntimeError, match=r"no adapter_config\.json"):
        Served(tmp_path, task)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(RuntimeError, match="pip install peft"):
        Served(tmp_path, task)


@pytest.mark.parametrize("task", ["text-classification", "embeddings"])
@pytest.mark.parametrize(
    "key",
    ["layer.1.output.dense.weight", "layer.0.output.dense.weight_scale", "layer.0.output.lora_A.weight"],
)
def test_a_checkpoint_whose_weights_would_be_dropped_is_refused(tmp_path, task, key):
    tiny.save(tmp_path, CLASSIFIER)
    add_weights(tmp_path, **{f"bert.encoder.{key}": torch.ones(1)})
    with pytest.raises(RuntimeError, match=f"gives no place.*{key}"):
        Served(tmp_path, task)


def test_another_tasks_head_and_an_old_buffer_are_harmless(tmp_path):
    tiny.save(tmp_path, CLASSIFIER)
    before = Served(tmp_path)("a")
    spare = ("cls.predictions.bias", "bert.encoder.layer.0.attention.masked_bias")
    add_weights(tmp_path, **{key: torch.ones(1) for key in spare})
    assert Served(tmp_path)("a") == pytest.approx(before, abs=1e-6)


def test_settings_for_generation_that_cannot_be_read_stop_the_load(tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(RuntimeError, match=r"generation_config\.json is not valid JSON"):
        Served(tmp_path)


def test_a_decoder_that_makes_one_pass_keeps_no_cache(tmp_path):
    tiny.save(tmp_path, "LlamaModel")
    model = Served(tmp_path).task.encoder.model
    assert model(torch.ones(1, 2, dtype=torch.long)).past_key_values is None


@pytest.mark.parametrize("attention", ["flash_attention_2", "kernels-community/flash-attn2"])
def test_attention_that_a_config_names_is_not_fetched(tmp_path, looked_up, attention):
    tiny.save(tmp_path)
    before = Served(tmp_path)("a")
    tiny.change_json(tmp_path / "config.json", attn_implementation=attention)
    assert (Served(tmp_path)("a"), looked_up) == (before, [])


def test_the_hub_is_not_asked_about_a_backbone(transformers, tmp_path, looked_up):
    from workers.hub.loader import local_view
    from workers.hub.options import HubOptions

    file = tmp_path / "config.json"
    file.write_text('{"model_type": "detr", "backbone": "resnet18", "use_timm_backbone": true}')
    tiny.change_json(file, backbone_kwargs={"in_chans": 3, "out_indices": [1, 2, 3, 4]})
    with local_view(tmp_path, HubOptions()) as view:
        backbone = transformers.AutoConfig.from_pretrained(view).backbone_config
    assert (backbone.backbone, backbone.out_indices, looked_up) == ("resnet18", [1, 2, 3, 4], [])
    tiny.change_json(file, backbone="microsoft/resnet-18", use_timm_backbone=False)
    with pytest.raises(RuntimeError, match="leaves its backbone to microsoft/resnet-18 on the hub"):
        Served(tmp_path, "object-detection")


@pytest.fixture
def kernels(monkeypatch):
    """Our module, before a hub that notes what it is asked and does not answer."""
    module, released = import_module("workers.hub.kernels"), threading.Event()
    monkeypatch.setattr(module, "asked", [], raising=False)
    monkeypatch.setattr(module, "_download", lambda name, **_: module.asked.append(name) or released.wait())
    monkeypatch.setattr(module, "DOWNLOAD_TIMEOUT_S", 0.2)
    yield module
    released.set()


@pytest.mark.parametrize("allowed", [False, True])
def test_generation_fetches_kernels_only_when_asked_and_goes_on_without_them(
    transformers, kernels, tmp_path, looked_up, caplog, allowed
):
    from workers.hub.generation.decoding import Capacity
    from workers.hub.generation.handler import choose_backend

    caplog.set_level(logging.INFO)
    tiny.save(tmp_path, "LlamaForCausalLM")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")
    kernels.allow_downloads(allowed)
    choose_backend(
        model, transformers.AutoTokenizer.from_pretrained(tmp_path), Capacity(2, 64, 64), optimize=True
    )
    assert "Generating with continuous batching: 2 requests" in caplog.text
    assert (len(kernels.asked), looked_up) == (allowed, [])  # The first used up the time for all.


def test_no_other_part_of_the_library_fetches_a_kernel_for_a_hub_model(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "_download", lambda name, **_: name)
    kernels.allow_downloads(False)
    with pytest.raises(FileNotFoundError, match=r"config\.hub\.download_kernels"):
        kernels.hub_kernels.get_kernel("org/kernel")
    # A user's own handler, in another worker, is left alone.
    assert contextvars.Context().run(kernels.hub_kernels.get_kernel, "org/kernel") == "org/kernel"


def test_flash_attention_that_is_installed_is_used_on_a_gpu(kernels, monkeypatch):
    monkeypatch.setattr(kernels.utils, "is_flash_attn_2_available", lambda: True)
    kernels.allow_downloads(False)

    def chosen(device, dtype):
        model = SimpleNamespace(device=torch.device(device), dtype=dtype, _supports_flash_attn=True)
        return kernels.flash_attentions(model)

    assert chosen("cuda", torch.float16) == ["flash_attention_2"]
    assert chosen("cuda", torch.float32) == chosen("cpu", torch.float16) == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_engine_generates_with_an_adapter(transformers, tmp_path, dtype):
    from tests.workers.hub.generation.test_backends import directly, run
    from workers.hub.adapters.loading import apply_adapter
    from workers.hub.generation.decoding import Capacity
    from workers.hub.generation.handler import choose_backend
    from workers.hub.generation.sampling import GREEDY, Prompt

    tuned, merged = tmp_path / "tuned", tmp_path / "merged"
    tiny.save(tuned, "LlamaForCausalLM", eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned, dtype=dtype)
    prompt = Prompt([5, 6, 7], 3, GREEDY)
    untuned = directly(model, prompt)
    add_adapter(transformers, tuned, "LlamaForCausalLM", merged, lora_alpha=32)
    apply_adapter(model, tuned)
    engine = choose_backend(
        model, transformers.AutoTokenizer.from_pretrained(tuned), Capacity(2, 64, 64), optimize=True
    )
    expected = directly(transformers.AutoModelForCausalLM.from_pretrained(merged, dtype=dtype), prompt)
    assert (type(engine).__name__, run(engine, [prompt])) == ("Engine", [expected])
    assert expected != untuned
