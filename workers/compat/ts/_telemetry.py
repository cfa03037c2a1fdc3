"""Stop the libraries that we load from reporting usage to their makers."""

import os
import sys

# Each library reads its variable once, as it loads, so these must be set first.
OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime.
    "HF_HUB_DISABLE_TELEMETRY": "1",  # huggingface_hub, hf-xet, transformers, diffusers and their kin.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",  # For a cluster that `serve run` starts.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",  # Also for the pip that an install or a handler starts.
}


def opt_out() -> None:
    """A value that the user has set stays. An empty one, as Compose passes for an unset one, does not."""
    os.environ.update({name: value for name, value in OPT_OUTS.items() if not os.environ.get(name)})
    # OpenVINO and NNCF have no variable. They report through this package, and do without if it is absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
