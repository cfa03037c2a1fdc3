"""What the examples' build scripts share."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


def archive(store: Path, name: str, **flags: object) -> Path:
    """Run the real torch-model-archiver. `model_file=x` becomes `--model-file=x`; a list joins by commas."""
    store.mkdir(parents=True, exist_ok=True)
    command = [str(Path(sys.executable).with_name("torch-model-archiver")), "--force"]
    # Weights hardly compress, so storing them is quicker both to pack and to load.
    defaults = {"model_name": name, "version": "1.0", "export_path": store, "archive_format": "zip-store"}
    for flag, value in (defaults | flags).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        command.append(f"--{flag.replace('_', '-')}={text}")
    subprocess.run(command, check=True)
    return store / f"{name}.mar"


def archive_hub_model(store: Path, name: str, repository: str, folder: Path) -> Path:
    """A Hugging Face model, with the `handler.py` and `model-config.yaml` in `folder`."""
    from huggingface_hub import snapshot_download

    files = Path(snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    return archive(
        store,
        name,
        serialized_file=files / "model.safetensors",
        extra_files=[*files.glob("*.json"), *files.glob("*.txt")],
        handler=folder / "handler.py",
        config_file=folder / "model-config.yaml",
    )


def main(build: Callable[[Path], Path]) -> None:
    parser = argparse.ArgumentParser(description=build.__doc__)
    parser.add_argument("store", type=Path, help="the folder to write the archive into")
    print(build(parser.parse_args().store))
