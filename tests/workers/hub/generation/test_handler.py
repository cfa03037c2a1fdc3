"""Generation on a server with a real chat model, against `generate`."""

import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Literal

import openai
import psutil
import pydantic
import pytest
import torch

from tests.app.http.test_memory import JSON, RESERVED, peak_bytes, reset_peak
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,"  # The model goes on with it for as long as it may.
# The real handler on a tiny model, whose every step is slow, and whose step hangs or fails on a word.
FAULTY = """
    import time
    from dataclasses import replace
    from pathlib import Path
    from torch.nn import Embedding
    from workers.hub.generation import handler

    class Faulty(handler.TextGeneration):
        def load(self, spec, device, context):
            super().load(replace(spec, saved_model=Path(spec.yaml_config["folder"])), device, context)
            hang, fail = (self._prompter._tokenizer(word)["input_ids"][0] for word in ("hang", "fail"))

            def misbehave(module, tokens):
                time.sleep(0.05)
                while hang in tokens[0]:
                    time.sleep(0.05)
                if fail in tokens[0]:
                    raise ValueError("a bad step")

            modules = self._decoder._backend.model.modules()
            embedding = next(each for each in modules if isinstance(each, Embedding))
            embedding.register_forward_pre_hook(misbehave)
"""


@pytest.fixture(scope="module")
def transformers():
    return import_module("transformers")


@pytest.fixture(scope="module")
def server():
    hub = {"cache_tokens": 2048}
    chat = {
        "name": "chat",
        "url": f"hf:{CHAT}",
        "isolation": "thread",
        "batch_size": 4,
        "config": {"hub": hub},
    }
    with Server({"models": [chat]}) as server:
        server.wait_ready("chat")
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        responses = list(threads.map(lambda request: server.predict("chat", json=request), requests))
    assert [response.status_code for response in responses] == [200] * len(requests)
    return [response.text for response in responses]


def counting(server, count):
    asked = {"prompt": COUNTING, "max_new_tokens": count}
    return server.client.stream("POST", "/predictions/chat", json=asked)


def test_greedy_text_is_that_of_generate(server, transformers):
    direct = transformers.pipeline("text-generation", CHAT, device="cpu", dtype="float32")
    asked = [
        ("The lighthouse keeper opened the door and", 10),
        ("Hi", 3),
        ("東京は日本の", 7),
        (QUESTION, 12),
    ]
    served = together(server, [{"inputs": text, "parameters": {"max_new_tokens": n}} for text, n in asked])
    options = {"do_sample": False, "return_full_text": False, "clean_up_tokenization_spaces": False}
    assert served == [direct(text, max_new_tokens=n, **options)[0]["generated_text"] for text, n in asked]
    assert "continuous batching: 4 requests at a time, cache of 2048 tokens" in server.log


def test_a_seed_gives_the_same_text_alone_and_among_others(server):
    seeded = {"prompt": "Once upon a time", "max_new_tokens": 8, "temperature": 1.5, "seed": 1}
    (alone,) = together(server, [seeded])
    same, other, _ = together(server, [seeded, seeded | {"seed": 2}, {"prompt": "Hi", "max_new_tokens": 4}])
    assert alone == same != other


def test_openais_client_gets_finish_reasons_and_usage(client):
    ended = client.chat.completions.create(model=CHAT, messages=QUESTION)
    assert (ended.choices[0].finish_reason, "Paris" in ended.choices[0].message.content) == ("stop", True)
    asked = {"model": "chat", "messages": QUESTION, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**asked, stop=["of Fra"])
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital "
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("stop", 4)
    assert last.usage.prompt_tokens == ended.usage.prompt_tokens > 20
    cut = client.chat.completions.create(model="chat", messages=QUESTION, max_tokens=2)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("The capital", "length")


class City(pydantic.BaseModel):
    """Look up a city."""

    name: str
    size: Literal["small", "large"]


def test_openais_client_parses_a_reply_and_a_call_and_sends_back_the_result(client):
    asked = {"model": "chat", "messages": QUESTION, "max_tokens": 60}
    assert client.chat.completions.parse(**asked, response_format=City).choices[0].message.parsed.name
    tools = [openai.pydantic_function_tool(City)]
    with client.chat.completions.stream(**asked, tools=tools, tool_choice="required") as stream:
        said = stream.get_final_completion().choices[0].message
    assert isinstance(said.tool_calls[0].function.parsed_arguments, City)
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Its motto is Zanzibar."}
    asked["messages"] = [*QUESTION, said, result, {"role": "user", "content": "What is its motto?"}]
    assert "Zanzibar" in client.chat.completions.create(**asked).choices[0].message.content


def test_langchain_gets_structured_output_and_tool_calls(server):
    where = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
    model = import_module("langchain_openai").ChatOpenAI(model="chat", max_tokens=60, **where)
    for method in "json_schema", "function_calling":
        assert isinstance(model.with_structured_output(City, method=method).invoke("Describe Paris."), City)
    first, *rest = model.bind_tools([City], tool_choice="any").stream("Look up Oslo.")
    (call,) = sum(rest, first).tool_calls
    assert (call["name"], City(**call["args"]).name) == ("City", "Oslo")
    assert model.bind_tools([City]).invoke("Say hello.", max_tokens=5).content


