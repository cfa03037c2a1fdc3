"""Where a reply ends and how long a prompt may be, through the routes, on tiny models against `generate`."""

import json
from importlib import import_module

import pytest
import torch

from relight.testing import Client
from tests.workers.hub import tiny
from tests.workers.hub.generation.test_backends import LONGROPE, PHI, SIZES

pytestmark = pytest.mark.slow

PROMPT = [5, 6, 7]
CHAT = "{% for m in messages %}{{ m.content }} {{ 'END w9 ' if m.role == 'assistant' }}{% endfor %}"
BACKENDS = {"engine": {}, "batches": {"suppress_tokens": [255]}}


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def model_of(kind="llama", **options):
    transformers = import_module("transformers")
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options)).eval()


def generated(model, prompt=PROMPT, count=8):
    tokens = torch.tensor([prompt])
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)[
        0, -count:
    ].tolist()


def save(folder, model, **settings):
    """With a tokenizer that reads the words w0 to w255. It has no padding token."""
    tokenizers = import_module("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(256)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    import_module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend, **settings
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def complete(client, *prompts, **settings):
    """The first prompt's text and finish reason, which a stream must agree with."""
    asked = {"model": client.name, "prompt": list(map(words, prompts)), "max_tokens": 8} | settings
    whole = client.post("/v1/completions", json=asked)
    assert whole.status_code == 200, whole.text
    lines = client.post("/v1/completions", json=asked | {"stream": True}).text.split("\n\n")[:-2]
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    pieces, choice = [each for each in choices if each["index"] == 0], whole.json()["choices"][0]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    assert pieces[-1]["finish_reason"] == choice["finish_reason"]
    return choice["text"].strip(), choice["finish_reason"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("place", ["config", "generation_config", "tokenizer", "template", "stop_strings"])
def test_a_turn_ends_at_an_end_token_wherever_it_is_named(tmp_path, caplog, backend, place):
    model = model_of()
    tokens = generated(model)
    end, other = tokens[3], next(token for token in range(10, 256) if token not in tokens)
    model.generation_config.update(**BACKENDS[backend], eos_token_id=other)
    settings = {
        "tokenizer": {"eos_token": f"w{end}"},
        "template": {"extra_special_tokens": [f"w{end}"], "chat_template": CHAT.replace("END", f"w{end}")},
    }
    save(tmp_path, model, **settings.get(place, {}))
    if place.endswith("config"):
        tiny.change_json(tmp_path / f"{place}.json", eos_token_id=[other, end])
    if place == "stop_strings":
        tiny.change_json(tmp_path / "generation_config.json", stop_strings=f"w{end}")
    with Client(tmp_path) as client:
        assert complete(client, PROMPT, [1] * 9) == (words(tokens[:3]), "stop")
    assert ("whole batches" in caplog.text) == (backend == "batches")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}{{ m.content }}{{ '[SEP]' if loop.last else '[MASK]' }}[CLS]{% endfor %}",
            ["[SEP]"],
        ),
        ("{% for m in messages %}[CLS] {{ m.content }} é.{% endfor %}", []),
        ("{{ messages[0].content }} [SEP]", []),
        ("{{ raise_exception('A system message comes first') }}", []),
    ],
)
def test_only_the_special_token_after_the_last_reply_is_taken_from_a_template(template, expected):
    transformers = import_module("transformers")
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(tiny.WORDS)})
    tokenizer.chat_template = template
    config = transformers.Gemma3Config(eos_token_id=50, text_config={"eos_token_id": [51, 52]})
    ends = import_module("workers.hub.generating").end_tokens(
        config, transformers.GenerationConfig(), tokenizer
    )
    assert ends == [*tokenizer.convert_tokens_to_ids(expected), 50, 51, 52]


@pytest.mark.parametrize(("special", "expected"), [([], [9]), (["w2"], [2, 9])])
def test_the_default_end_token_of_a_class_counts_only_if_it_is_special(tmp_path, special, expected):
    transformers = import_module("transformers")
    save(tmp_path, model_of(), extra_special_tokens=special)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    configs = transformers.LlamaConfig(), transformers.GenerationConfig(eos_token_id=9)
    assert import_module("workers.hub.generating").end_tokens(*configs, tokenizer) == expected


