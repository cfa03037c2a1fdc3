"""The engine and the batches, on tiny models with random weights, against `generate`."""

import asyncio
import contextlib
import copy
import logging
import random
import threading
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from workers.hub.generation.sampling import GREEDY, Sampling

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
    "eos_token_id": None,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def ours(name):
    return import_module(f"workers.hub.generation.{name}")  # Late: these need the `hub` extra.


@pytest.fixture(scope="module")
def transformers():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # On a GPU, a test that imports BaseHandler turns TF32 on, whose rounding decides near ties either way.
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield import_module("transformers")
    torch.set_float32_matmul_precision(precision)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def tokenizer(transformers):
    """A token for each byte."""
    tokenizers = import_module("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="Ā")


@pytest.fixture
def build(transformers, tokenizer):
    def build(kind="llama", device="cpu", cache_tokens=1024, rules=None, **options):
        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | options)
        auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
        model = auto.from_config(config).to(device).eval()
        model.generation_config.update(**rules or {})
        limits = ours("decoding").Capacity(4, 512, cache_tokens)
        return model, ours("handler").choose_backend(model, tokenizer, limits, optimize=True)

    return build


def prompts(*shapes, sampling=GREEDY):
    chance, make = random.Random(0), ours("sampling").Prompt
    return [make(chance.choices(range(1, 256), k=length), new, sampling) for length, new in shapes]


def run(backend, waiting):
    """Add a prompt after each step, as requests arrive, and return the tokens of each."""
    found, waiting, running = {prompt: [] for prompt in waiting}, list(waiting), set()
    while waiting or running:
        if waiting:
            backend.add(waiting[0])
            running.add(waiting.pop(0))
        for prompt, token in backend.step():
            found[prompt].append(token)
            if len(found[prompt]) == prompt.max_new_tokens:
                backend.remove(prompt)
                running.remove(prompt)
    return list(found.values())


