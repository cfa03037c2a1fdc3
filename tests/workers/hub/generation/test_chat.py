"""What a model is shown of tools and of earlier calls, and how its own calls are read."""

import json
from importlib import import_module
from types import SimpleNamespace

import pytest

from relight import HTTPError
from tests.workers.hub.generation import scripted
from tests.workers.hub.generation.scripted import END, PLAIN, START, WITH_TOOLS
from workers.hub.generation.chat.calls import Said
from workers.hub.generation.forms import GenerateForm

pytestmark = pytest.mark.slow

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"function": {"name": "add", "description": "It adds.", "parameters": PARAMETERS}}]
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}]
HELLO = [{"role": "user", "content": "Hello"}]
HISTORY = [
    *HELLO,
    {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a":41}'}}] * 2},
    {"role": "tool", "content": "first"},
    {"role": "tool", "content": "second"},
    {"role": "user", "content": "Thanks"},
]
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
NO_HISTORY = "{{ tools | tojson }}" + PLAIN
OWN_FORM = WITH_TOOLS.replace("<tool_call>", "<|call|>").replace("</tool_call>", "<|done|>")
XML = {
    "start_anchor": f"{START}assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<\|call\|>(?P<name>\w+):",
            "close": "<|done|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def chat_of(template, family="llama", **settings):
    words = scripted.tokenizer(template, special=["<|call|>", "<|done|>"], **settings)
    return import_module("workers.hub.generation.chat.template").Chat(
        words, SimpleNamespace(model_type=family)
    )


def render(template, messages=HELLO, **asked):
    return chat_of(template).render(GenerateForm(messages=messages, **asked))


def read(chat, reply, was_cut=False, **asked):
    """The text, the thoughts and the calls, which must not depend on how the reply is cut into pieces."""
    form, found = GenerateForm(messages=HELLO, **{"tools": TOOLS} | asked), []
    for size in 1, 3, 1000:
        reader, saids = chat.reader(form, chat.render(form)), []
        for start in range(0, len(reply), size):
            saids.append(said := Said())
            reader.read(reply[start : start + size], said)
        saids.append(said := Said())
        reader.end(said, was_cut=was_cut)
        calls = {}
        for part in (part for each in saids for part in each.tool_calls):
            calls[part["index"]] = (calls.get(part["index"]) or part["name"]) + part["arguments"]
        texts = ("".join(getattr(each, name) for each in saids) for name in ("text", "reasoning_content"))
        found.append((*texts, list(calls.values())))
    assert found[0] == found[1] == found[2]
    return found[0]


def call(arguments='{"a": 1}', name="add"):
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS, ALTERNATING, NO_HISTORY, OWN_FORM])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_no_template_drops_a_tool_a_call_or_a_result(template, choice):
    text = render(template, HISTORY, tools=TOOLS, tool_choice=choice)
    assert [text.count(each) for each in ("It adds.", '{"a": 41}', "first", "second", "Thanks")] == [
        1,
        2,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("template", "settings", "asked", "is_own"),
    [
        (WITH_TOOLS, {}, {"tools": TOOLS}, True),
        (WITH_TOOLS, {}, {"tools": STRICT}, True),
        (OWN_FORM, {"response_template": XML}, {"tools": TOOLS}, True),
        (OWN_FORM, {}, {"tools": TOOLS, "tool_choice": "required"}, True),
        (OWN_FORM, {}, {"tools": TOOLS}, False),  # Nothing could read its calls.
        (OWN_FORM, {"family": "qwen2"}, {"tools": TOOLS}, False),  # Nor could its family's template.
        (OWN_FORM, {"response_template": XML}, {"tools": STRICT}, False),  # No grammar has its form.
    ],
)
def test_the_template_introduces_the_tools_if_the_calls_can_be_read(template, settings, asked, is_own):
    text = chat_of(template, **settings).render(GenerateForm(messages=HELLO, **asked))
    assert ("Own " in text, "You can call these functions" in text) == (is_own, not is_own)


def test_tools_join_a_system_message_and_are_left_out_if_none_may_be_called():
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert render(PLAIN, messages, tools=TOOLS).startswith(f"{START}system\nBe brief.\n\nYou can call")
    assert render(WITH_TOOLS, tools=TOOLS, tool_choice="none") == render(WITH_TOOLS)


