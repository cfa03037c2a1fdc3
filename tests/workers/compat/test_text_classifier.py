import pytest
import torch

from ts.handler_utils.text_utils import get_tokenizer, ngrams_iterator
from ts.torch_handler.text_classifier import TextClassifier
from ts.utils.util import PredictionException

VOCABULARY = {"<unk>": 0, "good": 1, "bad": 2, "not good": 3}
NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            votes = torch.tensor([[0.0, 0], [0, 2], [2, 0], [5, 0]])
            self.embedding = nn.EmbeddingBag.from_pretrained(votes, mode="sum")

        def forward(self, ids, offsets):
            return self.embedding(ids, offsets)
"""


@pytest.fixture
def classify(load, tmp_path):
    torch.save(VOCABULARY, tmp_path / "source_vocab.pt")
    (tmp_path / "index_to_name.json").write_text('{"0": "no", "1": "yes"}')
    handler, context = load(TextClassifier, NET)

    def classify(*rows, explain=False):
        context.explain = explain
        return handler.handle([row if isinstance(row, dict) else {"body": row} for row in rows], context)

    return classify


def test_every_request_of_a_batch_gets_its_own_answer(classify):
    texts = ["Good!", "?", b"It isn't <b>good</b>", "bad, bad"]
    answers = classify(*texts)
    assert [round(answer["yes"], 2) for answer in answers] == [0.88, 0.5, 0.05, 0.02]
    assert answers == [classify(text)[0] for text in texts]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't <b>GO</b>, café", "do not go cafe"),
        ("She's sure I'd &amp; won't; John's can't've", "she is sure i would will not johns cannotve"),
        ("a < b &lt; c\r\nd > e", "a b c d e"),
        ("good".encode("utf-16"), "good"),
        ("good".encode("utf-8-sig"), "good"),
    ],
)
def test_text_is_normalised_and_unpacks_as_subclasses_expect(text, words):
    handler = TextClassifier()
    handler.source_vocab = VOCABULARY
    ids, tokens = handler.preprocess([{"data": text}])
    assert tokens == words.split()
    assert len(ids) == 2 * len(tokens) - 1


def test_an_explanation_weighs_each_word(classify):
    (explanation,) = classify({"data": "a good film", "target": b"1"}, explain=True)
    assert explanation["words"] == ["a", "good", "film"]
    assert explanation["importances"] == [pytest.approx([0, 0.38, 0], abs=0.01)]
    with pytest.raises(PredictionException, match="at most 1000"):
        classify("a " * 1001, explain=True)


@pytest.mark.parametrize(
    ("body", "cause"), [(b"caf\xe9", "not utf-8"), ([1], "JSON list"), (b"", "no input")]
)
def test_what_is_not_text_is_a_400(classify, body, cause):
    with pytest.raises(PredictionException, match=f"{cause}.* : 400"):
        classify(body)


def test_a_missing_vocabulary_is_named(load):
    with pytest.raises(FileNotFoundError, match=r"source_vocab\.pt"):
        load(TextClassifier, NET)


def test_the_torchtext_helpers():
    tokens = get_tokenizer("basic_english")('A.b "c" d;e:f (g)! h? it\'s<br />x,y')
    assert " ".join(tokens) == "a . b c d e f ( g ) ! h ? it ' s x , y"
    assert list(ngrams_iterator(["a", "b", "c"], 3)) == ["a", "b", "c", "a b", "b c", "a b c"]
    with pytest.raises(ValueError, match="moses"):
        get_tokenizer("moses")
