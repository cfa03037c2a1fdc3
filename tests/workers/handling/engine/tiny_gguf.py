"""A Llama with random weights, for llama.cpp. Decoded greedily, it says only letters and never stops."""

import string

import numpy as np

WIDTH, HEADS, CONTEXT = 64, 2, 4096
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def write(path):
    import gguf

    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(string.ascii_lowercase, kinds.NORMAL)
    file = gguf.GGUFWriter(path, "llama")
    for key, number in {
        "block_count": 1,
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": HEADS,
    }.items():
        file.add_uint32(f"llama.{key}", number)
    file.add_float32("llama.attention.layer_norm_rms_epsilon", 1e-5)
    file.add_tokenizer_model("llama")
    file.add_token_list(list(tokens))
    file.add_token_types(list(tokens.values()))
    file.add_chat_template(TEMPLATE)

    chance = np.random.default_rng(0)

    def random(rows):
        return chance.normal(0, 0.3, (rows, WIDTH)).astype("f4")

    is_letter = np.array([[kind == kinds.NORMAL] for kind in tokens.values()])
    weights = {"token_embd": random(len(tokens)), "output": random(len(tokens)) * is_letter}
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        weights[f"blk.0.{name}"] = random(WIDTH)
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        weights[name] = np.ones(WIDTH, "f4")
    for name, values in weights.items():
        file.add_tensor(f"{name}.weight", values)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