def test_a_template_that_drops_the_tools_only_at_times_is_caught_then():
    template = WITH_TOOLS.replace("in tools or []", "in tools or [] if messages[0].role == 'user'")
    with pytest.raises(HTTPError, match="leaves 'add' out"):
        render(template, [{"role": "system", "content": "Be brief."}, *HELLO], tools=TOOLS)


def test_a_call_that_was_cut_short_can_still_be_history():
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 4'}}]}
    assert r'"{\"a\": 4"' in render(WITH_TOOLS, [*HELLO, said])


def test_a_request_sets_a_templates_variables_but_never_the_template():
    template = "{{ mood }} {{ enable_thinking }}"
    assert render(template, chat_template_kwargs={"mood": "calm", "unread": 1}) == "calm "
    assert render(template, response_format={"type": "json_object"}) == " False"
    for name in "chat_template", "tokenize", "tools", "messages", "conversations":
        with pytest.raises(HTTPError, match=name):
            render(template, chat_template_kwargs={name: "{{ 1 }}"})


def test_the_last_message_can_be_continued_or_closed():
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    assert render(PLAIN, messages, continue_final_message=True).endswith("assistant\nGood")
    assert render(PLAIN, messages, add_generation_prompt=False).endswith(f"Good{END}\n")


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS])
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        ("Hello <tool <<b> there\n", "Hello <tool <<b> there\n", []),
        (call(), "", ['add{"a": 1}']),
        ("So.\n" + call() + "\n" + call('{"a":"2"}') + "\n", "So.", ['add{"a": 1}', 'add{"a": 2}']),
        (call().removesuffix("</tool_call>"), "", ['add{"a": 1}']),
        *((each, each, []) for each in (call(name="other"), call("[]"), "a" + call("{oops}") + "b")),
        *((each, each, []) for each in (call('{"a": NaN}'), "<tool_call>1</tool_call>", call()[:30])),
    ],
)
def test_calls_are_read_and_what_is_no_call_stays_text(template, reply, text, calls):
    assert read(chat_of(template), reply) == (text, "", calls)


def test_a_models_own_response_template_reads_its_calls_and_thoughts():
    chat = chat_of(OWN_FORM, response_template=XML)
    reply = "<think>Hm.</think>\n\nYes <|call|>add:a: 12<|done|>"
    assert read(chat, reply) == ("Yes", "Hm.", ['add{"a": 12}'])
    assert read(chat, reply.removesuffix("2<|done|>"), was_cut=True) == ("Yes add:a: 1", "Hm.", [])


def test_special_tokens_that_the_parser_has_no_use_for_stay_hidden():
    chat, form, said = chat_of(PLAIN), GenerateForm(messages=HELLO, tools=TOOLS), Said()
    chat.reader(form, "").read(f"Hi{START}!", said)
    assert said.text == "Hi!"


def test_a_thought_that_is_cut_short_stays_a_thought():
    assert read(chat_of(OWN_FORM, response_template=XML), "<think>think", was_cut=True) == ("", "think", [])


def test_without_parallel_calls_the_reply_ends_at_the_first():
    assert read(chat_of(PLAIN), f"{call()}\n{call()} More", parallel_tool_calls=False) == (
        "",
        "",
        ['add{"a": 1}'],
    )


TRICKY = json.dumps({"a": f"}}\n{call()}"})
JSON_TOO = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("asked", "reply", "text", "calls"),
    [
        ({"tool_choice": "required"}, f"{call(TRICKY)}\n{call('{}')}", "", [f"add{TRICKY}", "add{}"]),
        ({"tool_choice": "required"}, call(name='a", "arguments": \\'), "", ['a", "arguments": \\{"a": 1}']),
        ({"tool_choice": "required"}, call()[:45], "", ['add{"a"']),
        ({"tool_choice": "required"}, call()[:20], call()[:20], []),
        (JSON_TOO, TRICKY, TRICKY, []),
        (JSON_TOO, call(), "", ['add{"a": 1}']),
        ({"tools": STRICT}, f"a <tool {call()}", "a <tool ", ['add{"a": 1}']),
        ({"tools": STRICT}, "a <tool", "a <tool", []),
    ],
)
def test_enforced_calls_are_read_whatever_their_strings_hold(asked, reply, text, calls):
    assert read(chat_of(PLAIN), reply, **asked) == (text, "", calls)
