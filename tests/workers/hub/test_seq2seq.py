"""Whisper and T5 on OpenVINO, against the same handlers on torch. Each model is converted once."""

import base64
import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from tests.support.server import Server, wait_for
from tests.workers.hub import tiny
from tests.workers.hub.sounds import RATE, quiet, recording, speech
from tests.workers.hub.tiny import Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ENGINE = "OpenVINO"
TEXTS = ["The house is small.", "We walked to the harbour in the morning, and counted the boats.", "Thanks!"]


def downloaded(name):
    files = ["*.json", "*.txt", "*.safetensors"]
    return Path(import_module("huggingface_hub").snapshot_download(name, allow_patterns=files))


def serve(folder, cache, **settings):
    return Served(folder, engines_dir=cache / "engines", engine_cache_size=10**9, **settings)


def wait_for_engine(served):
    """The worker takes it up at its next request."""
    fast = getattr(served.task, "_fast", None) or served.task._model._fast
    fast._conversion._result.exception()
    return served


def paths(served):
    served.handler.optimizer.changed = True
    return served.handler.optimizer.news()["optimizations"]


def hear(served, *recordings, **parameters):
    files = [base64.b64encode(recording(each, "wav")).decode() for each in recordings]
    return [
        json.loads(each.body) for each in served.send(*({"inputs": file, **parameters} for file in files))
    ]


def within_noise(answer):
    phrases = [
        {name: pytest.approx(value, abs=1e-4) for name, value in phrase.items()}
        for phrase in answer.get("chunks", [])
    ]
    return answer | ({"chunks": phrases} if phrases else {})


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def whisper():
    return downloaded("openai/whisper-tiny")


@pytest.fixture(scope="module")
def on_torch(whisper):
    return Served(whisper, optimize="off")


@pytest.fixture(scope="module")
def on_engine(whisper, cache):
    served = serve(whisper, cache)
    assert "going to the" in hear(served, speech(), num_beams=1)[0]["text"]
    assert "being prepared" in paths(served)["notInUse"][ENGINE]
    return wait_for_engine(served)


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"num_beams": 1, "return_timestamps": True},
        {"num_beams": 2, "return_timestamps": True, "prompt": "The weather."},
        {"num_beams": 1, "language": "de", "task": "translate"},
    ],
    ids=str,
)
def test_the_engine_hears_what_torch_does(on_engine, on_torch, asked):
    recordings = speech(), speech()[: 2 * RATE]
    expected = hear(on_torch, *recordings, **asked)
    assert all(each["text"] for each in expected)
    assert hear(on_engine, *recordings, **asked) == list(map(within_noise, expected))
    assert paths(on_engine)["inUse"] == [ENGINE]


def test_the_engine_takes_no_beeps_for_speech(on_engine):
    time = np.arange(5 * RATE, dtype=np.float32) / RATE
    beeps = 0.1 * np.sin(2 * np.pi * 440 * time) * (time % 1 < 0.2)
    assert [each["text"] for each in hear(on_engine, beeps, quiet(5), num_beams=1)] == ["", ""]
    assert paths(on_engine)["inUse"] == [ENGINE]


def test_the_engine_samples_as_torch_does(on_engine, on_torch):
    texts = []
    for served in on_engine, on_torch:
        import_module("torch").manual_seed(0)
        texts += hear(served, speech(), temperature=0.7)
    assert texts[0] == texts[1]


def test_the_engine_keeps_to_the_workers_share_of_the_cores(on_engine):
    torch, engine = import_module("torch"), on_engine.task._model._fast
    before = torch.get_num_threads()
    try:
        for threads in 2, 1:
            torch.set_num_threads(threads)
            request = engine.run(lambda model: model._runtime._encoder)
            assert request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == threads
    finally:
        torch.set_num_threads(before)


def test_a_new_worker_finds_the_engine_and_goes_back_to_torch_if_it_fails(
    on_engine, whisper, cache, monkeypatch
):
    def fail(*_):
        raise RuntimeError("broken on purpose")

    monkeypatch.setattr("ts._optimize.engines.conversion.run_converter", fail)
    # It has settings of its own, which are not part of what was converted.
    served = wait_for_engine(serve(whisper, cache, hub={"max_new_tokens": 4}))
    (answer,) = hear(served, speech(), num_beams=1)
    assert answer["finish_reason"] == "length" and answer["text"]
    assert paths(served)["gains"][ENGINE] > 1 and served.handler.optimizer.engine_bytes > 10**8

    monkeypatch.setattr("workers.hub.seq2seq.runtime.Runtime.decode", fail)
    assert hear(served, speech(), num_beams=1) == [answer]
    assert paths(served)["notInUse"] == {ENGINE: "RuntimeError: broken on purpose"}
    assert served.handler.optimizer.engine_bytes == 0


