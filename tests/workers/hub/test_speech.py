"""Silence, pauses, long recordings and neighbours, against the library called directly."""

import base64
import json
import zlib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from tests.workers.hub import tiny
from tests.workers.hub.sounds import RATE, quiet, recording, speech
from tests.workers.hub.tiny import Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

GREEDY = {"num_beams": 1}


@pytest.fixture(scope="module")
def transformers():
    return import_module("transformers")


@pytest.fixture(scope="module")
def folder():
    files = ["*.json", "*.txt", "*.safetensors"]
    return Path(
        import_module("huggingface_hub").snapshot_download("openai/whisper-tiny", allow_patterns=files)
    )


@pytest.fixture(scope="module")
def whisper(folder):
    return Served(folder)


@pytest.fixture(scope="module")
def direct(transformers, folder):
    return transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")


@pytest.fixture(scope="module")
def ctc(transformers, tmp_path_factory):
    """Its weights are random, so it makes letters of anything that it is given."""
    folder = tmp_path_factory.mktemp("ctc")
    transformers.set_seed(0)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE"]
    convolutions = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=len(letters), **tiny.SIZES, **convolutions)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return Served(folder), transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")


def ask(served, *recordings, **parameters):
    """The answers to one batch."""
    files = [base64.b64encode(recording(each, "wav")).decode() for each in recordings]
    return [
        json.loads(reply.body) for reply in served.send(*({"inputs": each, **parameters} for each in files))
    ]


def silences():
    return quiet(5), quiet(35), quiet(5, 1e-4) + 0.02, quiet(5, 0.03)


def test_silence_has_no_text_and_its_neighbours_keep_theirs(whisper, direct):
    assert direct(quiet(5), generate_kwargs=GREEDY)["text"].strip()
    said = speech(), speech() / 300, speech()[RATE:]
    answers = ask(whisper, *silences(), *said, **GREEDY)
    assert answers[:4] == [{"text": "", "finish_reason": "stop"}] * 4
    expected = [direct(each, generate_kwargs=GREEDY, return_language=True) for each in said]
    assert [(each["text"], each["language"]) for each in answers[4:]] == [
        (each["text"].strip(), each["chunks"][0]["language"]) for each in expected
    ]
    assert all("going to the" in each["text"] for each in expected)


def test_a_sound_that_whisper_does_not_take_for_speech_has_no_text(whisper, direct):
    time = np.arange(5 * RATE, dtype=np.float32) / RATE
    beeps = 0.1 * np.sin(2 * np.pi * 440 * time) * (time % 1 < 0.2)
    assert direct(beeps, generate_kwargs=GREEDY)["text"].strip()
    assert ask(whisper, beeps, **GREEDY)[0]["text"] == ""


def test_a_long_pause_has_no_phrase_and_the_times_after_it_are_right(whisper):
    samples = np.concatenate([speech(), quiet(45), speech(), quiet(35)])
    (answer,) = ask(
        whisper,
        samples + quiet(len(samples) / RATE + 1, 1e-4)[: len(samples)],
        return_timestamps=True,
        **GREEDY,
    )
    seconds = len(speech()) / RATE
    assert answer["text"].count("going to the") == 2
    assert [each["timestamp"] for each in answer["chunks"]] == [
        pytest.approx([start, start + seconds], abs=1) for start in (0, seconds + 45)
    ]


def test_a_sentence_that_a_window_cuts_is_heard_whole_in_the_next(whisper, direct):
    other = speech()[: 2 * RATE]
    samples = np.concatenate([speech(), quiet(2), other, quiet(3), speech()[RATE:], quiet(3)] * 2)[
        : 38 * RATE
    ]
    expected = direct(samples, return_timestamps=True, generate_kwargs=GREEDY)
    answer, _ = ask(whisper, samples, speech(), return_timestamps=True, **GREEDY)
    assert answer["text"] == expected["text"].strip()
    *times, (start, _) = (tuple(each["timestamp"]) for each in answer["chunks"])
    assert times == [each["timestamp"] for each in expected["chunks"][:-1]]
    assert 25 < answer["chunks"][-1]["seek"] / 100 == start == expected["chunks"][-1]["timestamp"][0] < 30