def directly(model, prompt):
    tokens = torch.tensor([prompt.tokens], device=model.device)
    options = {"max_new_tokens": prompt.max_new_tokens, "attention_mask": torch.ones_like(tokens)}
    return model.generate(tokens, **options)[0, -prompt.max_new_tokens :].tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 16, "head_dim": 8})]
)
def test_greedy_tokens_on_the_engine_are_those_of_generate(build, caplog, device, kind, options):
    caplog.set_level(logging.INFO)
    model, backend = build(kind, device, **options)
    asked = prompts((5, 30), (300, 5), (1, 1), (32, 12), (64, 9), (7, 40))  # One takes two steps to read.
    assert run(backend, asked) == [directly(model, prompt) for prompt in asked]
    assert "Generating with continuous batching" in caplog.text
    assert ("and CUDA graphs" in caplog.text) == (device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_requests_that_overfill_the_cache_take_turns_and_get_the_same_tokens(build, device):
    sampling = Sampling(top_k=0, seed=3, repetition_penalty=1.2, frequency_penalty=0.1)
    _, backend = build(device=device, cache_tokens=128 if device == "cpu" else 512)
    shapes = [(40, 60), (30, 70), (50, 40), (20, 90)]
    alone = [run(backend, [prompt])[0] for prompt in prompts(*shapes, sampling=sampling)]
    assert run(backend, prompts(*shapes, sampling=sampling)) == alone
    assert run(backend, prompts(*shapes)) != alone


def test_inputs_that_are_padded_as_for_a_cuda_graph_give_the_same_tokens(build):
    _, backend = build()
    shapes, sampling = [(5, 30), (300, 5), (1, 1), (32, 12), (7, 20)], Sampling(top_k=0, seed=3)
    plain = [run(backend, prompts(*shapes, sampling=each)) for each in (GREEDY, sampling)]
    backend._processor.model_runner.pad_inputs = True
    assert [run(backend, prompts(*shapes, sampling=each)) for each in (GREEDY, sampling)] == plain


@pytest.mark.parametrize("seed", range(2))
def test_requests_that_come_and_go_at_random_in_a_small_cache_get_their_own_tokens(build, seed):
    model, backend = build(cache_tokens=192)
    chance = random.Random(seed)
    shapes = [(chance.randint(1, 150), chance.randint(1, 40)) for _ in range(30)]
    waiting, running, finished = prompts(*shapes), [], []
    for prompt in waiting[::3]:  # These start alike, so the engine shares their pages.
        prompt.tokens[:] = range(1, len(prompt.tokens) + 1)
    while waiting or running:
        while waiting and len(running) < 4 and (not running or chance.random() < 0.3):
            running.append(waiting.pop())
            backend.add(running[-1])
        backend.step()
        for prompt in list(running):
            if (done := len(prompt.generated) == prompt.max_new_tokens) or chance.random() < 0.02:
                running.remove(prompt)
                backend.remove(prompt)
                finished += [prompt] if done else []
    assert len(finished) > 5
    assert [each.generated for each in finished] == [directly(model, each) for each in finished]


def test_a_request_may_fill_the_whole_cache_and_be_asked_again(build):
    model, backend = build(cache_tokens=128)
    for shape in [(backend.cache_tokens - 1, 1), (64, backend.cache_tokens - 64)] * 2:
        (prompt,) = prompts(shape)
        assert run(backend, [prompt]) == [directly(model, prompt)]


def test_a_request_that_leaves_a_full_cache_makes_room_for_the_next(build):
    _, backend = build(cache_tokens=128)
    first, second = prompts((50, 70), (50, 70))
    backend.add(first)
    backend.add(second)
    while len(first.generated) < 30:
        backend.step()
    assert (waited_at := len(second.generated)) < 30
    backend.remove(first)
    backend.step()
    assert len(second.generated) == waited_at + 1


def test_the_engine_does_not_seed_the_generator_that_other_models_share(build):
    _, backend = build()
    assert type(backend).__name__ == "Engine" and torch.initial_seed() == 0  # As `build` left it.


def test_the_engine_goes_on_after_a_step_has_failed(build):
    model, backend = build()
    hook = model.model.layers[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(backend, prompts((70, 5)))
    hook.remove()
    backend.clear()
    (prompt,) = prompts((70, 5))
    assert run(backend, [prompt]) == [directly(model, prompt)]


def test_a_models_own_repetition_penalty_stays_on_the_engine(build):
    model, backend = build(rules={"repetition_penalty": 1.5})
    asked = prompts((9, 30), (40, 20), sampling=Sampling(repetition_penalty=1.5))
    assert type(backend).__name__ == "Engine"
    assert run(backend, asked) == [directly(model, prompt) for prompt in asked]


@pytest.mark.parametrize(
    ("kind", "options", "why"),
    [
        ("t5", {"decoder_start_token_id": 0, "num_decoder_layers": 2}, "it has an encoder"),
        ("llama", {"rules": {"no_repeat_ngram_size": 2}}, "NoRepeatNGram"),
        ("mamba", {}, "attention"),
        ("bloom", {}, ""),
    ],
)
def test_a_model_that_the_engine_cannot_run_keeps_batches_and_the_log_says_why(
    build, caplog, kind, options, why
):
    model, backend = build(kind, **options)
    asked = prompts((5, 8), (20, 3), (9, 6))
    assert run(backend, asked) == [directly(model, prompt) for prompt in asked]
    assert why in caplog.text.partition("Generating in whole batches")[2].partition("\n")[0] != ""


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rwkv", {"attention_hidden_size": 32}),  # It takes no mask.
        ("llama", {"rules": {"min_length": 8}}),
        ("llama", {"rules": {"no_repeat_ngram_size": 1}}),  # It would forbid the token that pads.
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "init_std": 0.5}),
    ],
)
def test_prompts_share_no_batch_if_that_could_change_their_texts(build, tokenizer, kind, options):
    model, _ = build(kind, **options)
    model.generation_config.forced_eos_token_id = None
    batches = ours("batches").Batches(model, tokenizer, ours("decoding").Capacity(4, 512, 1024))
    asked = prompts((5, 4), (20, 4), (5, 4))
    for prompt in asked:
        batches.add(prompt)
    assert [prompt for prompt, _ in batches.step()] == asked[:1]
    while len(asked[2].generated) < 4:
        batches.step()
    assert [prompt.generated for prompt in asked] == [directly(model, prompt) for prompt in asked]


