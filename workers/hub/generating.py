"""For the tasks that call `generate`: which prompts may share a call, and why each text ended."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from relight import Request
from workers.hub import FINISH_HEADER, FinishReason
from workers.hub.forms import listed

# These mask padding in every layer. Others, such as BigBird, choose how to attend by the padded length.
_MASKING_ENCODERS = {"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "umt5"}
_RULES_THAT_READ_PADDING = (
    "min_length",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
)
# These rotate a token by its own position alone. Others look at the largest position in the pass.
_FIXED_ROPES = {"default", "linear", "llama3", "proportional", "yarn"}
_TRIAL_TEXT = "The lighthouse keeper opened the door and looked out at the sea"


def padded(model: Any, tokenizer: Any, prompts: list[list[int]]) -> dict[str, Any]:
    """The arguments of `generate` for these prompts, on the model's device."""
    side = "right" if model.config.is_encoder_decoder else "left"
    pad = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    return {
        "input_ids": tokens.where(tokens >= 0, pad),
        "attention_mask": (tokens >= 0).long(),
        "pad_token_id": pad,
    }


def shareable_tokens(config: Any) -> float:
    """How long the sequences in one pass may be, before the longest changes how the model reads the others.

    Only long prompts would show this in a trial, so it is read from the model's configuration.
    """
    return min(_switch_overs(config.get_text_config(decoder=True)), default=math.inf)


def _switch_overs(config: Any) -> Iterator[int]:
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 counts padding towards its temperature.
        yield config.floor_scale - 1
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [each for each in ropes.values() if isinstance(each, dict)] or [ropes]:  # By type of layer.
        kind = rope.get("rope_type", "default")
        if kind == "dynamic":
            yield config.max_position_embeddings
        elif kind not in _FIXED_ROPES or "long_mscale" in rope:  # PhiMoE rescales any kind.
            yield rope.get("original_max_position_embeddings", 0)


@torch.inference_mode()
def may_share_a_batch(model: Any, tokenizer: Any) -> bool:
    """Whether a prompt gets the same scores beside a longer one as it does alone."""
    if model.config.is_encoder_decoder:
        return model.config.model_type in _MASKING_ENCODERS
    if any(getattr(model.generation_config, rule) for rule in _RULES_THAT_READ_PADDING):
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
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack([scores[0] for scores in output.logits])


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Those that decoding hides, each with its spelling."""
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def end_tokens(config: Any, generation_config: Any, tokenizer: Any) -> list[int]:
    """Every token that ends a text. A fine-tune often names its own in only one of its files, or in none."""
    special = special_tokens(tokenizer).keys() - {tokenizer.unk_token_id}
    ends = _ends_of(generation_config) | _ends_of(tokenizer) | {_end_of_turn(tokenizer, special)}
    for each in config, config.get_text_config(decoder=True):
        # The default of its class may come from another vocabulary: Llama's 2 is "#" to Llama 3.
        ends |= _ends_of(each) - (_ends_of(type(each)) - special)
    return sorted(token for token in ends if token is not None)


def _ends_of(source: Any) -> set[int | None]:
    return set(listed(getattr(source, "eos_token_id", None)))


def _end_of_turn(tokenizer: Any, special: set[int]) -> int | None:
    """The first special token that the chat template writes after an assistant's last reply."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _TRIAL_TEXT}]
    try:
        _, after = tokenizer.apply_chat_template(chat, tokenize=False).split(_TRIAL_TEXT)
    except Exception:  # There is no template, or it raises what it likes, or it leaves the reply out.
        return None
    return next(filter(special.__contains__, tokenizer.encode(after, add_special_tokens=False)), None)


def finish_of(row: list[int], generation_config: Any, max_new_tokens: int) -> FinishReason:
    """For a row from an encoder-decoder's `generate`: the start token, the new ones, and any padding."""
    # BART and Marian are made to write the end token in the last place, wherever the sentence has got to.
    is_forced = generation_config.forced_eos_token_id is not None
    chosen = row[1 : max_new_tokens + (not is_forced)]
    return "length" if set(chosen).isdisjoint(listed(generation_config.eos_token_id)) else "stop"


def report_finish(request: Request, reason: FinishReason) -> None:
    """One reply can hold several texts, and its header says "length" if a limit ended any of them."""
    if request.reply_headers.get(FINISH_HEADER) != "length":
        request.reply_headers[FINISH_HEADER] = reason
