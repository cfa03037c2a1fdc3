"""What a file or a folder is when we cannot serve it as it stands, and the way to serve it.

Only names and first bytes are read. Nothing is imported, unpacked or unpickled.
"""

import fnmatch
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

MAX_NAMES = 2000  # Of one folder, the shallowest first.
MAX_DEPTH = 5
HEAD_BYTES = 2**14
MAX_LISTED = 5  # Models in one message.

ENDPOINT_HANDLER = "EndpointHandler"  # The class in a handler.py for Hugging Face's Inference Endpoints.
# Each is enough for transformers, which looks for them in this order.
TRANSFORMERS_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

Files = Mapping[str, Callable[[], bytes]]  # By its relative path, what gives each file's first bytes.


class Sign(NamedTuple):
    """A file that gives a format away."""

    name: str = "*"  # A pattern in lower case. With slashes, it reaches into the format's own folders.
    start: bytes = b""  # A regular expression for its first bytes.
    beside: str = ""  # Another name that must be there.

    def fits(self, name: str, files: Files) -> bool:
        return (
            (not self.beside or self.beside in files)
            and name.count("/") == self.name.count("/")
            and fnmatch.fnmatch(name.lower(), self.name)
            and (not self.start or re.match(self.start, files[name](), re.DOTALL) is not None)
        )


class Format(NamedTuple):
    what: str
    remedy: str
    signs: Sequence[Sign]

    def shown_by(self, files: Files) -> str | None:
        return next((name for sign in self.signs for name in files if sign.fits(name, files)), None)

    def fits(self, file: Path) -> bool:
        return self.shown_by({file.name: _head_of(file)}) is not None

    def explain(self, label: str) -> str:
        return f"{label} is {self.what}. {self.remedy}"


def recipe(anchor: str) -> str:
    return f"A handler of a few lines serves it: see docs/recipes.md#{anchor}"


def _with(library: str) -> str:
    return f"Serve it with a handler that loads it with {library}: see docs/recipes.md#other-formats"


def _named(patterns: str) -> list[Sign]:
    return [Sign(pattern) for pattern in patterns.split()]


def _pickled(package: bytes) -> Sign:
    """A pickle begins with the module of its outermost class."""
    return Sign(start=rb"\x80[\x02-\x05].{0,32}" + package + rb"\.")


_ORIGINAL = "or serve the model that it was converted from"
_THE_FILE = "give the file itself to `relight serve`, or pack it with --serialized-file and a --handler"