@pytest.mark.parametrize("config", [{"preprocessWorkers": 1}, {"recycleAfterRequests": 6}], ids=str)
def test_a_served_engine_goes_with_helpers_recycling_sleep_and_a_budget(
    on_engine, on_torch, whisper, cache, config
):
    """The table of pairs has no hub model that writes with an encoder and a decoder."""
    file, (expected,) = recording(speech(), "wav"), hear(on_torch, speech(), num_beams=1)
    model = {"name": "speech", "url": str(whisper), "idle_timeout": 3600, "config": config}
    server = Server({"engine_cache_size": "1GB", "model_memory": "4GB", "models": [model]})
    server.state.mkdir()
    (server.state / "engines").symlink_to(cache / "engines")

    def has_engine():
        assert server.predict("speech", content=file, params={"num_beams": 1}).json() == expected
        return ENGINE in server.describe("speech")["handler"]["optimizations"]["inUse"]

    with server:
        server.wait_ready("speech")
        wait_for(has_engine)
        server.admin.put("/models/speech", params={"idle_timeout": 0.05})
        wait_for(lambda: server.describe("speech")["status"] == "SLEEPING")
        server.admin.put("/models/speech", params={"idle_timeout": 3600})
        for _ in range(6):
            wait_for(has_engine)
        assert server.describe("speech")["failures"] == []


def test_without_the_library_whisper_runs_on_torch(whisper, tmp_path, monkeypatch):
    monkeypatch.setattr("ts._optimize.optimizer.find_spec", lambda name: None)
    served = serve(whisper, tmp_path)
    assert "going to the" in hear(served, speech(), num_beams=1)[0]["text"]
    assert paths(served)["notInUse"][ENGINE] == "openvino is not installed"


def test_a_model_in_a_lower_precision_stays_on_torch(whisper, tmp_path):
    served = serve(whisper, tmp_path, hub={"dtype": "bfloat16"})
    assert "not float32" in paths(served)["notInUse"][ENGINE]


def test_several_workers_keep_sharing_their_weights_under_exact(whisper, tmp_path):
    served = serve(whisper, tmp_path, weights_dir=tmp_path / "weights")
    assert "its own copy" in paths(served)["notInUse"][ENGINE]


def test_padded_texts_and_their_beams_are_translated_as_on_torch(cache):
    folder = downloaded("google-t5/t5-small")
    served, plain = wait_for_engine(serve(folder, cache)), Served(folder, optimize="off")
    for asked in {}, {"num_beams": 1, "repetition_penalty": 1.3, "max_new_tokens": 8}:
        assert served({"inputs": TEXTS, **asked}) == plain({"inputs": TEXTS, **asked})
    assert paths(served)["inUse"] == [ENGINE]


def test_int8_is_refused_if_it_changes_the_probabilities_too_much(tmp_path, monkeypatch):
    conversion = import_module("workers.hub.seq2seq.conversion")
    sizes = {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
    folder = tiny.save(tmp_path / "model", "BartForConditionalGeneration", **sizes, init_std=0.2)
    model = import_module("transformers").AutoModelForSeq2SeqLM.from_pretrained(folder)
    timings = [conversion._Timing(*each) for each in ((4, 4), (1, 2), (1, 1))]  # torch, float32, int8.
    monkeypatch.setattr(conversion._Trial, "time", lambda *_: timings)

    def facts(name):
        (tmp_path / name).mkdir()
        return conversion.convert(model, True, tmp_path / name)

    assert facts("kept") == {"graphs": ["encoder", "decoder-int8"], "gain": 4, "without_int8": ""}
    monkeypatch.setattr(conversion, "MAX_INT8_DIVERGENCE", 0)
    refused = facts("refused")
    assert refused["graphs"] == ["encoder", "decoder"] and "differ from torch's" in refused["without_int8"]
