"""One request's reply, as events: its text, its tool calls, its logprobs, and at last how it ended."""

import asyncio
import itertools
from collections.abc import AsyncGenerator

from relight import Request
from workers.description import Json
from workers.hub.generating import report_finish
from workers.hub.generation.chat.calls import Reader, Said
from workers.hub.generation.decoding import Completion, Decoder
from workers.hub.generation.forms import GenerateForm
from workers.hub.generation.logprobs import Speller

_LOGPROBS_IN_AN_EVENT = 32  # Thousands at once would hold up the worker's steps, and then the server.


class Reply:
    def __init__(
        self, completion: Completion, reader: Reader, speller: Speller, form: GenerateForm, *, echoed: str
    ) -> None:
        self._completion, self._prompt = completion, completion.prompt
        self._reader, self._speller = reader, speller
        self._streams, self._only_echoes = form.stream, form.max_new_tokens == 0
        self._echoed = echoed
        self._said = Said()  # Since the last event.
        self._logprobs_sent = 0

    async def events(self, decoder: Decoder, request: Request) -> AsyncGenerator[Json, None]:
        completion = self._completion
        decoder.start(completion)
        try:
            await self._read()
            while not (completion.new_tokens or completion.ended):
                request.report_progress()
                await self._read()
            async for event in self._echo():
                yield event
            while not completion.ended:
                if (self._streams and self._said != Said()) or self._unsent() >= _LOGPROBS_IN_AN_EVENT:
                    yield self._event()
                else:
                    request.report_progress()
                await self._read()
            await self._read()  # It may have ended while an event was on its way.
        finally:
            completion.end()
        self._reader.end(self._said, was_cut=completion.was_cut)
        reason = (
            "length" if self._only_echoes else "stop" if self._reader.is_done else completion.finish_reason
        )
        if reason:
            report_finish(request, reason)
        yield ({"text": ""} if self._only_echoes else self._event()) | {
            "finish_reason": "tool_calls" if reason == "stop" and self._reader.calls else reason,
            "stop_sequence": completion.text.stopped_at,
            "prompt_tokens": len(self._prompt.tokens),
            "cached_tokens": self._prompt.cached_tokens,
            "completion_tokens": 0 if self._only_echoes else completion.new_tokens,
        }

    async def _read(self) -> None:
        self._reader.read(await self._completion.read(), self._said)
        if self._reader.is_done:
            self._completion.end()

    async def _echo(self) -> AsyncGenerator[Json, None]:
        if not self._prompt.scores_prompt:
            if self._echoed:
                yield {"text": self._echoed}
            return
        entries = self._speller.prompt(self._prompt, text := self._echoed)
        while some := list(itertools.islice(entries, _LOGPROBS_IN_AN_EVENT)):
            yield {"text": text, "logprobs": some}
            text = ""
            await asyncio.sleep(0)

    def _unsent(self) -> int:
        return 0 if self._prompt.alternatives is None else self._completion.new_tokens - self._logprobs_sent

    def _event(self) -> Json:
        said, self._said = self._said, Said()
        event = {"text": said.text} | {name: value for name, value in vars(said).items() if value}
        if self._unsent():
            new = self._prompt.logprobs[self._logprobs_sent : self._completion.new_tokens]
            event["logprobs"] = list(map(self._speller.entry, new))
            self._logprobs_sent += len(new)
        return event
