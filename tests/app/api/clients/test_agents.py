"""Tools, schemas, logprobs and pictures, for handlers of a user's own."""

import base64
import io
import json
import socket

import openai
import pydantic
import pytest
from PIL import Image

from tests.app.api.clients import handlers
from tests.support.server import wait_for

# It answers with what it was given.
MIRROR = """
    import json

    def predict(
        messages: list[dict] | None = None, prompt: str | list[int] | None = None, n: int | None = None,
        tools: list[dict] | None = None, tool_choice: str | dict | None = None, echo: bool | None = None,
        parallel_tool_calls: bool | None = None, response_format: dict | None = None,
        logprobs: bool | int | None = None, top_logprobs: int | None = None,
        logit_bias: dict[int, float] | None = None, chat_template_kwargs: dict | None = None,
        continue_final_message: bool | None = None, add_generation_prompt: bool | None = None,
    ) -> str:
        return json.dumps({name: value for name, value in locals().items() if value is not None})
"""
# It gives the pieces that its last message holds.
SCRIPT = """
    import json

    def predict(messages: list[dict], tools: list[dict] = [], n: int = 1, logprobs: bool = False):
        yield from json.loads(messages[-1]["content"])
"""
PLAIN = """
    import asyncio, pathlib
    from typing_extensions import TypedDict

    class Message(TypedDict):
        role: str
        content: str

    waiting = []

    async def predict(messages: list[Message], request, seed: int = 0):
        word, _, argument = messages[-1]["content"].partition(" ")
        yield f"seed {seed}"
        waiting.append(word)
        while word == "meet" and waiting.count(word) < int(argument):
            await asyncio.sleep(0.01)
        if word == "fail" and seed:
            raise ValueError("a secret")
        if word in ("fail", "wait"):
            while not request.disconnected:
                await asyncio.sleep(0.01)
            pathlib.Path(argument, str(seed)).touch()
"""
SEES = """
    import pydantic
    from PIL.Image import Image

    class Picture(pydantic.BaseModel, arbitrary_types_allowed=True):
        url: Image

    class Part(pydantic.BaseModel):
        type: str
        text: str = ""
        image_url: Picture | None = None

    class Message(pydantic.BaseModel):
        role: str
        content: str | list[Part]

    def predict(messages: list[Message]) -> str:
        return " ".join(part.text or str(part.image_url.url.size) for part in messages[0].content)
"""
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}, "strict": False}}
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
HELLO = [{"role": "user", "content": "Hello"}]
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "c1"},
]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"required": ["z", "a"]}}}
FIELDS = {
    "tools": [TOOL],
    "response_format": SCHEMA,
    "logprobs": True,
    "logit_bias": {"7": -1.5},
    "chat_template_kwargs": {"enable_thinking": False},
    "continue_final_message": True,
    "add_generation_prompt": False,
}


