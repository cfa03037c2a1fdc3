"""`Predictor` on real Ray. Only `test_ray_data.py` runs this, inside its namespaces."""

import textwrap

import numpy as np
import pytest

from tests.support.isolation import require_isolation

HANDLER = """
    import os
    import numpy as np

    def predict(text: str, pixels: np.ndarray, times: int):
        if text == "row 5":
            os._exit(1)
        return {"text": text * times, "shape": pixels.shape}
"""


def test_each_row_gets_its_output_and_a_crash_fails_one(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        require_isolation(patch)
    import ray

    from relight.ray import Predictor

    (handler := tmp_path / "model.py").write_text(textwrap.dedent(HANDLER))
    ray.init(include_dashboard=False)
    try:
        rows = [{"id": n, "text": f"row {n}", "pixels": np.zeros((2, 3))} for n in range(12)]
        scored = ray.data.from_items(rows, override_num_blocks=12).map_batches(
            Predictor,
            fn_constructor_args=[handler],
            fn_constructor_kwargs={"parameters": {"times": 2}},
            batch_size=1,  # One batch then has no output at all, and so no type for it.
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        found = sorted(scored.repartition(1).take_all(), key=lambda row: row["id"])
    finally:
        ray.shutdown()
    crashed = found.pop(5)
    assert crashed["output"] is None and "exited with code 1" in crashed["error"]
    expected = [({"text": f"row {n}" * 2, "shape": [2, 3]}, None) for n in range(12) if n != 5]
    assert [(row["output"], row["error"]) for row in found] == expected


def test_it_takes_the_other_batch_formats_and_names_a_mistake(tmp_path):
    import pandas as pd
    import pyarrow as pa

    from relight.ray import Predictor, RunError

    (handler := tmp_path / "model.py").write_text("def predict(n: int):\n    return n or 'none'")
    predictor = Predictor(handler)
    try:
        assert predictor(pd.DataFrame({"n": [1, 2]}))["output"].to_pylist() == [1, 2]
        with pytest.raises(RunError, match="as_json=True"):
            predictor(pa.table({"n": [0, 1]}))
        with pytest.raises(RunError, match="choose among a, b with `columns`"):
            predictor(pa.table({"a": [1], "b": [2]}))
    finally:
        predictor.close()
    with pytest.raises(RunError, match="does not exist"):
        Predictor(tmp_path / "absent.py")
