"""What the examples' build scripts share."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path


def archive(store: Path, name: str, **flags: object) -> Path:
    """Run the real torch-model-archiver. `model_file=x` becomes `--model-file=x`; a list joins by commas."""
    # Weights hardly compress, so storing them is quicker both to pack and to load.
    defaults = {"model_name": name, "version": "1.0", "archive_format": "zip-store"}
    _run("torch-model-archiver", store, defaults | flags)
    return store / f"{name}.mar"


def archive_workflow(store: Path, name: str, spec: Path, functions: Path) -> Path:
    """Run the real torch-workflow-archiver."""
    _run("torch-workflow-archiver", store, {"workflow_name": name, "spec_file": spec, "handler": functions})
    return store / f"{name}.war"


def download(repository: str) -> Path:
    """The folder with a Hugging Face model's weights, settings and vocabulary."""
    from huggingface_hub import hf_hub_download, list_repo_files

    # snapshot_download lists files by commit, which a mirror of one branch may not answer.
    for name in list_repo_files(repository):
        if name.endswith((".json", ".txt")):
            hf_hub_download(repository, name)
    return Path(hf_hub_download(repository, "model.safetensors")).parent


def archive_hub_model(store: Path, name: str, repository: str, folder: Path) -> Path:
    """A Hugging Face model, with the `handler.py` and `model-config.yaml` in `folder`."""
    files = download(repository)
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


def _run(archiver: str, store: Path, flags: Mapping[str, object]) -> None:
    store.mkdir(parents=True, exist_ok=True)
    command = [str(Path(sys.executable).with_name(archiver)), "--force", f"--export-path={store}"]
    for flag, value in flags.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        command.append(f"--{flag.replace('_', '-')}={text}")
    # The archivers empty $TMPDIR/NAME, whatever it holds, and work there.
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(command, check=True, env=os.environ | {"TMPDIR": scratch})