def test_lm_evals_multiple_choice_gets_the_models_own_likelihoods(server, transformers, tmp_path):
    rows = [
        {"question": "The capital of France is", "choices": ["Rome", "Paris", "a fish"], "answer": 1},
        {"question": "Cows give us", "choices": ["milk", "electric light"], "answer": 0},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "facts", "output_type": "multiple_choice", "test_split": "test", "dataset_path": "json"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    task |= {"dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "metric_list": [{"metric": "acc"}]}
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    model = f"model=chat,tokenizer={CHAT},base_url={server.url}/v1/completions,max_retries=1"
    options = ["--tasks", "facts.yaml", "--batch_size", "4", "--log_samples", "--output_path", "out"]
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        "local-completions",
        "--model_args",
        model,
        *options,
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    direct = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")
    encode = transformers.AutoTokenizer.from_pretrained(CHAT).encode
    samples = next(tmp_path.glob("out/*/samples_*.jsonl")).read_text().splitlines()
    for row, sample in zip(rows, map(json.loads, samples), strict=True):
        assert sample["acc"] == 1
        for choice, (found, _) in zip(row["choices"], sample["filtered_resps"], strict=True):
            start, tokens = len(encode(row["question"])), encode(f"{row['question']} {choice}")
            odds = direct(torch.tensor([tokens])).logits[0].log_softmax(dim=1)
            own = sum(odds[at - 1, tokens[at]].item() for at in range(start, len(tokens)))
            assert float(found) == pytest.approx(own, abs=1e-3)


def test_a_short_request_overtakes_a_long_one(server):
    with counting(server, 1000) as long, ThreadPoolExecutor(1) as threads:
        pieces = long.iter_text()
        next(pieces)
        short = threads.submit(server.predict, "chat", json={"prompt": COUNTING, "max_new_tokens": 3})
        meanwhile = "".join(itertools.takewhile(lambda _: not short.done(), pieces))
    assert (short.result().text, len(meanwhile) < 500) == (" 12", True)


def test_clients_that_leave_free_their_places(server):
    for _ in range(4):  # As many as there are places. Finishing these would take far longer than the timeout.
        with counting(server, 1000) as response:
            next(response.iter_text())
    assert server.predict("chat", json={"prompt": COUNTING, "max_new_tokens": 3}, timeout=30).text == " 12"


def test_plain_text_is_streamed_unless_asked_for_whole_or_in_an_envelope(server):
    with counting(server, 4) as response:
        pieces = list(response.iter_text())
    asked = {"prompt": COUNTING, "max_new_tokens": 4}
    whole = server.predict("chat", json=asked | {"stream": False})
    assert (len(pieces) > 1, "".join(pieces), "content-length" in whole.headers) == (True, whole.text, True)
    assert whole.headers["content-type"] == "text/plain; charset=utf-8"
    assert server.client.post("/v1/models/chat:predict", json=asked).text == whole.text


@pytest.mark.parametrize(
    ("asked", "status", "message"),
    [
        ({"prompt": "a " * 3000}, 400, "takes 1 to 2047 (config.hub.cache_tokens)"),
        ({"prompt": "a " * 20000}, 400, "The prompt has more than 2047 tokens"),
        ({"prompt": "a " * 1500, "max_new_tokens": 1000}, 400, "at most 547"),
        ({"prompt": "a", "tools": []}, 422, "tools needs messages"),
        ({"prompt": "a", "messages": QUESTION}, 422, "either prompt or messages"),
        ({"prompt": "a", "stop": [""]}, 422, "stop"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 422, "half a surrogate pair"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, asked, status, message):
    response = server.predict("chat", content=json.dumps(asked))
    assert (response.status_code, message in response.json()["message"]) == (status, True), response.text


def test_a_prompt_that_cannot_fit_has_openais_code(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="chat", messages=[{"role": "user", "content": "a " * 3000}])
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can cap another process")
@pytest.mark.parametrize("size", [640_000, 6_400_000])
@pytest.mark.parametrize(("field", "count"), [("messages", 8), ("messages", 2000), ("prompt", 32)])
def test_an_overlong_prompt_is_refused_within_the_bound_on_memory(server, size, field, count):
    text = "1" * (size // count)  # Each digit is a token.
    asked = {
        "model": "chat",
        field: [text if field == "prompt" else {"role": "user", "content": text}] * count,
    }
    path, body = "/v1/completions" if field == "prompt" else "/v1/chat/completions", json.dumps(asked)
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + RESERVED, usual[1]))
    before = reset_peak(server)
    try:
        error = server.client.post(path, content=body, headers=JSON).json()["error"]
    finally:
        process.rlimit(psutil.RLIMIT_DATA, usual)
    assert peak_bytes(server) - before < 100 * size + 32 * 2**20
    assert (error["code"], "more than 2047 tokens" in error["message"]) == ("context_length_exceeded", True)


def test_a_hang_is_caught_a_failure_is_survived_and_slow_work_is_neither(server, transformers, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=49152, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(CHAT).save_pretrained(tmp_path)
    options = {"folder": str(tmp_path), "isolation": "thread", "responseTimeout": 2}
    server.deploy("faulty", FAULTY, config=options | {"task": "text-generation", "batchSize": 32})

    def ask(prompt, count=2):
        return server.predict("faulty", json={"prompt": prompt, "max_new_tokens": count, "stream": False})

    assert ask("a", 60).status_code == 200  # It takes longer than its timeout, and sends nothing meanwhile.
    before = ask("a").text
    assert (ask("fail").status_code, ask("a").text) == (503, before)
    assert ask("hang").status_code == 504
    server.wait_log("in misbehave")
    server.wait_ready("faulty")
    assert ask("a").text == before


@pytest.mark.gpu
def test_a_gpu_generates_with_graphs():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with Server({"models": [{"name": "chat", "url": f"hf:{CHAT}"}]}) as server:
        answers = together(server, [{"messages": QUESTION, "max_new_tokens": 20}] * 32)
        assert all("Paris" in answer for answer in answers)
        assert "and CUDA graphs: 32 requests at a time, cache of 65536 tokens" in server.log