def test_a_model_that_masks_keeps_mixed_batches_and_no_end_is_forced_at_the_limit(build):
    model, batches = build(rules={"forced_eos_token_id": 7})
    asked = prompts((5, 1), (20, 1))
    for prompt in asked:
        batches.add(prompt)
    model.generation_config.forced_eos_token_id = None
    expected = [(prompt, *directly(model, prompt)) for prompt in asked]
    model.generation_config.forced_eos_token_id = 7
    assert batches.step() == expected


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 8.0, 32.0, 64.0]}
SCALED = {"factor": 8.0, "original_max_position_embeddings": 64}
PHI = {"original_max_position_embeddings": 64, "pad_token_id": 0}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "head_dim": 8}
LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}
# The models that change their ways do so at 64 tokens, or at 128, which the trial at load cannot reach.
POSITIONS = {
    "longrope that reads all again": ("phi3", "Batches", LONGROPE, PHI),
    "longrope that keeps its cache": ("llama", "Batches", LONGROPE | SCALED, {}),
    "longrope in one type of layer": (
        "gemma3_text",
        "Batches",
        {"full_attention": LONGROPE | SCALED, "sliding_attention": {"rope_type": "default"}},
        LAYERS | {"tie_word_embeddings": False},
    ),
    "a scale by length": (
        "phimoe",
        "Batches",
        {"rope_type": "yarn", "short_mscale": 1.0, "long_mscale": 1.5} | SCALED,
        {"num_local_experts": 2},
    ),
    "dynamic, within its length": ("llama", "Engine", {"rope_type": "dynamic", "factor": 8.0}, {}),
    "a temperature by position": (
        "llama4_text",
        "Batches",
        None,
        LLAMA4 | {"floor_scale": 128, "attn_scale": 2.0},
    ),
    "attention in chunks": ("llama4_text", "Batches", None, LLAMA4 | {"attention_chunk_size": 64}),
    "alibi": ("falcon", "Batches", None, {"alibi": True}),
    "learned": ("opt", "Batches", None, {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.5}),
    "yarn": ("llama", "Engine", {"rope_type": "yarn"} | SCALED, {}),
    "llama3": (
        "llama",
        "Engine",
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED,
        {},
    ),
    "a window in one type of layer": ("gemma3_text", "Engine", None, LAYERS | {"tie_word_embeddings": False}),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_no_way_to_encode_positions_lets_a_prompt_change_its_neighbours(build, name):
    kind, way, rope, options = POSITIONS[name]
    options = {
        "max_position_embeddings": 512,
        **options,
        **({"rope_parameters": copy.deepcopy(rope)} if rope else {}),
    }
    model, backend = build(kind, cache_tokens=2048, **options)
    # Short, long, short again, two replies that cross over, and one that ends just before.
    asked = prompts((5, 12), (290, 8), (20, 12), (58, 14), (61, 12), (50, 14))
    expected = [directly(model, prompt) for prompt in asked]
    assert (run(backend, asked), type(backend).__name__) == (expected, way)


def test_prompts_share_a_batch_up_to_the_length_at_which_positions_change(build):
    _, batches = build("phi3", max_position_embeddings=512, rope_parameters=dict(LONGROPE), **PHI)
    first, too_long, last = asked = prompts((5, 4), (61, 4), (60, 4))
    for prompt in asked:
        batches.add(prompt)
    assert [prompt for prompt, _ in batches.step()] == [first, last]
    while len(too_long.generated) < 4:
        batches.step()


@pytest.fixture
def recorded(transformers, monkeypatch):
    """A stand-in for CUDA's graphs. A replay sees only the tensors and sizes that were recorded."""
    library = transformers.generation.continuous_batching
    cuda = SimpleNamespace(captures=0, replays=0, capturing=False, debug_mode="default")

    def capture(runner, forward, stream, *inputs):
        def replay():
            cuda.replays += 1
            type(runner)._forward_process_and_sample(runner, *inputs)

        forward(*inputs)
        cuda.captures, cuda.capturing = cuda.captures + 1, True
        forward(*inputs)
        cuda.capturing = False
        runner.inputs_and_outputs.set_graph(SimpleNamespace(replay=replay, reset=lambda: None))

    monkeypatch.setattr(library.model_runner.ModelRunner, "_capture_graph", capture)
    monkeypatch.setattr(library.model_runner, "get_memory_pools", lambda: (None, None))
    monkeypatch.setattr(library.initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: cuda.capturing)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: cuda.debug_mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(cuda, "debug_mode", mode))
    return cuda


