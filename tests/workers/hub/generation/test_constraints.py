"""Schemas and tools through the routes, on tiny models. A random one tries every way out of a grammar."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tests.support.server import Server
from tests.workers.hub.generation import scripted
from tests.workers.hub.generation.scripted import WITH_TOOLS
from tests.workers.hub.generation.test_turns import model_of, save

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
MARKERS = ["<tool_call>", "</tool_call>"]
SMALL = {"type": "integer", "minimum": -3, "maximum": 40}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TREE = {
    "$defs": {"tree": closed(n=SMALL, next={"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]})},
    "$ref": "#/$defs/tree",
}
SCHEMAS = [
    closed(z={"enum": ["é", 'a"b', None]}, a={"type": "string", "maxLength": 5}),
    {"type": "array", "items": {"type": "string", "pattern": "^[a-c]{2}$"}, "minItems": 1, "maxItems": 3},
    {"oneOf": [closed(kind={"const": "a"}, n=SMALL), closed(kind={"const": "b"})]},
    {"type": "string", "format": "date"},
    SMALL,
    TREE,
]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in {"pick": SCHEMAS[0], 'a "tree"': TREE, "now": None}.items()
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
SAID = ["<think>", "Hm.", "</think>", "So.", MARKERS[0], '{"name":"now","arguments":{}}', MARKERS[1]]
RANDOM = ["engine", "batches"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    scripted.save(folder / "engine", scripted.tokenizer(WITH_TOOLS, added=MARKERS), eos_token_id=256)
    scripted.save(folder / "batches", scripted.sentencepiece(), suppress_tokens=[319], stop_strings=["1"])
    scripted.save(folder / "caller", scripted.tokenizer(WITH_TOOLS, added=SAID), says=SAID, kind="qwen2")
    save(folder / "words", model_of(), eos_token="w1")
    models = [{"name": each.name, "url": str(each), "optimize": "off"} for each in folder.iterdir()]
    with Server({"models": models}) as server:
        for each in models:
            server.wait_ready(each["name"])
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def ask(client, model="engine", **asked):
    """The choices, which a stream must agree with."""
    asked = {"model": model, "messages": HELLO, "max_tokens": 200, "temperature": 5, "seed": 1} | asked
    whole = [each.model_dump() for each in client.chat.completions.create(**asked).choices]
    streamed = [["", {}, None] for _ in whole]
    for (choice,) in (chunk.choices for chunk in client.chat.completions.create(**asked, stream=True)):
        own = streamed[choice.index]
        own[0], own[2] = own[0] + (choice.delta.content or ""), choice.finish_reason
        for part in choice.delta.tool_calls or ():
            own[1].setdefault(part.index, [part.function.name, ""])[1] += part.function.arguments
    found = []
    for each in whole:
        calls = [
            [call["function"]["name"], call["function"]["arguments"]]
            for call in each["message"]["tool_calls"] or ()
        ]
        found.append((each["message"]["content"] or "", calls, each["finish_reason"]))
    assert found == [(text, list(calls.values()), reason) for text, calls, reason in streamed]
    return found


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def check_calls(calls):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] or closed() for tool in TOOLS}
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("model", RANDOM)
@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_reply_that_ends_with_stop_keeps_to_its_schema(client, model, schema):
    texts = [text for text, _, reason in ask(client, model, n=8, **with_schema(schema)) if reason == "stop"]
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_a_json_object_is_one_whatever_the_bias(client):
    words = scripted.tokenizer()
    bias = {words.encode(each)[0]: value for each, value in {'"': 8, "}": 9, scripted.END: 100}.items()}
    found = ask(client, n=8, response_format={"type": "json_object"}, logit_bias=bias)
    assert {(type(json.loads(text)), reason) for text, _, reason in found if reason != "length"} == {
        (dict, "stop")
    }


@pytest.mark.parametrize("end", [256, 257])
def test_any_of_a_models_end_tokens_ends_a_reply_once_it_is_valid(client, end):
    schema = {"type": "integer", "minimum": 10}
    found = ask(client, n=4, logit_bias={end: 100, 513 - end: -100}, **with_schema(schema))
    assert {(len(text), reason) for text, _, reason in found} == {(2, "stop")}


def test_a_reply_that_anything_has_cut_does_not_end_with_stop(client):
    assert ask(client, stop=['"z"'], **with_schema(SCHEMAS[0])) == [("{", [], "length")]
    assert ask(client, max_tokens=2, **with_schema(SCHEMAS[0])) == [('{"', [], "length")]


def test_requests_that_share_a_step_keep_their_own_rules(client):
    kinds = [{"max_tokens": 60}, with_schema(TREE), {"tools": TOOLS, "tool_choice": "required"}] * 2
    alone = [ask(client, **each) for each in kinds[:3]]
    with ThreadPoolExecutor(len(kinds)) as threads:
        assert list(threads.map(lambda each: ask(client, **each), kinds)) == alone * 2


@pytest.mark.parametrize("model", RANDOM)
def test_a_required_call_is_made_by_any_model(client, model):
    found = ask(client, model, n=8, tools=TOOLS, tool_choice="required", stop="\n", max_tokens=300)
    whole = [calls for text, calls, reason in found if (text, reason) == ("", "tool_calls")]
    assert all(calls and reason != "stop" for _, calls, reason in found)
    assert len({name for calls in whole for name, _ in calls}) > 1
    check_calls(call for calls in whole for call in calls)


@pytest.mark.parametrize("model", RANDOM)
def test_a_named_tool_is_called_once(client, model):
    named = {"type": "function", "function": {"name": "pick"}}
    for text, calls, reason in ask(client, model, n=4, tools=TOOLS, tool_choice=named):
        assert (text, [name for name, _ in calls], reason) == ("", ["pick"], "tool_calls")
        check_calls(calls)


def test_with_tools_and_a_schema_a_reply_is_a_call_or_an_answer(client):
    found = ask(client, n=16, tools=TOOLS, parallel_tool_calls=False, **with_schema(SCHEMAS[0]))
    assert {(bool(text), len(calls), reason) for text, calls, reason in found if reason != "length"} == {
        (True, 0, "stop"),
        (False, 1, "tool_calls"),
    }


def test_a_model_that_chooses_to_call_a_strict_tool_keeps_to_its_schema(client):
    bias = {scripted.tokenizer(added=MARKERS).encode(MARKERS[0])[0]: 12}
    found = ask(client, n=8, tools=STRICT, logit_bias=bias, parallel_tool_calls=False)
    whole = [(text, calls) for text, calls, reason in found if reason == "tool_calls"]
    assert any(text for text, _ in whole)
    check_calls(calls[0] for _, calls in whole)


def test_auto_reads_a_models_own_thoughts_and_calls(server, client):
    assert ask(client, "caller", tools=TOOLS, temperature=0) == [("So.", [["now", "{}"]], "tool_calls")]
    assert ask(client, "caller", tools=TOOLS, tool_choice="none", temperature=0) == [
        ("".join(SAID), [], "stop")
    ]
    direct = server.predict("caller", json={"messages": HELLO, "tools": TOOLS, "stream": False}).json()
    assert (direct["reasoning_content"], direct["tool_calls"][0]["name"]) == ("Hm.", "now")
    assert direct["finish_reason"] == "tool_calls"


def chain(count):
    steps = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{count}": SMALL}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, r'not supported: Unimplemented keys: \["uniqueItems"\]$'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"type": "thing"}, "Invalid type"),
        ({"$ref": "other.json"}, "not supported"),
        ({"$ref": "#"}, "not supported"),
        ({"enum": ["a" * 2**18]}, "too large: it has 262158 characters"),
        ({"enum": list(range(5000))}, "too large: it has 5002 values"),
        ({"patternProperties": {f"^{n}$": {} for n in range(65)}}, "65 patternProperties"),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "1001 members in one object"),
        (chain(900), r"with a \$ref somewhere inside; the limit is 1000"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_a_400_with_its_cause(client, schema, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, **with_schema(schema))
    assert caught.value.param == "response_format"
    assert re.search(cause, caught.value.body["message"]), caught.value.body


def test_the_longest_chain_of_references_compiles(client):
    assert ask(client, max_tokens=2, **with_schema(chain(498)))


def test_a_tool_whose_schema_cannot_be_enforced_is_named_and_can_still_be_offered(client):
    odd = {"type": "function", "function": {"name": "odd", "parameters": {"not": {}}}}
    with pytest.raises(openai.BadRequestError, match="tools: the parameters of 'odd' are not supported"):
        ask(client, tools=[*TOOLS, odd], tool_choice="required")
    assert ask(client, tools=[*TOOLS, odd], max_tokens=2)


def test_a_reply_that_cannot_go_on_fails_alone(client):
    def run(**asked):
        return client.chat.completions.create(model="engine", messages=HELLO, temperature=0, **asked)

    endless = closed(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": {"$ref": "#/$defs/b"}}}
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(run, max_tokens=100)
        with pytest.raises(openai.BadRequestError, match="schema"):
            run(**with_schema(endless))
    assert neighbour.result().choices == run(max_tokens=100).choices


def test_a_tokenizer_that_no_grammar_can_use_is_named(client):
    with pytest.raises(openai.BadRequestError, match=r"response_format: .* cannot read its tokenizer"):
        client.completions.create(model="words", prompt="w5", extra_body=with_schema(SMALL))
