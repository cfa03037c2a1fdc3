"""Tiny chat models whose tokens are bytes: random ones, and ones that always say the same."""

import itertools
from importlib import import_module

import torch

from tests.workers.hub.generation.test_backends import SIZES

START, END = "<|im_start|>", "<|im_end|>"
_TURN = START + "{{ m.role }}\n{{ m.content }}%s" + END + "\n"
_CALLS = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}" + START + "assistant\n{% endif %}"
_OFFER = (
    '{% for t in tools or [] %}Own {{ t.function | tojson }} as <tool_call>{"arguments": 1}\n{% endfor %}'
)
PLAIN = "{% for m in messages %}" + _TURN % "" + "{% endfor %}" + _PROMPT
WITH_TOOLS = _OFFER + "{% for m in messages %}" + _TURN % _CALLS + "{% endfor %}" + _PROMPT


def tokenizer(template=PLAIN, added=(), special=(), **settings):
    tokenizers = import_module("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([START, END, *special])
    backend.add_tokens(list(added))
    fast = import_module("transformers").PreTrainedTokenizerFast
    return fast(tokenizer_object=backend, eos_token=END, chat_template=template, **settings)


def sentencepiece():
    """It puts a space before a text, and spells what it has no piece for in bytes."""
    merges = [("▁", "{"), ("▁", '"'), ("▁", "a")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁{}":,a1']
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    words = import_module("transformers").LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    words.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    return words


def save(folder, words, says=(), kind="llama", **rules):
    """After a line break, the model `says` those tokens and ends. Without any, it is random."""
    transformers = import_module("transformers")
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 320, "max_position_embeddings": 2048, "tie_word_embeddings": False}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.generation_config.update(**rules)
    if says:
        tokens = [words.encode(each)[0] for each in ("\n", *says, END)]
        for weight in model.parameters():
            weight.data.fill_(weight.ndim == 1 and weight is model.model.norm.weight)
        for channel, (token, following) in enumerate(itertools.pairwise(tokens)):
            model.model.embed_tokens.weight.data[token, channel] = 1
            model.lm_head.weight.data[following, channel] = 10
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model.eval()
