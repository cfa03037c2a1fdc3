import json
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.data import ImageNetInfo

from examples.archiver import archive, main

REPOSITORY = "timm/resnet18.a1_in1k"


def labels() -> dict[str, str]:
    imagenet = ImageNetInfo()
    return {str(index): imagenet.index_to_description(index) for index in range(imagenet.num_classes())}


def build(store: Path) -> Path:
    """Pack timm's ResNet-18 as resnet18.mar, for the built-in image_classifier."""
    with tempfile.TemporaryDirectory() as scratch:
        weights, names = Path(scratch, "resnet18.pth"), Path(scratch, "index_to_name.json")
        # relight reads safetensors as they are. A state dict lets TorchServe load the archive too.
        torch.save(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), weights)
        names.write_text(json.dumps(labels()))
        return archive(
            store,
            "resnet18",
            model_file=Path(__file__).with_name("model.py"),
            serialized_file=weights,
            extra_files=names,
            handler="image_classifier",
        )


if __name__ == "__main__":
    main(build)
