"""A view of a saved model's folder, without what would send its libraries to the hub.

Given an adapter, they apply it only if peft is installed, stop reporting the base's missing weights, and may
fetch the base that it names. So they are not shown one, and `weights.py` applies it afterwards.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workers.hub import ADAPTER_CONFIG
from workers.hub.options import HubOptions


@contextlib.contextmanager
def local_view(saved: Path, options: HubOptions) -> Iterator[Path]:
    """A temporary folder of links to the model's files, or the folder itself if it needs no change."""
    configs = {}
    for file in saved.rglob("config.json"):
        try:
            config = json.loads(file.read_bytes())
        except (ValueError, OSError):  # The library reports it, if it needs this file.
            continue
        if isinstance(config, dict) and (local := _local_config(config, options)) != config:
            configs[file.relative_to(saved)] = local
    if not configs and not any(saved.rglob(ADAPTER_CONFIG)):
        yield saved
        return
    with tempfile.TemporaryDirectory(prefix="relight-model-") as scratch:
        view = Path(scratch, saved.name)
        for file in saved.absolute().rglob("*"):
            if (file.is_file() or file.is_symlink()) and file.name != ADAPTER_CONFIG:
                name = file.relative_to(saved.absolute())
                (view / name).parent.mkdir(parents=True, exist_ok=True)
                if name in configs:
                    (view / name).write_text(json.dumps(configs[name]))
                else:
                    (view / name).symlink_to(file)
        yield view


def _local_config(config: dict[str, Any], options: HubOptions) -> dict[str, Any]:
    local = {
        name: _local_config(value, options) if isinstance(value, dict) else value
        for name, value in config.items()
        if options.download_kernels or not _names_a_kernel(name, value)
    }
    backbone, is_timms = config.get("backbone"), config.get("use_timm_backbone")
    if isinstance(backbone, str) and not config.get("backbone_config"):
        # To learn what the name means, the library asks the hub, even if the file says that it is timm's.
        if is_timms and (settings := config.get("backbone_kwargs")):
            local["backbone_config"] = {"model_type": "timm_backbone", "backbone": backbone} | settings
        elif is_timms is False and not options.trust_remote_code:
            raise ValueError(
                f"the model's config.json leaves its backbone to {backbone} on the hub; "
                "load the model and save it again, which writes the backbone's settings into that file"
            )
    return local


def _names_a_kernel(name: str, value: Any) -> bool:
    """Flash attention that is not installed is fetched too. Torch's own attention computes the same."""
    return name.lstrip("_") == "attn_implementation" and ("/" in str(value) or "flash" in str(value))
