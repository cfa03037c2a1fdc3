"""Tell a text that the model ended from one that a limit ended."""

from typing import Any

from relight import Request
from workers.hub import FINISH_HEADER, FinishReason


def end_tokens(generation_config: Any) -> set[int]:
    ends = generation_config.eos_token_id
    return set(ends if isinstance(ends, list) else [ends]) - {None}


def finish_of(row: list[int], generation_config: Any, max_new_tokens: int) -> FinishReason:
    """For a row from an encoder-decoder's `generate`: the start token, the new ones, and any padding."""
    # BART and Marian are made to write the end token in the last place, wherever the sentence has got to.
    is_forced = generation_config.forced_eos_token_id is not None
    chosen = row[1 : max_new_tokens + (not is_forced)]
    return "length" if end_tokens(generation_config).isdisjoint(chosen) else "stop"


def report_finish(request: Request, reason: FinishReason) -> None:
    """One reply can hold several texts, and its header says "length" if a limit ended any of them."""
    if request.reply_headers.get(FINISH_HEADER) != "length":
        request.reply_headers[FINISH_HEADER] = reason
