"""A model is served only for a task that it was trained for, and runs no code of its own unasked."""

import json

import pytest

from tests.app.cli.commands import relight
from tests.workers.hub import tiny
from tests.workers.hub.tiny import Served

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("BertForTokenClassification", "text-classification"),
        ("DistilBertForTokenClassification", "text-classification"),
        ("BertForTokenClassification", "reranking"),
        ("BertForTokenClassification", "question-answering"),
        ("BertForSequenceClassification", "token-classification"),
        ("BertForMultipleChoice", "reranking"),
        ("BertForMaskedLM", "zero-shot-classification"),
        ("BertModel", "text-classification"),
        ("BertModel", "reranking"),
        ("LlamaForCausalLM", "reranking"),
        ("BartForSequenceClassification", "summarization"),
        ("BertForPreTraining", "text-generation"),
    ],
)
def test_a_task_that_would_leave_the_head_untrained_is_refused(tmp_path, architecture, task):
    small = {"decoder_layers": 1, "decoder_attention_heads": 2} if "Bart" in architecture else {}
    tiny.save(tmp_path, architecture, num_labels=1, **small)
    with pytest.raises(RuntimeError, match=f"the model has no weights for {task}"):
        Served(tmp_path, task)


def test_a_task_that_the_architecture_lacks_is_refused_in_a_sentence(tmp_path):
    tiny.save(tmp_path, "LlamaForCausalLM")
    with pytest.raises(RuntimeError, match=r"^a llama model cannot do summarization; choose another task$"):
        Served(tmp_path, "summarization")


def test_a_task_for_text_refuses_a_model_that_reads_none(tmp_path):
    tiny.save(tmp_path, "ViTMAEForPreTraining", decoder_num_hidden_layers=1, image_size=16)
    with pytest.raises(RuntimeError, match="embeddings reads text, and a ViTMAEModel takes pixel_values"):
        Served(tmp_path, "embeddings")


def test_zero_shot_needs_a_model_that_judges_entailment(tmp_path):
    tiny.save(tmp_path, "BertForSequenceClassification")
    with pytest.raises(RuntimeError, match="needs a label for entailment"):
        Served(tmp_path, "zero-shot-classification")


def test_a_model_saved_without_its_tokenizer_is_refused(tmp_path):
    tiny.save(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(RuntimeError, match="has no tokenizer"):
        Served(tmp_path)


def test_a_sentence_transformers_module_of_the_models_own_is_not_run_unasked(tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    (tmp_path / "modules.json").write_text('[{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]')
    with pytest.raises(RuntimeError, match="--trust-remote-code"):
        Served(tmp_path)


def test_a_models_own_code_runs_only_when_asked_for(tmp_path):
    folder, mark = tmp_path / "custom", tmp_path / "ran"
    tiny.save(folder)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))

    with pytest.raises(RuntimeError, match="--trust-remote-code"):
        Served(folder)
    assert not mark.exists()
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    trusted = relight("check", "custom", "--trust-remote-code", cwd=tmp_path, env=env)
    assert (trusted.returncode, mark.exists()) == (0, True), trusted.stdout
    assert "in a process" in trusted.stdout
