"""For the tasks that call `generate`: which prompts may share a call, and why each text ended."""

from typing import Any

import torch

from relight import Request
from workers.hub import FINISH_HEADER, FinishReason

# These mask padding in every layer. Others, such as BigBird, choose how to attend by the padded length.
_MASKING_ENCODERS = {"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "umt5"}
_TRIAL_TEXT = "The lighthouse keeper opened the door and looked out at the sea"


def padded(model: Any, tokenizer: Any, prompts: list[list[int]]) -> Any:
    """The inputs of `generate`, on the model's device."""
    side = "right" if model.config.is_encoder_decoder else "left"
    options = {"padding_side": side, "return_attention_mask": True, "return_tensors": "pt"}
    return tokenizer.pad({"input_ids": prompts}, **options).to(model.device)


@torch.inference_mode()
def may_share_a_batch(model: Any, tokenizer: Any) -> bool:
    """Whether a prompt gets the same scores beside a longer one as it does alone."""
    if model.config.is_encoder_decoder:
        return model.config.model_type in _MASKING_ENCODERS
    if model.generation_config.min_length:  # It would count the padding.
        return False
    # Some decoders count positions from the first token of padding. RWKV takes no mask, and mixes its rows.
    tokens = tokenizer(_TRIAL_TEXT)["input_ids"]
    alone = _first_scores(model, tokenizer, [tokens[:2]])
    together = _first_scores(model, tokenizer, [tokens[:2], tokens])
    return bool((together - alone).abs().max() <= float_noise(model) * alone.abs().max())


def float_noise(model: Any) -> float:
    """How far two right ways to run the model may differ, as a share of the largest score."""
    return max(1e-4, 4 * torch.finfo(model.dtype).eps)


def _first_scores(model: Any, tokenizer: Any, prompts: list[list[int]]) -> torch.Tensor:
    """The first prompt's scores for two steps, of which the second reads the cache."""
    output = model.generate(
        **padded(model, tokenizer, prompts),
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        # Each row goes on with a fixed token, so that a near tie cannot part the two runs.
        prefix_allowed_tokens_fn=lambda row, _: prompts[row][-1:],
        pad_token_id=tokenizer.pad_token_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack([scores[0] for scores in output.logits])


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