@pytest.fixture(scope="module")
def server():
    sources = {"mirror": MIRROR, "script": SCRIPT, "plain": PLAIN, "sees": SEES, "talk": handlers.TALK}
    with handlers.serving(**{name: ("text-generation", each) for name, each in sources.items()}) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(client, model, messages=HELLO, stream=False, **options):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not stream:
        return client.chat.completions.create(model=model, messages=messages, extra_body=options)
    usage = {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(
        model=model, messages=messages, extra_body=options, **usage
    ) as events:
        return events.get_final_completion()


def refusal(ask, *arguments, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(*arguments, **options)
    return caught.value.body["message"]


def test_a_handler_is_given_each_field_that_it_declares_as_it_was_sent(server, client):
    named = {"type": "function", "function": {"name": "add"}}
    sent = FIELDS | {"tool_choice": named, "parallel_tool_calls": False, "top_logprobs": 3, "n": 2}
    given = chat(client, "mirror", HISTORY, **sent).choices[0].message.content
    assert json.loads(given) == sent | {"messages": HISTORY}
    assert "Warning" not in server.log


def test_a_handler_is_given_token_ids_and_echoes_for_itself_if_it_declares_those(client):
    reply = client.completions.create(model="mirror", prompt=[[1, 2], "a"], echo=True, logprobs=0)
    assert [json.loads(each.text) for each in reply.choices] == [
        {"prompt": prompt, "echo": True, "logprobs": 0} for prompt in ([1, 2], "a")
    ]


@pytest.mark.parametrize("model", ["plain", "talk"])
@pytest.mark.parametrize("name", FIELDS)
def test_a_field_that_a_handler_does_not_declare_is_refused_and_never_dropped(client, model, name):
    assert refusal(chat, client, model, **{name: FIELDS[name]}).startswith(f"{name}: ")


def test_usual_values_need_no_parameter(client):
    usual = {
        "tools": [TOOL],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "add_generation_prompt": True,
    }
    assert chat(client, "script", '["a"]', **usual).choices[0].message.content == "a"
    assert chat(client, "plain", tool_choice="none", parallel_tool_calls=False).choices
    assert refusal(chat, client, "script", tools=[TOOL], tool_choice="none").startswith("tool_choice: ")


@pytest.mark.parametrize("model", ["plain", "talk"])
def test_calls_and_pictures_are_refused_unless_the_type_of_the_messages_takes_them(client, model):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert "messages.1" in refusal(chat, client, model, HISTORY)
    assert "messages.0.content" in refusal(chat, client, model, picture)


def test_a_handler_that_declares_pictures_in_its_messages_is_given_them(client):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "text", "text": "Size:"}, {"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "user", "content": parts}]
    assert chat(client, "sees", messages).choices[0].message.content == "Size: (3, 2)"
    assert json.loads(chat(client, "mirror", messages).choices[0].message.content) == {"messages": messages}


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"tool_choice": "required"}, "tool_choice: a call is required"),
        ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice: Input should be 'none'"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "b"}}}, "tool_choice: none of the tools"),
        ({"tools": [TOOL, TOOL]}, "tools: two of them are named 'add'"),
        ({"tools": [{"type": "custom", "function": {"name": "a"}}]}, "tools.0.type: "),
        ({"tools": [TOOL] * 129}, "tools: "),
        ({"response_format": {"type": "json_schema"}}, "response_format: the type json_schema needs"),
        ({"top_logprobs": 2}, "top_logprobs: it needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: "),
        ({"logit_bias": {"a": 1}}, "logit_bias.a"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1: "),
        ({"n": 129}, "n: "),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt: "),
        (
            {"chat_template_kwargs": json.loads('{"a":' * 65 + "1" + "}" * 65)},
            "chat_template_kwargs: it is nes",
        ),
        ({"messages": [{"role": "tool", "content": "2"}]}, "messages.0: a tool's result needs"),
        ({"messages": [{"role": "user"}]}, "messages.0: it needs content"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages.0.content: Input should be a valid str"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(client, options, start):
    assert refusal(chat, client, "mirror", **options).startswith(start)


@pytest.mark.parametrize("schema", [{"\ud800": 1}, {"const": float("nan")}])
def test_a_schema_that_is_not_quite_json_is_refused(server, schema):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = json.dumps({"model": "mirror", "messages": HELLO, "response_format": response_format})
    error = server.client.post("/v1/chat/completions", content=body).json()["error"]
    assert error["param"] == "response_format.json_schema.schema"


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"prompt": [1, 2]}, "prompt: this model's handler takes text"),
        ({"prompt": [1, -2]}, "prompt.0.1: "),
        ({"prompt": [[]]}, "prompt.0: "),
        ({"prompt": ["a"] * 65, "n": 2}, "n: with these prompts that makes 130 choices"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens: it can be 0 only with echo"),
    ],
)
def test_a_mistake_in_a_completion_is_a_400_that_names_it(client, options, start):
    assert refusal(client.completions.create, model="talk", **options).startswith(start)


