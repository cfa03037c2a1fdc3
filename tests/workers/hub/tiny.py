"""Tiny models with random weights, and a worker's handler for them in the test's own process."""

import json
import string
from importlib import import_module
from types import SimpleNamespace

from app.sources.hub.describe import handler_for
from app.sources.hub.tasks import detect_task
from workers.handling.handler import Handler
from workers.messages import Field, Request
from workers.outcome import Fault
from workers.spec import ModelSpec

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *string.punctuation]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
MAX_TOKENS = 64


def save(folder, architecture="BertModel", chat_template=None, **settings):
    """A model whose tokens are letters."""
    transformers = import_module("transformers")
    transformers.set_seed(0)
    kind = getattr(transformers, architecture)
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": MAX_TOKENS, "initializer_range": 0.5}
    kind(kind.config_class(**SIZES | sizes | settings)).save_pretrained(folder)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if "Bert" in architecture else [])]
    tokenizer = transformers.BertTokenizer(
        {word: index for index, word in enumerate(WORDS)},
        model_max_length=MAX_TOKENS,
        model_input_names=names,
    )
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_adapter(folder, model, config=None, seed=0, **settings):
    """What peft would save after training `model`, by default with LoRA. Returns peft's own model."""
    peft, torch = import_module("peft"), import_module("torch")
    tuned = peft.get_peft_model(
        model, config or peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | settings)
    )
    generator = torch.Generator().manual_seed(seed)
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.3 * torch.randn(weight.shape, generator=generator)
    tuned.save_pretrained(folder)
    return tuned.eval()


def change_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


class InProcess:
    """Raises RuntimeError, with the cause, if the model does not load."""

    def __init__(self, spec):
        self.handler = Handler(spec, "cpu", None)  # Hub handlers call no other model.
        loaded = self.handler.load(1)
        if loaded.fault:
            raise RuntimeError(loaded.fault.failure.message)
        self.description = loaded.description

    def send(self, *bodies, headers=()):
        """The replies to one batch. A fault is raised as a ValueError that starts with its status.

        A body is bytes, a value to send as JSON, or a tuple of fields.
        """
        nobody = SimpleNamespace(send=lambda pieces: None, departed=list)
        outcome = self.handler.run(
            [Request("id", _fields(each), list(headers)) for each in bodies], nobody, 1
        )
        for fault in [outcome.fault, *outcome.results]:
            if isinstance(fault, Fault):
                raise ValueError(f"{fault.status} {fault.message} {fault.failure or ''}")
        return outcome.results

    def __call__(self, body):
        return json.loads(self.send(body)[0].body)


class Served(InProcess):
    def __init__(self, folder, task=None, hub=None, **settings):
        task = task or detect_task("tiny", folder)
        settings |= {"task": task, "saved_model": folder, "yaml_config": {"hub": hub or {}}}
        super().__init__(ModelSpec(name="tiny", model_dir=folder, handler=handler_for(task), **settings))
        self.task = self.handler.entry.target.__self__  # The instance of the task's class.


def _fields(body):
    if isinstance(body, tuple):
        return list(body)
    if isinstance(body, bytes):
        return [Field("body", body)]
    return [Field("body", json.dumps(body).encode(), "application/json")]
