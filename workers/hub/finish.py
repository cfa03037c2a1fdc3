"""Tell a text that the model ended from one that a limit ended."""

from collections.abc import Iterable
from typing import Any

from ts.context import Context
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


def finish_of_all(reasons: Iterable[FinishReason]) -> FinishReason:
    return "length" if "length" in reasons else "stop"


def report_finish(context: Context, index: int, reason: FinishReason | None) -> None:
    """The rows of an envelope share one response, and its header must tell of any that was cut."""
    if reason and context.get_response_headers(index).get(FINISH_HEADER) != "length":
        context.set_response_header(index, FINISH_HEADER, reason)
