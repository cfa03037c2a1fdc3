"""The recipes, run from their page through one server, answer as their libraries do when called directly."""

import io
import json
import shutil
import string
from importlib import import_module

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

from tests.docs.pages import Terminal, follow
from tests.support.server import TIMEOUT_S
from tests.workers.hub import tiny

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TEXTS = ["a cat", "two dogs bark"]
ROWS = [[1.0, 2.0], [3.0, -4.0]]
LONG = "a " * 600


def clip_text():
    """A tokenizer of letters, and the settings of a text encoder for it."""
    words = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = import_module("transformers").CLIPTokenizer(vocabulary, [], model_max_length=32)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tokenizer, tiny.SIZES | ends | {"vocab_size": len(words), "max_position_embeddings": 32}


def save_clip(folder):
    transformers, (tokenizer, text) = import_module("transformers"), clip_text()
    vision = tiny.SIZES | {"image_size": 32}
    transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


def save_vits(folder):
    transformers = import_module("transformers")
    sizes = {"flow_size": 16, "ffn_dim": 16, "upsample_initial_channel": 32, "spectrogram_bins": 16}
    # With its usual four stages, a random vocoder would blow float noise up.
    sizes |= {"upsample_rates": [2], "upsample_kernel_sizes": [4], "resblock_kernel_sizes": [3]}
    transformers.VitsModel(transformers.VitsConfig(**tiny.SIZES | sizes)).save_pretrained(folder)
    letters = ["<pad>", "<unk>", " ", *string.ascii_lowercase]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    transformers.VitsTokenizer(str(folder / "vocab.json"), phonemize=False).save_pretrained(folder)


def save_stable_diffusion(folder):
    transformers, diffusers = import_module("transformers"), import_module("diffusers")
    tokenizer, text = clip_text()
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[32]),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=[32],
            down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"],
            cross_attention_dim=16,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def save_onnx_repository(folder):
    download = import_module("huggingface_hub").hf_hub_download
    (folder / "onnx").mkdir(parents=True)
    for name in "config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx":
        shutil.copy(download("Xenova/all-MiniLM-L6-v2", name), folder / name)


def save_mlflow(folder):
    example = np.array(ROWS, "float32")
    import_module("mlflow.pytorch").save_model(
        torch.nn.Linear(2, 1), folder, input_example=example, pip_requirements=["mlflow-skinny"]
    )


def save_forest(folder):
    folder.mkdir()
    forest = import_module("sklearn.ensemble").RandomForestClassifier(5, random_state=0).fit(ROWS, [0, 1])
    import_module("joblib").dump(forest, folder / "model.joblib")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    tiny.save(folder / "splade", "BertForMaskedLM")  # It also sets the seed.
    save_clip(folder / "clip")
    save_vits(folder / "speak")
    save_stable_diffusion(folder / "draw")
    save_onnx_repository(folder / "minilm")
    save_mlflow(folder / "scorer")
    save_forest(folder / "forest")
    return folder


def test_the_recipes_answer_as_their_libraries_do(home):
    """One test, so that the models load once however the tests are spread over processes."""
    with Terminal(home) as terminal:
        follow("docs/recipes.md", terminal)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{terminal.port}", trust_env=False, timeout=TIMEOUT_S
        ) as client:
            for check in check_clip, check_splade, check_speech, check_picture, check_onnx, check_tables:
                check(home, client)


def predict(client, name, **inputs):
    return client.post(f"/predictions/{name}", json=inputs).raise_for_status()


def embed(client, name):
    assert client.post("/v1/embeddings", json={"model": name, "input": LONG}).status_code == 400
    reply = client.post("/v1/embeddings", json={"model": name, "input": TEXTS}).raise_for_status()
    return np.array([each["embedding"] for each in reply.json()["data"]])


@torch.no_grad()
def check_clip(home, client):
    transformers = import_module("transformers")
    model = transformers.CLIPModel.from_pretrained(home / "clip")
    tokens = transformers.AutoTokenizer.from_pretrained(home / "clip")(
        TEXTS, padding=True, return_tensors="pt"
    )
    expected = model(**tokens, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds.numpy()
    vectors = embed(client, "clip")
    assert vectors / np.linalg.norm(vectors, axis=1, keepdims=True) == pytest.approx(expected, abs=1e-5)


@torch.no_grad()
def check_splade(home, client):
    """The paper's formula: the largest log(1 + relu(logit)) of each word."""
    transformers = import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "splade")
    model = transformers.AutoModelForMaskedLM.from_pretrained(home / "splade")
    weights = model(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0].relu().log1p().amax(0).tolist()
    expected = {word: weight for word, weight in zip(tiny.WORDS, weights, strict=True) if weight}
    assert predict(client, "splade", text=TEXTS[0]).json() == pytest.approx(expected, abs=1e-5)
    assert client.post("/predictions/splade", json={"text": LONG}).status_code == 400


@torch.no_grad()
def check_speech(home, client):
    transformers = import_module("transformers")
    model = transformers.VitsModel.from_pretrained(home / "speak")
    tokens = transformers.AutoTokenizer.from_pretrained(home / "speak")("hello", return_tensors="pt")
    transformers.set_seed(7)
    expected = model(**tokens).waveform[0].numpy()
    with import_module("av").open(io.BytesIO(predict(client, "speak", text="hello", seed=7).content)) as wav:
        frames = list(wav.decode(audio=0))
    assert frames[0].sample_rate == model.config.sampling_rate
    assert np.concatenate([frame.to_ndarray()[0] for frame in frames]) == pytest.approx(expected, abs=1e-5)


def check_picture(home, client):
    pipeline = import_module("diffusers").StableDiffusionPipeline.from_pretrained(home / "draw")
    (expected,) = pipeline(TEXTS[0], num_inference_steps=2, generator=torch.manual_seed(7)).images
    drawn = Image.open(io.BytesIO(predict(client, "draw", prompt=TEXTS[0], steps=2, seed=7).content))
    assert np.array(drawn, int) == pytest.approx(np.array(expected, int), abs=1)
    assert client.post("/predictions/draw", json={"prompt": LONG}).status_code == 400


def check_onnx(home, client):
    """The model that the repository was exported from gives the same vectors, at unit length."""
    original = import_module("sentence_transformers").SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device="cpu"
    )
    vectors = embed(client, "minilm")
    assert vectors / np.linalg.norm(vectors, axis=1, keepdims=True) == pytest.approx(
        original.encode(TEXTS), abs=1e-4
    )


def check_tables(home, client):
    scores = (
        import_module("mlflow.pyfunc").load_model(str(home / "scorer")).predict(np.array(ROWS, "float32"))
    )
    assert np.array(predict(client, "scorer", rows=ROWS).json()) == pytest.approx(scores, abs=1e-6)
    chances = import_module("joblib").load(home / "forest/model.joblib").predict_proba(ROWS)
    assert np.array(predict(client, "forest", rows=ROWS).json()) == pytest.approx(chances)