MLX = Format(
    "a model converted for MLX",
    _with(f"mlx-lm, {_ORIGINAL}"),
    [
        Sign("config.json", rb'.*"quantization":\s*\{[^{}]*"(group_size|bits)"'),
        Sign("*.safetensors", rb'.{8}\{.*"format":\s*"mlx"'),
        Sign("weights.npz"),
    ],
)
GGUF = Format(
    "a GGUF model",
    "To have llama.cpp serve it, give the file itself to `relight serve`, or make it a url in config.toml: "
    "see docs/engines.md",
    [Sign("*.gguf"), Sign(start=rb"GGUF")],
)
ONNX = Format(
    "an ONNX model",
    f"To send it arrays, {_THE_FILE}. To send it texts, see docs/recipes.md#onnx",
    _named("*.onnx onnx/*.onnx"),
)
PYTORCH = Format(
    "a PyTorch model or state dict",
    f"To serve it, {_THE_FILE}. A state dict also needs the model's class, in --model-file",
    [
        *_named("*.pt *.pth *.pt2 pytorch_model*.bin"),
        Sign(start=rb"PK\x03\x04.{26}[^/]+/(data\.pkl|data/\w+(/\w+)?FB|byteorder)"),
        Sign(start=rb"\x80\x02\x8a\nl\xfc\x9c"),  # The magic number of torch.save before version 1.6.
    ],
)
LFS_POINTER = Format(
    "a Git LFS pointer, in place of the real file",
    "Run `git lfs pull` in the clone that it came from",
    [Sign(start=rb"version https://git-lfs")],
)
# A row stands before those whose files its format may hold.
FORMATS = (
    Format("a packed model", "Serve it by its own path", _named("mar-inf/manifest.json")),
    Format(
        "a handler with no MAR-INF/MANIFEST.json",
        "Serve its folder by its own path, or make an archive of it with `relight pack`",
        [Sign("handler.py", rb"(?!.*class %b)." % ENDPOINT_HANDLER.encode())],
    ),
    Format("an MLflow model", recipe("mlflow"), _named("mlmodel")),
    Format(
        "a BentoML bento",
        "Move the body of its service's API into a handler: see docs/python.md",
        _named("bento.yaml bentofile.yaml *.bento *.bentomodel"),
    ),
    Format(
        "a Triton model repository",
        "Serve each version's model.onnx or model.pt by its own path, and the same v2 clients can call it. "
        "Other backends need a handler: see docs/recipes.md#other-formats",
        _named("config.pbtxt */config.pbtxt"),
    ),
    Format(
        "a repository of Hugging Face's cache",
        "Serve it as hf:ORG/NAME, which uses the cache, or serve one of the folders in its snapshots/",
        [Sign("snapshots", beside="refs"), Sign("snapshots", beside="blobs")],
    ),
    Format(
        "a diffusers pipeline",
        recipe("diffusers"),
        _named("*model_index.json diffusion_pytorch_model*.safetensors diffusion_pytorch_model*.bin"),
    ),
    MLX,
    Format(
        "a model that transformers saved",
        "It needs no archive: serve its folder, unpacked, by its own path or as a url in config.toml",
        [Sign(name, beside="config.json") for name in TRANSFORMERS_WEIGHTS],
    ),
    Format(
        "a peft adapter",
        "It needs no archive: serve the folder that has its adapter_config.json and its weights, unpacked, "
        "by its own path or as a url in config.toml. See docs/hub.md#adapters",
        _named("adapter_config.json adapter_model.safetensors adapter_model.bin"),
    ),
    Format(
        "an open_clip model",
        _with("open_clip"),
        _named("open_clip_config.json open_clip_*.safetensors open_clip_*.bin"),
    ),
    GGUF,
    Format(
        "a CTranslate2 model",
        _with(f"ctranslate2 or faster-whisper, {_ORIGINAL}"),
        [Sign("*vocabulary.*", beside="model.bin"), Sign("model.bin", rb".\0\0\0.\0\w+Spec\0")],
    ),
    Format(
        "an OpenVINO IR model",
        _with(f"openvino, {_ORIGINAL}"),
        [Sign("openvino_*.xml"), Sign("*.xml", rb"(<\?xml[^>]*>)?\s*<net\b")],
    ),
    Format(
        "a TensorFlow SavedModel or checkpoint",
        _with("tensorflow"),
        _named("saved_model.pb* frozen*.pb *.ckpt.index tf_model.h5"),
    ),
    Format("a Keras model", _with("keras"), _named("*.keras *.h5 *.hdf5")),
    Format("a TFLite model", _with("ai-edge-litert"), [Sign("*.tflite"), Sign(start=rb".{4}TFL3")]),
    Format("a Flax model", _with("flax"), _named("flax_model*.msgpack")),
    Format(
        "a Core ML model",
        _with("coremltools, on a Mac"),
        _named("*.mlmodel *.mlmodelc *.mlpackage data/com.apple.coreml coremldata.bin"),
    ),
    Format(
        "a TensorRT plan",
        _with(f"tensorrt, {_ORIGINAL}"),
        [*_named("*.plan *.engine *.trt"), Sign(start=rb"[fp]trt")],
    ),
    Format("a spaCy pipeline", _with("spacy"), [Sign("config.cfg", beside="meta.json")]),
    Format("a NeMo model", _with("nemo"), _named("*.nemo model_weights.ckpt")),
    Format(
        "an XGBoost model",
        _with("xgboost"),
        [*_named("*.ubj *.bst *.xgb"), Sign(start=rb'binf|\{(\s*"|L.{8})learner'), _pickled(b"xgboost")],
    ),
    Format("a LightGBM model", _with("lightgbm"), [Sign(start=rb"tree\s+version=v"), _pickled(b"lightgbm")]),
    Format("a CatBoost model", _with("catboost"), [Sign("*.cbm"), _pickled(b"catboost")]),
    Format("a scikit-learn model", _with("joblib or skops"), [Sign("*.skops"), _pickled(b"sklearn")]),
    Format("a piper voice for text to speech", _with("piper-tts"), _named("*.onnx.json")),
    Format("a Kokoro model for text to speech", _with("kokoro"), _named("kokoro-v*.pth")),
    Format(
        "a training checkpoint, such as Lightning's",
        "Export it with to_torchscript or to_onnx, or call load_from_checkpoint in a handler",
        [Sign("*.ckpt"), Sign(start=rb"(PK|\x80).*pytorch-lightning_version")],
    ),
    LFS_POINTER,
    ONNX,
    Format(
        "bare safetensors weights, with no model",
        "Give the file to `relight serve` with the model's class in --model-file, or load it in a handler. "
        "If transformers saved it, serve its whole folder, with config.json and either model.safetensors "
        "or model.safetensors.index.json",
        _named("*.safetensors"),
    ),
    PYTORCH,
    Format(
        "a pickle, such as scikit-learn and joblib write",
        _with("pickle or joblib, if you trust it"),
        _named("*.pkl *.pkl.* *.pickle *.joblib *.joblib.*"),
    ),
)
# This stands apart, since the weights may be in a subfolder, in another format.
_NO_WEIGHTS = Format(
    "a transformers configuration with no weights",
    "Put model.safetensors or pytorch_model.bin beside it",
    [Sign("config.json", rb'.*"(architectures|model_type)"')],
)