@pytest.mark.parametrize("stream", [False, True])
def test_a_handler_may_give_its_calls_whole_or_in_parts(client, stream):
    pieces = [
        {"text": "Let me see.", "reasoning_content": "Hm."},
        {"tool_calls": [{"name": "add", "arguments": {"a": "é"}}, CALL]},
        {"tool_calls": [{"index": 7, "name": "add", "arguments": '{"b"'}]},
        {"tool_calls": [{"index": 7, "arguments": ": 2}"}]},
    ]
    (choice,) = chat(client, "script", json.dumps(pieces), stream, tools=[TOOL]).choices
    calls = choice.message.tool_calls
    assert [call.function.arguments for call in calls] == ['{"a": "é"}', '{"a": 1}', '{"b": 2}']
    assert (len({call.id for call in calls}), calls[1].id, calls[2].function.name) == (3, "c1", "add")
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert choice.message.reasoning_content == "Hm."


def test_a_parsed_call_can_be_sent_back_as_history(client):
    class Add(pydantic.BaseModel):
        a: int

    script = [{"role": "user", "content": json.dumps([{"tool_calls": [CALL]}])}]
    tools = [openai.pydantic_function_tool(Add, name="add")]
    said = client.chat.completions.parse(model="script", messages=script, tools=tools).choices[0].message
    assert (said.content, said.tool_calls[0].function.parsed_arguments) == (None, Add(a=1))
    for sent in said, said.model_dump():
        given = chat(client, "mirror", [*HELLO, sent, HISTORY[2]]).choices[0].message.content
        assert json.loads(given)["messages"] == HISTORY


@pytest.mark.parametrize("stream", [False, True])
def test_a_handler_that_declares_n_gives_its_own_choices_with_their_logprobs(client, stream):
    logprobs = [{"token": "c", "logprob": -0.5}]
    pieces = [["a", "b"], {"index": 1, "text": "c", "logprobs": logprobs}, {"text": "", "prompt_tokens": 5}]
    reply = chat(client, "script", json.dumps(pieces), stream, n=2, logprobs=True)
    assert [(each.index, each.message.content) for each in reply.choices] == [(0, "a"), (1, "bc")]
    assert (reply.choices[1].logprobs.content[0].logprob, reply.usage.prompt_tokens) == (-0.5, 5)


@pytest.mark.parametrize(
    "piece", [{"index": 1, "text": "a"}, {"tool_calls": [{"arguments": "{}"}]}, {"a": 1}]
)
def test_a_piece_that_makes_no_sense_is_the_handlers_fault(client, piece):
    with pytest.raises(openai.InternalServerError, match="must answer with"):
        chat(client, "script", json.dumps([piece]))


@pytest.mark.parametrize(("stream", "met"), [(False, 3), (True, 6)])
def test_any_other_handler_makes_the_choices_side_by_side_each_with_its_own_seed(client, stream, met):
    reply = chat(client, "plain", f"meet {met}", stream, n=3, seed=5)
    assert [each.message.content for each in reply.choices] == ["seed 5", "seed 6", "seed 7"]


def test_choices_are_refused_by_a_model_whose_requests_build_on_each_other(server, client):
    server.deploy("stateful", handlers.TALK, config={"task": "text-generation", "sequenceBatching": True})
    assert refusal(chat, client, "stateful", n=2).startswith("n: it cannot go with sequenceBatching")


def test_the_most_choices_fit_the_queue_and_each_prompt_counts_once(client):
    reply = client.completions.create(model="talk", prompt=["a", "b c"], n=64)
    assert [each.text for each in reply.choices] == ["A "] * 64 + ["B C "] * 64
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 3 * 64)


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_that_fails_ends_the_others(client, tmp_path, stream):
    with pytest.raises(openai.APIError, match="ValueError"):
        chat(client, "plain", f"fail {tmp_path}", stream, n=2, seed=0)
    wait_for((tmp_path / "0").exists)


def test_a_client_that_leaves_ends_every_choice(server, tmp_path):
    messages = [{"role": "user", "content": f"wait {tmp_path}"}]
    body = json.dumps({"model": "plain", "messages": messages, "n": 2, "seed": 0, "stream": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall((head + body).encode())
        received = b""
        while received.count(b"seed ") < 2:
            received += connection.recv(4096)
    wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