@pytest.mark.parametrize("task", ["summarization", "translation"])
def test_a_summary_and_a_translation_end_at_the_tokenizers_end_token(tmp_path, task):
    model = model_of("t5", decoder_start_token_id=0, num_decoder_layers=2)
    model.generation_config.no_repeat_ngram_size = 1
    tokens = generated(model)
    save(tmp_path, model, eos_token=f"w{tokens[3]}", pad_token="w0")
    answer = tiny.Served(tmp_path, task)({"inputs": words(PROMPT)})
    assert list(answer.values()) == [words(tokens[:3]), "stop"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_special_token_is_hidden_and_stops_the_text_when_asked_to(tmp_path, backend):
    model = model_of()
    tokens = generated(model)
    model.generation_config.update(**BACKENDS[backend])
    with Client(save(tmp_path, model, extra_special_tokens=[words(tokens[3:4])])) as client:
        assert complete(client, PROMPT) == (words(tokens[:3] + tokens[4:]), "length")
        assert complete(client, PROMPT, stop=words(tokens[3:4])) == (words(tokens[:3]), "stop")
        assert complete(client, PROMPT, stop=words(tokens[2:5])) == (words(tokens[:2]), "stop")


def test_a_long_text_of_few_tokens_is_read_whole(tmp_path):
    model = model_of(max_position_embeddings=64)
    asked = {"prompt": words(PROMPT).replace(" ", " " * 100_000), "max_new_tokens": 8}
    with Client(save(tmp_path, model)) as client:
        assert client.post(json=asked).text.strip() == words(generated(model))


def test_a_summary_reads_only_as_much_of_a_text_as_the_model_takes(tmp_path):
    model, start = model_of("t5", decoder_start_token_id=0, num_decoder_layers=2), list(range(1, 65))
    served = tiny.Served(save(tmp_path, model, pad_token="w0", model_max_length=64), "summarization")
    asked = {"inputs": [words(start + [9] * 300_000)] * 6, "max_new_tokens": 8}
    with pytest.raises(ValueError, match="400 A text has more than 64 tokens"):
        served(asked)
    expected = words(filter(None, generated(model, start)))
    assert [each["summary_text"] for each in served(asked | {"truncate": True})] == [expected] * 6
    with pytest.raises(ValueError, match="at most 64 texts"):
        tiny.Served(tmp_path, "summarization", envelope="json")({"instances": [{"inputs": ["w1"] * 33}] * 2})


def test_the_limit_on_characters_counts_a_prompt_in_every_instance_that_shares_it(tmp_path):
    model, shared = model_of(), {"prompt": words(PROMPT).ljust(250_000)}
    with Client(save(tmp_path, model)) as client:
        fits, too_many = (
            client.post(
                f"/v1/models/{client.name}:predict",
                json={"instances": [{"max_new_tokens": 8}] * count, "parameters": shared},
            )
            for count in (4, 5)
        )
    assert [text.strip() for text in fits.json()["predictions"]] == [words(generated(model))] * 4
    assert (too_many.status_code, "1000000 characters in all" in too_many.text) == (400, True)


def test_a_model_with_longrope_answers_long_prompts_or_keeps_the_engine_for_short_ones(tmp_path, caplog):
    model = model_of("phi3", max_position_embeddings=512, rope_parameters=dict(LONGROPE), **PHI)
    long, longest_short = list(range(1, 200)), list(range(1, 57))
    with Client(save(tmp_path, model)) as client:
        assert complete(client, PROMPT, long)[0] == words(generated(model))
        assert complete(client, long, PROMPT)[0] == words(generated(model, long))
    assert "past 64 tokens it encodes positions by the longest" in caplog.text
    caplog.clear()
    with Client(tmp_path, config={"hub": {"context_tokens": 64}}) as client:
        assert complete(client, PROMPT, longest_short)[0] == words(generated(model))
        assert complete(client, longest_short, PROMPT)[0] == words(generated(model, longest_short))
        assert "takes 1 to 63 (config.hub.context_tokens)" in client.post(json={"prompt": words(long)}).text
    assert "whole batches" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "llama",
            {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
        ),
        ("mpt", {"max_seq_len": 64}),
    ],
)
def test_positions_that_hold_up_to_some_length_are_never_taken_past_it(tmp_path, kind, options):
    model, longest = model_of(kind, **options), list(range(1, 57))
    with Client(save(tmp_path, model)) as client:
        assert complete(client, longest, PROMPT)[0] == words(generated(model, longest))
        assert complete(client, PROMPT, longest)[0] == words(generated(model))
        assert "takes 1 to 63" in client.post(json={"prompt": words([1] * 64)}).text
        assert "at most 8" in client.post(json={"prompt": words(longest), "max_new_tokens": 9}).text
