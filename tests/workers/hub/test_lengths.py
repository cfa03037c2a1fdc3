"""Texts that are tokenized a piece at a time give the tokens that the library gives for the whole."""

import random
from importlib import import_module

import pytest

from relight import HTTPError

pytestmark = pytest.mark.slow

LIMIT = 64
PROSE = "The keeper, Ada O'Neill, lit 12 lamps at 6:45 (naïvely!)\n\nThen  she slept; unbelievable."


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(PROSE.split(" "), k=count))


def letters(alphabet, count):
    return "".join(random.Random(0).choices(alphabet, k=count))


TEXTS = {
    "prose": words(2500),
    "no spaces": letters("abcdefghij,", 11_000),
    "one word": letters("abcdefghij", 11_000),
    "one letter": "a" * 11_003,
    "Chinese": letters("今天天气很好我们去公园散步。", 10_000),
    "several tokens to a character": letters("🦜🧭한ﷺ ", 6000),
    "nearly all spaces": (" " * 3000).join(words(20, seed) for seed in range(5)),
    "a few words among spaces": " " * 6000 + "few words" + " " * 6000,
    "a long rule": words(800) + "=" * 3001 + words(900),
    "words of over 100 letters": " ".join([letters("abcdefghij", 190)] * 55),
    "special tokens": "[SEP] </s> <|im_end|>" * 500,
    "a whole number of pieces": ("ab " * 3200),
}
MODELS = {
    "WordPiece": "distilbert/distilbert-base-cased-distilled-squad",
    "byte-level BPE": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SentencePiece": "google-t5/t5-small",
}


@pytest.fixture(scope="module", params=MODELS)
def tokenizer(request):
    return import_module("transformers").AutoTokenizer.from_pretrained(MODELS[request.param])


def fit(texts, tokenizer, limit=LIMIT, truncation=True):
    """`truncation` is the library's strategy."""
    tokens = import_module("workers.hub.text.encoders").fit_texts(
        texts,
        tokenizer,
        limit,
        truncate=bool(truncation),
        tokenize=lambda texts, **asked: tokenizer(
            texts, truncation=asked["truncation"] and truncation, max_length=limit, verbose=False
        ),
    )
    return [row["input_ids"].tolist() for row in tokens.texts]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_cut_to_the_librarys_tokens(tokenizer, side):
    tokenizer.truncation_side = side
    texts = list(TEXTS.values())
    expected = tokenizer(texts, truncation=True, max_length=LIMIT)["input_ids"]
    assert dict(zip(TEXTS, fit(texts, tokenizer), strict=True)) == dict(zip(TEXTS, expected, strict=True))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_to_the_librarys_tokens(tokenizer, side):
    limit = 61 + tokenizer.num_special_tokens_to_add(pair=True)  # The longer text gets the odd token.
    tokenizer.truncation_side = side
    long = words(900)
    pairs = [(long, long), (long + " a", long), (long, long + " a"), (long[:4000] + " " * 3000, long)]
    pairs += [(words(count, 1), words(other, 2)) for count in (3, 12, 30, 200) for other in (3, 25, 900)]
    pairs += [pair for text in TEXTS.values() for pair in ((text, words(20)), (words(3), text))]
    for pair in pairs:
        expected = tokenizer([pair], truncation=True, max_length=limit)["input_ids"]
        assert fit([pair], tokenizer, limit) == expected, [text[:30] for text in pair]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_that_cuts_only_the_second_text_keeps_all_of_the_first(tokenizer, side):
    tokenizer.truncation_side = side
    pairs = [(words(count), TEXTS["prose"]) for count in (2, 14)]
    expected = tokenizer(pairs, truncation="only_second", max_length=LIMIT)["input_ids"]
    assert fit(pairs, tokenizer, truncation="only_second") == expected
    with pytest.raises(HTTPError, match="truncates only one text of a pair"):
        fit([(words(100), words(100))], tokenizer, truncation="only_second")


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_that_just_fits_is_whole_and_one_token_more_is_counted(tokenizer, name):
    whole = tokenizer(TEXTS[name], verbose=False)["input_ids"]
    assert fit([TEXTS[name]], tokenizer, len(whole), truncation=False) == [whole]
    with pytest.raises(HTTPError, match=f"has {len(whole)} tokens"):
        fit([TEXTS[name]], tokenizer, len(whole) - 1, truncation=False)


def test_an_overlong_text_is_refused_from_its_start_and_no_count_is_made_up(tokenizer):
    lengths, seen = import_module("workers.hub.text.lengths"), []
    count = lengths.counter(tokenizer)
    lengths.shorten(lambda text: seen.append(text) or count(text), PROSE * 100_000, LIMIT)
    assert sum(map(len, seen)) < 10_000
    with pytest.raises(HTTPError, match=f"has more than {LIMIT} tokens, and this model takes {LIMIT}"):
        fit([TEXTS["prose"]], tokenizer, truncation=False)


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_read_in_pieces_has_the_librarys_tokens_places_and_words(tokenizer, name):
    def encode(text):
        return tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]

    tokens = import_module("workers.hub.text.windows").read_tokens(encode, TEXTS[name])
    whole = encode(TEXTS[name])
    assert tokens["id"].tolist() == whole.ids
    assert tokens[["start", "end"]].tolist() == whole.offsets
    assert (tokens["opens_word"].cumsum() - 1).tolist() == whole.word_ids


@pytest.mark.parametrize("question", [(), ("Who lit them?",)])
@pytest.mark.parametrize("stride", [0, 1, 25])
def test_windows_are_the_librarys(tokenizer, question, stride):
    tokenizer.truncation_side = "right"
    texts = [*(words(count) for count in range(1, 50)), words(1200)]
    expected = tokenizer(
        [(*question, text) for text in texts] if question else texts,
        truncation="only_second" if question else True,
        max_length=LIMIT,
        stride=stride,
        return_overflowing_tokens=True,
    )
    frame = import_module("workers.hub.text.windows").Frame(tokenizer, *question)
    windows, tokens = frame.windows(texts, LIMIT, stride)
    assert [window.owner for window in windows] == expected.pop("overflow_to_sample_mapping")
    assert {name: [row[name].tolist() for row in tokens.texts] for name in tokens.texts[0]} == dict(expected)


def test_an_answer_is_extended_to_the_librarys_words(tokenizer):
    tokenizer.truncation_side = "right"
    pair = "Who?", words(1200)
    settings = {"max_length": LIMIT, "stride": 10, "return_overflowing_tokens": True}
    encodings = tokenizer([pair], truncation="only_second", **settings).encodings
    windows, _ = (
        import_module("workers.hub.text.windows").Frame(tokenizer, pair[0]).windows([pair[1]], LIMIT, 10)
    )
    for window, encoding in zip(windows, encodings, strict=True):
        own = [word for word, side in zip(encoding.word_ids, encoding.sequence_ids, strict=True) if side == 1]
        expected = [encoding.word_to_chars(word, sequence_index=1) for word in own]
        assert import_module("workers.hub.text.questions")._spans(window, whole_words=True) == expected
