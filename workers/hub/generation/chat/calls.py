"""Read the tool calls out of a reply as it is written.

Where relight decides how calls are written, it takes the form that Hermes began and Qwen made common:

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from workers.description import Json
from workers.hub.forms import listed
from workers.hub.generation.forms import GenerateForm

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# That form, for transformers' parser.
RESPONSE_TEMPLATE = {
    "start_anchor_pattern": r"\Z",  # No part of the prompt belongs to the reply.
    "fields": {
        "tool_calls": {
            "open": OPEN,
            "close": CLOSE,
            "repeats": True,
            "content": "json",
            "transform": {"function": "{content}"},
        },
        "content": {"content": "text"},
    },
}

_HEAD = re.compile(r'\n\{"name": (".*?(?<!\\)(?:\\\\)*"), "arguments": ')
_REASONING = ("reasoning_content", "reasoning", "thinking")  # Response templates use all three names.


def call_head(name: str) -> str:
    """What comes between the opening marker's line and a call's arguments."""
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


@dataclass
class Said:
    """What a reply has gained. Parts of `tool_calls` with the same `index` are one call."""

    text: str = ""
    reasoning_content: str = ""
    tool_calls: list[Json] = field(default_factory=list)


class Reader:
    """Reads a reply that can hold no calls."""

    calls = 0  # How many have begun.
    is_done = False  # Whether the reply has all that was asked for, so that the model can stop.

    def read(self, text: str, said: Said) -> None:
        """Add to `said` whatever is now certain."""
        said.text += text

    def end(self, said: Said, *, was_cut: bool) -> None:
        """Add what was held back. `was_cut` is whether anything but the model ended the reply."""


class EnforcedCalls(Reader):
    """The grammar has fixed the layout, and its JSON has no line breaks. So arguments can be streamed."""

    def __init__(self, *, after_text: bool) -> None:
        self._after_text = after_text  # Otherwise the marker counts only at the very start.
        self._unread = ""
        self._next = self._text  # It reads what it can, and returns whether it has reached the next part.

    def read(self, text: str, said: Said) -> None:
        self._unread += text
        while self._next(said):
            pass

    def end(self, said: Said, *, was_cut: bool) -> None:
        if self._next == self._arguments:
            self._add(said, self._unread)
        elif not self.calls:  # The reply was cut before a call had its name.
            said.text += OPEN * (self._next == self._head) + self._unread

    def _text(self, said: Said) -> bool:
        unread = self._unread
        places = range(len(unread)) if self._after_text else [0]
        at = next((at for at in places if OPEN.startswith(unread[at : at + len(OPEN)])), None)
        if at is None and not self._after_text:
            self._next = self._answer
            return True
        at = len(unread) if at is None else at
        said.text, self._unread = said.text + unread[:at], unread[at:]
        return self._passes(OPEN)

    def _answer(self, said: Said) -> bool:
        said.text, self._unread = said.text + self._unread, ""
        return False

    def _head(self, said: Said) -> bool:
        if head := _HEAD.match(self._unread):
            said.tool_calls.append({"index": self.calls, "name": json.loads(head[1]), "arguments": ""})
            self.calls += 1
            self._unread, self._next = self._unread[head.end() :], self._arguments
        return bool(head)

    def _arguments(self, said: Said) -> bool:
        """The line's last character is the call's own brace."""
        line, is_whole, rest = self._unread.partition("\n")
        self._add(said, line[:-1])
        self._unread = rest if is_whole else line[-1:]
        if is_whole:
            self._next = self._between
        return bool(is_whole)

    def _between(self, said: Said) -> bool:
        return self._passes(f"{CLOSE}\n{OPEN}")

    def _passes(self, markers: str) -> bool:
        if is_there := self._unread.startswith(markers):
            self._unread, self._next = self._unread.removeprefix(markers), self._head
        return is_there

    def _add(self, said: Said, arguments: str) -> None:
        if said.tool_calls:
            said.tool_calls[-1]["arguments"] += arguments
        elif arguments:
            said.tool_calls.append({"index": self.calls - 1, "arguments": arguments})


class ParsedCalls(Reader):
    """The model writes as it likes, and transformers' parser finds its calls.

    What it cannot read, or what names none of the tools, is given as text, so that nothing is lost.
    """

    def __init__(self, parser: Any, form: GenerateForm, hidden: Collection[str]) -> None:
        self._parser = parser  # None once it has failed.
        self._names = [tool.function.name for tool in form.offered]
        self._is_single = form.parallel_tool_calls is False
        self._hidden = hidden  # The special tokens. The parser needs them, and the client does not.
        self._unreported = ""  # What the parser has been given, and has not handed back.
        self._text = ""  # Not yet given out. Between reads it is only white space, which may never be.
        self._has_spoken = bool(form.continue_final_message)

    def read(self, text: str, said: Said) -> None:
        for char in text:  # One at a time, since the parser loses the events of a call that raises.
            if not self.is_done:
                self._unreported += char
                self._take(partial(self._parser.feed, char) if self._parser else None, said)
        self._speak(said)

    def end(self, said: Said, *, was_cut: bool) -> None:
        if not self.is_done:  # In some formats, the parser would take half of a call for the whole.
            self._take(None if was_cut or not self._parser else lambda: self._parser.finalize()[1], said)
        self._speak(said)
        said.text += "" if self.calls else self._text

    def _take(self, parse: Callable[[], list[Json]] | None, said: Said) -> None:
        try:
            events = parse() if parse else []
            for event in events:
                self._on_event(event, said)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = parse = None
        if parse is None:
            self._give_up_on_the_unreported()
        elif events and events[-1]["type"] != "region_chunk" and events[-1]["field"] != "tool_calls":
            self._unreported = ""  # It was a marker, such as that of a thought.

    def _on_event(self, event: Json, said: Said) -> None:
        if event["field"] != "tool_calls" and event["type"] == "region_chunk":
            self._unreported = self._unreported.partition(event["text"])[2]
            if event["field"] in _REASONING:
                said.reasoning_content += event["text"]
            else:
                self._text += event["text"]
        elif event["field"] == "tool_calls" and event["type"] == "region_close":
            self._on_calls([each["function"] for each in listed(event["value"])], said)
            self._unreported = ""

    def _on_calls(self, calls: list[Json], said: Said) -> None:
        found = [(call["name"], call.get("arguments", call.get("parameters", {}))) for call in calls]
        if not all(name in self._names and isinstance(arguments, dict) for name, arguments in found):
            self._give_up_on_the_unreported()
            return
        for name, arguments in found[: 1 if self._is_single else None]:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            said.tool_calls.append({"index": self.calls, "name": name, "arguments": text})
            self.calls += 1
            self.is_done = self._is_single

    def _give_up_on_the_unreported(self) -> None:
        self._text, self._unreported = self._text + self._unreported, ""

    def _speak(self, said: Said) -> None:
        """The white space around calls and thoughts is no part of the message."""
        for token in self._hidden if self._text else ():
            self._text = self._text.replace(token, "")
        if words := self._text.rstrip():
            said.text += words if self._has_spoken else words.lstrip()
            self._text, self._has_spoken = self._text[len(words) :], True
