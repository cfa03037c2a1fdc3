"""Write a conversation as a model's prompt. What its template would drop, such as tools, is put in words."""

import contextlib
import functools
import inspect
import json
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from workers.description import Json
from workers.hub.generating import special_tokens
from workers.hub.generation.chat import calls
from workers.hub.generation.chat.calls import CLOSE, OPEN, EnforcedCalls, ParsedCalls, Reader
from workers.hub.generation.forms import GenerateForm, PromptMessage, as_plain_json
from workers.hub.task import refusal

_DESCRIPTION = f"""You can call these functions:
{{}}

To call one, write its name and arguments in this form. Otherwise, answer as usual.
{OPEN}
{{{{"name": NAME, "arguments": {{{{...}}}}}}}}
{CLOSE}"""

# A conversation that shows what a template does with each of its parts.
_ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "MARK_TOOL", "parameters": _ARGUMENTS}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"city": "MARK_CALL"}}}
_SYSTEM, _USER = {"role": "system", "content": "MARK_SYSTEM"}, {"role": "user", "content": "Hello"}
_HISTORY = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": "MARK_RESULT"},
]


class _Abilities(NamedTuple):
    """What a chat template shows to its model."""

    system: bool
    tools: bool
    history: bool  # Earlier calls and their results.
    response_template: Any  # For transformers' parser, or None if the form of its calls is not known.
    is_our_form: bool  # Whether it writes calls as a grammar enforces them.


class Chat:
    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._special = special_tokens(tokenizer).values()
        # The library would take these for its own arguments, and one of them replaces the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "messages"}

    def render(self, form: GenerateForm) -> str:
        """Raises a refusal. The first conversation with tools takes a while, so render those in a thread."""
        if not self._tokenizer.chat_template:
            raise refusal("This model has no chat template; send a prompt instead of messages")
        # A grammar leaves no room for thoughts, so a model that can do without is told to.
        variables = ({"enable_thinking": False} if form.is_constrained else {}) | (
            form.chat_template_kwargs or {}
        )
        if reserved := self._reserved & variables.keys():
            raise refusal(f"chat_template_kwargs: {min(reserved)} is not a variable that a request can set")
        messages = list(map(_for_template, form.messages or ()))
        tools = [
            each.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for each in form.offered
        ]
        describes = bool(tools) and not self._takes_tools(form)
        if has_history(form) and (describes or not self._abilities.history):
            messages = _in_words(messages)
        if describes:
            lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            messages = _with_instruction(messages, _DESCRIPTION.format(lines), self._abilities.system)
        continues = bool(form.continue_final_message)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=None if describes else tools or None,
                add_generation_prompt=not continues and form.add_generation_prompt is not False,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template raises what it likes, as for roles out of order.
            raise refusal(f"The model's chat template refused the messages: {error!s:.500}") from None
        for name in (tool.function.name for tool in form.offered):
            if name not in text and json.dumps(name) not in text:
                raise refusal(f"tools: the model's chat template leaves {name!r} out of this conversation")
        return text

    def reader(self, form: GenerateForm, prompt: str) -> Reader:
        """For the reply to a conversation that was rendered as `prompt`."""
        if not form.offered:
            return Reader()
        if form.is_constrained:
            return EnforcedCalls(after_text=not form.must_call and form.reply_schema is None)
        template = self._abilities.response_template if self._takes_tools(form) else calls.RESPONSE_TEMPLATE
        tools = [tool.model_dump(exclude_none=True) for tool in form.offered]
        try:  # The template, or a message that is continued, may have begun the reply.
            parser = ResponseParser(template, prefix=prompt, tools=tools)
        except ValueError as error:
            raise refusal(f"messages: the start of the reply cannot be read: {error!s:.300}") from None
        return ParsedCalls(parser, form, self._special)

    def _takes_tools(self, form: GenerateForm) -> bool:
        """Whether the template may introduce the tools. A model left to choose calls them as it is told."""
        can = self._abilities
        is_readable = can.is_our_form if form.is_constrained else can.response_template is not None
        return can.tools and (form.must_call or is_readable)

    @functools.cached_property
    def _abilities(self) -> _Abilities:
        # This adds the templates of some families to a tokenizer's own. It imports all of that server.
        from transformers.cli.serving.utils import get_response_template

        offer, history = self._try([_USER], [_TOOL]), self._try(_HISTORY, [_TOOL])
        known = get_response_template(self._tokenizer, self._config)
        is_own = known is getattr(self._tokenizer, "response_template", None)
        spec = load_response_template(known) if known and "tool_calls" in known["fields"] else None
        if spec and not is_own:  # A fine-tune may have another template than its family.
            opening = spec.fields["tool_calls"].open_re
            spec = spec if spec.start_anchor_re.search(offer) and opening.search(offer + history) else None
        is_our_form = OPEN in offer + history and '"arguments"' in offer + history
        return _Abilities(
            system="MARK_SYSTEM" in self._try([_SYSTEM, _USER], None),
            tools="MARK_TOOL" in offer,
            history="MARK_CALL" in history and "MARK_RESULT" in history,
            response_template=spec or (calls.RESPONSE_TEMPLATE if is_our_form else None),
            is_our_form=is_our_form,
        )

    def _try(self, messages: list[Any], tools: list[Any] | None) -> str:
        with contextlib.suppress(Exception):
            options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, **options))
        return ""


def has_history(form: GenerateForm) -> bool:
    """Whether the conversation holds a tool's call or its result."""
    return any(each.tool_calls or each.role == "tool" for each in form.messages or ())


def _for_template(message: PromptMessage) -> Json:
    """Templates expect a text in every message, and a call's arguments as an object."""
    plain: Json = {"content": ""} | message.model_dump(exclude_none=True)
    for call in plain.get("tool_calls", ()):
        with contextlib.suppress(ValueError, RecursionError):  # The call may have been cut short.
            call["function"]["arguments"] = as_plain_json(json.loads(call["function"]["arguments"] or "{}"))
    return plain


def _in_words(messages: list[Json]) -> list[Json]:
    """Calls become the assistant's text, and results the user's. Many templates want the two to alternate."""
    written: list[Json] = []
    follows_result = False
    for message in messages:
        made = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
        texts = [message["content"], *(f"{OPEN}\n{call}\n{CLOSE}" for call in made)]
        is_result = message["role"] == "tool"
        if is_result:
            message, texts = {"role": "user"}, [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if follows_result and message["role"] == "user":
            texts.insert(0, written.pop()["content"])
        written.append(message | {"content": "\n".join(filter(None, texts))})
        follows_result = is_result
    return written


def _with_instruction(messages: list[Json], instruction: str, has_system_role: bool) -> list[Json]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instruction}, *messages]
    return [first | {"content": f"{instruction}\n\n{first['content']}"}, *rest]
