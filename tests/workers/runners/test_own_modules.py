"""An archive may have modules that are named like ours."""

import pytest

MINE = "ANSWER = 'mine'"
# The package has files named like ours, among them some that a child imports only when it needs them.
PACKAGE = {f"workers/{name}.py": MINE for name in ("__init__", "errors", "messages", "handling", "optimize")}
CALLS = """
    import {module}, relight

    def predict(text: str) -> str:
        import {module} as again
        return relight.model("{inner}").predict(text=again.ANSWER + text)
"""


@pytest.mark.parametrize(
    ("module", "files"),
    [("workers", {"workers.py": MINE}), ("workers.errors", PACKAGE), ("app", {"app.py": MINE})],
    ids=["workers.py", "workers/", "app.py"],
)
def test_a_typed_handler_has_its_own_module_and_can_call_another_model(server, deploy, module, files):
    inner = deploy("def predict(text: str) -> str: return text.upper()")
    model = deploy({"handler.py": CALLS.format(module=module, inner=inner.name), **files})
    assert server.predict(model.name, json="!").text == "MINE!"


def test_an_archive_may_have_its_own_relight(server, deploy):
    source = "import relight\ndef predict(text: str) -> str: return relight.ANSWER"
    model = deploy({"handler.py": source, "relight.py": MINE})
    assert server.predict(model.name, json="").text == "mine"


def test_a_built_in_handler_with_helpers_works_beside_the_archives_workers(deploy):
    source = """
        import workers.optimize
        from ts.torch_handler.base_handler import BaseHandler

        class Handler(BaseHandler):
            def initialize(self, context): pass
            def preprocess(self, rows): return [1 for _ in rows]
            def handle(self, rows, context):
                return [[workers.optimize.ANSWER, n] for n in self.preprocess(rows)]
    """
    model = deploy({"handler.py": source, **PACKAGE}, preprocessWorkers=1, splitFailedBatches=True)
    assert [model.answer() for _ in range(3)] == [["mine", 1]] * 3
    assert model.describe()["handler"]["preprocessWorkers"] == 1


def test_giving_way_imports_neither_torch_nor_pydantic(deploy):
    source = """
        import sys, workers
        def handle(data, context):
            return data and [[name for name in ("torch", "pydantic") if name in sys.modules]]
    """
    assert deploy({"handler.py": source, "workers.py": MINE}).answer() == []
