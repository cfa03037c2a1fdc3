import sys
import textwrap

import pytest

from ts.torch_handler.unit_tests.test_utils.mock_context import MockContext


@pytest.fixture(autouse=True)
def forget_model_files():
    yield
    sys.modules.pop("model", None)


@pytest.fixture
def load(tmp_path):
    """Initialise a handler on the files in `tmp_path`, as a handler's own test would."""

    def load(handler_class, source=None, weights=None, config=None, **properties):
        if source is not None:
            (tmp_path / "model.py").write_text(
                "import torch\nfrom torch import nn\n" + textwrap.dedent(source)
            )
        context = MockContext(weights, tmp_path, source and "model.py", gpu_id=None)
        context.model_yaml_config = config or {}
        context.system_properties.update(properties)
        handler = handler_class()
        handler.initialize(context)
        return handler, context

    return load