def format_of(file: Path) -> Format | None:
    return _identify({file.name: _head_of(file)})


def explain(path: Path, label: str) -> str | None:
    """What a file or a folder is, and how to serve it. None if we know no such format."""
    if os.path.isdir(path):
        return _explain_folder({name: _head_of(path / name) for name in names_in(path)}, label)
    return found.explain(label) if (found := format_of(path)) else None


def explain_listing(names: Iterable[str], label: str) -> str | None:
    """The same for a repository, of whose files we know only the paths."""
    return _explain_folder(dict.fromkeys(names, bytes), label)


def names_in(folder: Path) -> list[str]:
    """The relative paths of its files and folders, but for hidden ones."""
    levels = (folder.glob("/".join(["[!.]*"] * depth)) for depth in range(1, MAX_DEPTH + 1))
    paths = itertools.islice(itertools.chain.from_iterable(levels), MAX_NAMES)
    return [path.relative_to(folder).as_posix() for path in paths]


def _explain_folder(files: Files, label: str) -> str | None:
    if found := _identify(files):
        return f"{label} holds {found.what} ({found.shown_by(files)!r}). {found.remedy}"
    for depth in range(1, MAX_DEPTH):
        folders = _subfolders(files, depth).items()
        if models := {folder: found for folder, inside in folders if (found := _identify(inside))}:
            listed = [f"{folder!r} ({found.what})" for folder, found in models.items()]
            more = f" and {len(listed) - MAX_LISTED} more" if len(listed) > MAX_LISTED else ""
            remedies = {found.remedy for found in models.values()}
            remedy = remedies.pop() if len(remedies) == 1 else "Serve or check each by its own path"
            return f"{label} is a folder of models: {', '.join(listed[:MAX_LISTED])}{more}. {remedy}"
    return _NO_WEIGHTS.explain(label) if _NO_WEIGHTS.shown_by(files) else None


def _identify(files: Files) -> Format | None:
    return next((known for known in FORMATS if known.shown_by(files)), None)


def _subfolders(files: Files, depth: int) -> Mapping[str, Files]:
    folders: dict[str, dict[str, Callable[[], bytes]]] = {}
    for name in sorted(files):
        *parents, rest = name.split("/", depth)
        if len(parents) == depth:
            folders.setdefault("/".join(parents), {})[rest] = files[name]
    return folders


def _head_of(file: Path) -> Callable[[], bytes]:
    @functools.cache
    def read() -> bytes:
        if not (os.path.isfile(file) and os.access(file, os.R_OK)):  # Opening a pipe would wait for ever.
            return b""
        with file.open("rb") as stream:
            return stream.read(HEAD_BYTES)

    return read