def with_graphs(model, tokenizer):
    limits = ours("decoding").Capacity(3, 4096, 8192)
    return ours("engine").Engine(model, tokenizer, limits, attention="sdpa", graphs=True)


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("mistral", {"sliding_window": 16, "head_dim": 8})]
)
def test_graphs_are_few_are_recorded_at_load_and_serve_every_length(
    build, tokenizer, recorded, kind, options
):
    model, _ = build(kind, **options)
    engine = with_graphs(model, tokenizer)
    at_load, recorded.replays = recorded.captures, 0
    assert at_load == 3 * len(engine._graphs._reads) <= 15  # For one, two and three requests.
    asked = prompts((5, 40), (2100, 20), (2050, 20))  # Together they outgrow the smallest graph.
    assert run(engine, asked) == [directly(model, prompt) for prompt in asked]
    assert recorded.captures == at_load
    assert recorded.replays >= 19
    recorded.replays = 0
    run(engine, prompts((1100, 6)))
    assert recorded.replays == 5  # Each token but the first, which comes of reading the prompt.


def test_a_model_that_waits_for_the_gpu_fails_before_it_spoils_a_capture(build, tokenizer, recorded):
    def wait(*_):
        if recorded.debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        assert not recorded.capturing

    model, _ = build()
    model.model.norm.register_forward_hook(wait)
    with pytest.raises(RuntimeError, match="synchronizing"):
        with_graphs(model, tokenizer)
    assert recorded.debug_mode == "default"


@pytest.mark.parametrize("rules", [{}, {"no_repeat_ngram_size": 2}], ids=["engine", "batches"])
def test_every_pass_runs_with_the_models_device_as_the_current_one(build, monkeypatch, rules):
    model, backend = build(rules=rules)
    here, seen = threading.local(), []

    @contextlib.contextmanager
    def current_device(device):
        here.device = device
        yield
        del here.device

    for name in "engine", "batches":
        monkeypatch.setattr(ours(name), "current_device", current_device)
    model.model.norm.register_forward_hook(lambda *_: seen.append(getattr(here, "device", None)))
    run(backend, prompts((5, 2)))
    assert seen == [model.device] * 2


def test_the_cache_is_sized_by_the_memory_that_the_container_has_left(build, monkeypatch):
    token_bytes = 2 * 2 * 2 * 8 * 4  # Keys and values, layers, heads, a head's width, float32.
    monkeypatch.setattr("workers.host.available_memory", lambda: 4 * 256 * token_bytes)
    assert build(cache_tokens=None)[1].cache_tokens == 256


def test_an_older_torch_on_an_apple_gpu_is_named_as_the_cause_of_whole_batches(transformers, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    model = SimpleNamespace(config=transformers.LlamaConfig(), device=torch.device("mps"))
    with pytest.raises(ours("engine").Unsupported, match=r"needs torch 2\.14, and this is 2\.9\.1"):
        ours("engine").Engine(model, None, None, attention="sdpa", graphs=False)


def test_steps_go_on_beside_slow_work_and_leave_it_a_core(transformers):
    threads, released = [], threading.Event()

    def step():
        threads.append(torch.get_num_threads())
        released.set()
        return []

    async def main():
        idle = dict.fromkeys(["add", "remove"], lambda prompt: None)
        decoder = ours("decoding").Decoder(SimpleNamespace(step=step, gather_s=0, **idle))
        decoder.start(completion := ours("decoding").Completion(*prompts((1, 1)), None, [], abandoned=bool))
        assert await decoder.aside(released.wait)  # Only a step can end it.
        with pytest.raises(ZeroDivisionError):
            await decoder.aside(lambda: 1 / 0)
        completion.end()

    torch.set_num_threads(2)
    try:
        asyncio.run(main())
        assert (threads[0], torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(1)
