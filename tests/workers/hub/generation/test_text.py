"""From tokens to text that ends at a stop string, against the tokenizer's own `decode`."""

import random
from importlib import import_module

import pytest

pytestmark = pytest.mark.slow

END, START = "<|im_end|>", "<|im_start|>"


def tokenizer_of(name):
    return import_module("transformers").AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def chat():
    return tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct")


def read(tokenizer, tokens, stops, end_token=None, before="before é"):
    """The pieces of text that are given out, and the stop string that ended them."""
    follows = tokenizer.encode(before, add_special_tokens=False)
    new = import_module("workers.hub.generation.text").NewText(tokenizer, follows, stops)
    found = [new.add(token) for token in tokens if not new.stopped_at] + [new.rest(end_token)]
    return list(filter(None, found)), new.stopped_at


def spelt(tokenizer, text):
    """A token for each byte."""
    ((letters, _),) = (
        import_module("tokenizers").pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    )
    return tokenizer.convert_tokens_to_ids(list(letters))


@pytest.mark.parametrize(
    ("text", "stops", "pieces", "stopped_at"),
    [
        ("aé東", [], ["a", "é", "東"], None),
        ("one END two", ["END"], ["o", "n", "e", " "], "END"),
        ("EEN!EN", ["END"], ["E", "EN!", "EN"], None),
        ("xabc", ["bc", "abc"], ["x"], "abc"),
        ("a東b", ["東"], ["a"], "東"),
        (f"a{END}b", [END], ["a"], END),
    ],
)
def test_text_is_given_out_once_it_is_certain(chat, text, stops, pieces, stopped_at):
    assert read(chat, spelt(chat, text), stops) == (pieces, stopped_at)


@pytest.mark.parametrize(
    ("text", "stop", "pieces", "stops"),
    [
        (f"a{START}b", START, ["a"], True),
        (f"a{START}b", "<|im_", ["a"], True),
        (f"a{END}\nb", f"{END}\n", ["a"], True),
        (f"a{END}b{END}", f"{END}\n", ["a", "b"], False),
        (f"a\n{END}\n{START}user", f"\n{END}\n{START}us", ["a"], True),
        (f"a\n{END}\n{START}b", f"\n{END}\n{START}us", ["a", "\n\nb"], False),
        (f"a\n{END}", f"\n{START}", ["a", "\n"], False),
        (f"a{START}b", END, ["a", "b"], False),
        (f"c a{START}b", "ab", ["c", " "], True),  # The reader would see it.
    ],
)
def test_a_stop_string_matches_special_tokens_which_are_never_shown(chat, text, stop, pieces, stops):
    assert read(chat, chat.encode(text), [stop]) == (pieces, stop if stops else None)


@pytest.mark.parametrize(("stop", "text"), [(f".{END}", "Hi"), (f".{END}\n", "Hi."), (END, "Hi.")])
def test_a_stop_string_may_reach_into_the_end_token(chat, stop, text):
    assert "".join(read(chat, chat.encode("Hi."), [stop], chat.eos_token_id)[0]) == text


@pytest.mark.parametrize(
    ("name", "special"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [START, END]),
        ("google-t5/t5-small", ["<extra_id_0>", "</s>"]),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["[SEP]", "[MASK]"]),
    ],
)
def test_any_part_of_what_the_tokenizer_decodes_stops_the_text_before_it(name, special):
    tokenizer, chance = tokenizer_of(name), random.Random(0)
    words = tokenizer.encode("one two seven lighthouses", add_special_tokens=False)
    lead = tokenizer.encode("so", add_special_tokens=False)

    def decode(tokens, *, skip):
        return tokenizer.decode(lead + tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False)[
            2:
        ]

    for _ in range(200):
        tokens = chance.choices(words + tokenizer.convert_tokens_to_ids(special), k=8)
        whole = decode(tokens, skip=False)
        # It starts with a token and has a special one in it, so it cannot match in any other way.
        starts = [len(decode(tokens[:count], skip=False)) for count in range(8)]
        start = chance.choice(starts)
        stop = whole[start : start + chance.randint(15, 40)]
        if any(each in stop for each in special) and whole.index(stop) == start:
            pieces, stopped_at = read(tokenizer, tokens, [stop], before="so")
            assert ("".join(pieces), stopped_at) == (decode(tokens[: starts.index(start)], skip=True), stop)
        assert "".join(read(tokenizer, tokens, [stop + "!"], before="so")[0]) == decode(tokens, skip=True)