def test_a_phrase_has_whispers_own_measures(whisper, direct):
    ((phrase,),) = (each["chunks"] for each in ask(whisper, speech(), return_timestamps=True, **GREEDY))
    features = direct.feature_extractor(speech(), sampling_rate=RATE, return_tensors="pt").input_features
    start = direct.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    torch, end = import_module("torch"), direct.tokenizer.eos_token_id
    inputs, labels = [*start, *phrase["tokens"]], [-100, -100, *phrase["tokens"], end]
    output = direct.model(features, decoder_input_ids=torch.tensor([inputs]), labels=torch.tensor([labels]))
    no_speech = output.logits[0, 0].softmax(-1)[direct.tokenizer.convert_tokens_to_ids("<|nocaptions|>")]
    text = phrase["text"].strip().encode()
    assert [phrase[name] for name in ("avg_logprob", "no_speech_prob", "compression_ratio")] == pytest.approx(
        [-output.loss.item(), no_speech.item(), len(text) / len(zlib.compress(text))], abs=1e-4
    )


def test_a_language_a_task_and_a_prompt_are_honoured(whisper, direct):
    asked = {"language": "de", "task": "translate", **GREEDY}
    prompt = direct.tokenizer.get_prompt_ids("The weather.", return_tensors="pt")
    expected = direct(speech(), generate_kwargs=asked | {"prompt_ids": prompt})["text"].strip()
    (answer,) = ask(whisper, speech(), prompt="The weather.", **asked)
    assert (answer["text"], answer["language"]) == (expected, "german")


def test_a_whisper_that_knows_only_english_cannot_translate(folder, tmp_path):
    for file in folder.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    config = json.loads((folder / "generation_config.json").read_text()) | {"is_multilingual": False}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    served = Served(tmp_path)
    assert ask(served, speech(), **GREEDY)[0]["language"] == "english"
    with pytest.raises(ValueError, match=r"400 task: .* cannot translate"):
        ask(served, speech(), task="translate")


@pytest.mark.parametrize("repeats", [1, 14])
def test_a_ctc_model_hears_what_the_pipeline_does_whatever_its_neighbours(ctc, repeats):
    served, direct = ctc
    samples = np.tile(speech(), repeats)
    expected = direct(samples, chunk_length_s=30 if repeats > 1 else 0, return_timestamps="word")
    assert ask(served, samples) == [{"text": expected["text"].strip()}]
    *silent, answer, _ = ask(served, *silences(), samples, speech()[RATE:], return_timestamps=True)
    assert silent == [{"text": "", "chunks": []}] * 4
    assert answer["chunks"] == [each | {"timestamp": list(each["timestamp"])} for each in expected["chunks"]]
    assert len(expected["text"]) > 20


def test_a_ctc_model_skips_a_long_pause_and_cannot_translate(ctc):
    served, _ = ctc
    (answer,) = ask(served, np.concatenate([speech(), quiet(40), speech()]), return_timestamps=True)
    starts = [each["timestamp"][0] for each in answer["chunks"]]
    assert min(starts) < 4 and 44 < max(starts) < 49 and not any(6 < each < 43 for each in starts)
    with pytest.raises(ValueError, match="400 task: this model cannot translate"):
        ask(served, speech(), task="translate")


def test_the_limit_counts_all_the_recordings_of_a_request(ctc):
    served = Served(Path(ctc[1].model.name_or_path), hub={"max_audio_seconds": 5}, envelope="kserve")
    instance = {"inputs": base64.b64encode(recording(quiet(2), "flac")).decode()}
    assert served({"instances": [instance] * 2}) == {"predictions": [{"text": ""}] * 2}
    with pytest.raises(ValueError, match=r"400 .*together longer than 5 s"):
        served({"instances": [instance] * 3})


def test_a_model_that_generates_has_a_phrase_from_pause_to_pause(transformers, tmp_path):
    layers = {
        f"{side}_num_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("hidden_layers", "attention_heads")
    }
    tiny.save(tmp_path, "MoonshineForConditionalGeneration", **layers, pad_token_id=0)
    tiny.change_json(tmp_path / "generation_config.json", max_new_tokens=6, num_beams=1)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    direct = transformers.pipeline("automatic-speech-recognition", str(tmp_path), device="cpu")
    short, silent, long = ask(
        Served(tmp_path, "automatic-speech-recognition"),
        speech(),
        quiet(5),
        np.concatenate([speech(), quiet(10), np.tile(speech(), 8)]),
        return_timestamps=True,
    )
    assert (short["text"], short["finish_reason"], silent["text"]) == (direct(speech())["text"], "length", "")
    assert [each["timestamp"] for each in long["chunks"]] == [
        pytest.approx(each, abs=1) for each in ([0, 4.4], [14.4, 49.6])
    ]
