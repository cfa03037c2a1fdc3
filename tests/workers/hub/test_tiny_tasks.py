"""The tasks whose real models are too large for a test, on tiny ones, against the library called directly."""

import json
from importlib import import_module

import pytest

from tests.workers.hub import tiny
from tests.workers.hub.tiny import Served
from workers.handling.repeats import may_repeat
from workers.handling.stages.plan import with_helpers

pytestmark = pytest.mark.slow

SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SPECIAL = {
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "decoder_start_token_id": 3,
    "init_std": 0.5,
}


@pytest.fixture(scope="module")
def transformers():
    return import_module("transformers")


@pytest.mark.parametrize("multi_label", [False, True])
def test_zero_shot_classification(transformers, tmp_path, multi_label):
    names = dict(enumerate(["contradiction", "neutral", "entailment"]))
    labels = {"id2label": names, "label2id": {name: index for index, name in names.items()}}
    tiny.save(tmp_path, "BartForSequenceClassification", **SEQ2SEQ, **SPECIAL, **labels)
    texts = ["a goal", "an egg " * 30, "a [SEP] in it"]  # BART counts the ends in each row of a batch.
    options = {
        "candidate_labels": ["sport", "food"],
        "hypothesis_template": "on {}",
        "multi_label": multi_label,
    }
    direct = transformers.pipeline("zero-shot-classification", str(tmp_path), device="cpu")
    answers = Served(tmp_path, "zero-shot-classification")(
        {"inputs": texts, "truncate": True, "parameters": options}
    )
    for text, answer in zip(texts, answers, strict=True):
        expected = direct(text, **options)
        assert (list(answer), list(answer.values())) == (
            expected["labels"],
            pytest.approx(expected["scores"], abs=1e-4),
        )


def test_a_hub_handler_counts_as_known_code(tmp_path):
    tiny.save(tmp_path)
    served = Served(tmp_path)
    spec, helpers = served.handler.spec, {}
    for device in "cpu", "cuda:0":
        helpers[device] = with_helpers(spec, served.description, served.task, device, 6).preprocess_workers
    assert (may_repeat(spec), helpers) == (True, {"cpu": None, "cuda:0": 4})


def test_translation_between_any_two_languages(transformers, tmp_path):
    tiny.save(
        tmp_path,
        "M2M100ForConditionalGeneration",
        **SEQ2SEQ,
        **SPECIAL | {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2},
    )
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefgh"]
    tokenizer = transformers.NllbTokenizer(
        {piece: index for index, piece in enumerate(pieces)},
        [],
        extra_special_tokens=["eng_Latn", "fra_Latn", "deu_Latn"],
    )
    tokenizer.save_pretrained(tmp_path)
    model, served = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path), Served(tmp_path)
    pairs = [("deu_Latn", "fra_Latn"), ("eng_Latn", "deu_Latn")]
    replies = served.send(
        *({"inputs": "a bad egg", "src_lang": a, "tgt_lang": b, "max_new_tokens": 40} for a, b in pairs)
    )
    for (source, target), reply in zip(pairs, replies, strict=True):
        tokenizer.src_lang = source
        first = tokenizer.convert_tokens_to_ids(target)
        (tokens,) = model.generate(
            **tokenizer("a bad egg", return_tensors="pt"), forced_bos_token_id=first, max_new_tokens=40
        )
        assert json.loads(reply.body) == {
            "translation_text": tokenizer.decode(tokens, skip_special_tokens=True),
            "finish_reason": "stop" if tokens[-1] == 2 else "length",
        }
    with pytest.raises(ValueError, match=r"^400 tgt_lang: this model knows many languages"):
        served("a bad egg")
    with pytest.raises(ValueError, match=r"^400 tgt_lang: this model's languages are"):
        served({"inputs": "a", "tgt_lang": "fr"})
