from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ts._optimize.checks import FLOAT_NOISE, TF32_NOISE, Judge

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
# The manual's allowed errors. A CPU may choose int8.
ALLOWED = {"exact": TF32_NOISE if DEVICE == "cuda" else FLOAT_NOISE, "fast": 0.2 if DEVICE == "cpu" else 0.05}

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


def together(function, inputs):
    with ThreadPoolExecutor(24) as pool:
        return list(pool.map(function, inputs))


def answer(server, model, **request):
    response = server.predict(model, **request)
    assert response.status_code == 200, f"{model} answered {response.status_code}: {response.text}"
    return response


def assert_close(row, found, expected, allowed):
    """Each answer is judged by its own size, and the table shows the worst."""
    pairs = zip(found, expected, strict=True)
    error = max(Judge().distance(*(torch.as_tensor(each).reshape(1, -1) for each in pair)) for pair in pairs)
    row.update(Error=float(error), Allowed=float(allowed))
    assert error <= allowed, f"an answer is off by {error:.2g} of its size"


def assert_in_use(row, report, paths):
    """Falling back gives right answers too, and would hide that a path is broken."""
    dropped = (f"no {path}, since {reason}" for path, reason in report["notInUse"].items())
    row["Notes"] = "; ".join([*report["inUse"], *dropped])
    for path in paths:
        assert path in report["inUse"], f"not using {path}: {report['notInUse'].get(path, 'never tried')}"
