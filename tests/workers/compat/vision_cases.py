"""Archives and requests on which the built-in vision handlers must agree with TorchServe.

`torchserve_answers.json` holds what TorchServe 0.12.0 answered. To record it again:

    python -m tests.workers.compat.vision_cases build STORE
    torchserve --start --model-store STORE --models all --disable-token-auth
    python -m tests.workers.compat.vision_cases record http://127.0.0.1:8080
"""

import base64
import io
import json
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from examples.archiver import archive

MODELS = Path(__file__).with_name("vision_models.py")
ANSWERS = Path(__file__).with_name("torchserve_answers.json")
HANDLERS = {"Classifier": "image_classifier", "Segmenter": "image_segmenter", "Detector": "object_detector"}
LABELS = {str(index): name for index, name in enumerate(["ant", "bee", "cat", "dog", "eel", "fox", "gnu"])}


def picture(width=320, height=240):
    y, x = np.indices((height, width))
    return Image.fromarray(np.stack([x * 3, x * y // 64, y + x // 2], axis=2).astype(np.uint8))


def encoded(image, kind="PNG"):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def cases():
    """name: (path, arguments of the request)"""
    png, tall = encoded(picture()), encoded(picture(90, 200))
    as_text = {"content": base64.b64encode(png), "headers": {"content-type": "text/plain"}}
    tensor = np.linspace(-1, 1, 3 * 32 * 32).reshape(3, 32, 32).tolist()
    return {
        "classify": ("/predictions/Classifier", {"content": png}),
        "classify a small upload": ("/predictions/Classifier", {"files": {"data": ("a.png", tall)}}),
        "classify base64": ("/predictions/Classifier", as_text),
        "classify a tensor": ("/predictions/Classifier", {"json": tensor}),
        "explain": ("/explanations/Classifier", {"content": png}),
        "segment": ("/predictions/Segmenter", {"content": png}),
        "detect": ("/predictions/Detector", {"content": png}),
        "detect in a tall image": ("/predictions/Detector", {"content": tall}),
    }


def answer(client, case):
    path, arguments = cases()[case]
    value = client.post(path, **arguments).raise_for_status().json()
    if case == "explain":  # 150,528 numbers are too many to keep.
        return {"shape": list(np.shape(value)), "sample": np.ravel(value)[::1499].tolist()}
    return value


def build(store):
    with tempfile.TemporaryDirectory() as scratch:
        model, labels = Path(scratch, "model.py"), Path(scratch, "index_to_name.json")
        labels.write_text(json.dumps(LABELS))
        for name, handler in HANDLERS.items():
            # TorchServe wants exactly one class in the model file.
            model.write_text(f"import vision_models\n\nclass Model(vision_models.{name}):\n    pass\n")
            archive(store, name, handler=handler, model_file=model, extra_files=[MODELS, labels])


def record(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        lines = [f"{json.dumps(case)}: {json.dumps(answer(client, case))}" for case in cases()]
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    command, argument = sys.argv[1:]
    build(Path(argument)) if command == "build" else record(argument)
