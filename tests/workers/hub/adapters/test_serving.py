"""Adapters on a real server, for OpenAI's own client."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import openai
import pytest

from tests.app.sources.hub import local_hub
from tests.support.server import Server, wait_for
from tests.workers.hub import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

QUESTION = [{"role": "user", "content": "a b c d e f g h i"}]
TEMPLATE = "{% for each in messages %}{{ each.content }}{% endfor %} "
NEW_TOKENS = 12


def train(base, folder, seed, named="org/base"):
    model = import_module("transformers").AutoModelForCausalLM.from_pretrained(base)
    tuned = tiny.save_adapter(folder, model, seed=seed, task_type="CAUSAL_LM")
    tiny.change_json(folder / "adapter_config.json", base_model_name_or_path=named)
    return tuned


def tokens_of(model, folder):
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(folder)
    given = tokenizer.apply_chat_template(QUESTION, return_tensors="pt")["input_ids"]
    return model.generate(given, max_new_tokens=NEW_TOKENS)[0, given.shape[1] :].tolist()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base and two adapters, here and on a hub, and the text that peft gives for each."""
    transformers, root = import_module("transformers"), tmp_path_factory.mktemp("models")
    base = tiny.save(root / "base", "LlamaForCausalLM", TEMPLATE + "?", eos_token_id=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def text(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=True)

    texts = {
        "base": text(tokens_of(transformers.AutoModelForCausalLM.from_pretrained(base), base)),
        "sql": text(tokens_of(train(base, root / "sql", 1), base)),
    }
    # This one has a chat template and an end token of its own.
    support, tokenizer.chat_template = train(base, root / "support", 2), TEMPLATE + "!"
    tokenizer.save_pretrained(root / "support")
    tokens = tokens_of(support, root / "support")
    assert tokens != tokens_of(support, base)
    transformers.GenerationConfig(eos_token_id=tokens[-2]).save_pretrained(root / "support")
    texts["support"] = text(tokens[: tokens.index(tokens[-2])])
    assert len(set(texts.values()) - {""}) == 3
    with local_hub.Hub(root / "hf") as hub:
        for name in texts:
            hub.publish(f"org/{name}", {file.name: file.read_bytes() for file in (root / name).iterdir()})
        threading.Thread(target=hub.serve_forever).start()
        yield SimpleNamespace(root=root, texts=texts, hub=hub, text=text)
        hub.shutdown()


@pytest.fixture(scope="module")
def server(made):
    listed = {"sql": str(made.root / "sql"), "support": "hf:org/support"}
    models = [
        {"name": "base", "url": "hf:org/base", "config": {"hub": {"adapters": listed}}},
        {"name": "own-sql", "url": str(made.root / "sql")},
        {"name": "own-support", "url": "hf:org/support", "lazy": True},
    ]
    settings = {"models": models, "isolation": "thread", "allowed_urls": ["hf:org/(sql|base)"]}
    with Server(settings | {"enable_model_api": True, "reload": True}, env=made.hub.env) as server:
        yield server


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def ask(server, name, stream=False):
    with client_of(server) as client:
        settings = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream": stream}
        reply = client.chat.completions.create(model=name, messages=QUESTION, **settings)
        chunks = list(reply) if stream else [reply]
    assert {chunk.model for chunk in chunks} == {name}
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return "".join((each.delta if stream else each.message).content or "" for each in choices)


def test_model_picks_an_adapter_whole_and_streamed(server, made):
    names = ["base", "sql", "support", "own-sql", "own-support"] * 4
    with ThreadPoolExecutor(len(names)) as threads:
        found = threads.map(ask, [server] * len(names), names, [False, True] * 10)
    assert list(found) == [made.texts[name.removeprefix("own-")] for name in names]


def test_adapters_are_listed_with_their_parent(server):
    with client_of(server) as client:
        parents = {each.id: getattr(each, "parent", None) for each in client.models.list()}
        assert parents.items() >= {"base": None, "sql": "base", "support": "base", "own-sql": None}.items()
        assert client.models.retrieve("sql").parent == "base"
    with pytest.raises(openai.NotFoundError, match="sql, support"):
        ask(server, "legal")


def test_the_models_own_route_takes_an_adapter(server, made):
    body = {"messages": QUESTION, "max_new_tokens": NEW_TOKENS}
    assert server.predict("base", json=body | {"adapter": "sql"}).text == made.texts["sql"]
    refused = server.predict("base", json=body | {"adapter": "legal"})
    assert (refused.status_code, "['sql', 'support']" in refused.text) == (400, True)


def test_a_model_cannot_take_an_adapters_name(server):
    refused = server.register("hf:org/sql")
    assert (refused.status_code, "the name sql would stand both for" in refused.text) == (400, True)


def test_a_new_save_of_an_adapter_is_reloaded(server, made):
    base = made.root / "base"
    made.texts["sql"] = retrained = made.text(tokens_of(train(base, made.root / "new", 3), base))
    assert ask(server, "sql") != retrained
    (made.root / "new/adapter_model.safetensors").rename(made.root / "sql/adapter_model.safetensors")
    wait_for(lambda: ask(server, "sql") == ask(server, "own-sql") == retrained, "both models to reload")


def test_a_registered_adapter_comes_back_after_a_restart_with_no_hub(made):
    settings = {"allowed_urls": ["hf:org/.*"], "enable_model_api": True, "snapshots": True}
    with Server(settings, env=made.hub.env) as server:
        server.register("hf:org/support", initial_workers=0).raise_for_status()
        server.stop()
        server.env["HF_HUB_OFFLINE"] = "1"
        server.start()
        asleep = {"min_worker": 1, "idle_timeout": 0.05, "synchronous": True}
        server.admin.put("/models/support", params=asleep).raise_for_status()
        wait_for(lambda: not server.describe("support")["workers"], "it to sleep")
        assert ask(server, "support") == made.texts["support"]
