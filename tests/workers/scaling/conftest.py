import pytest

from tests.support.heavy import HEAVY
from tests.support.server import wait_for


@pytest.fixture
def heavy(deploy):
    def heavy(mb=0, handler=None, **config):
        model = deploy(HEAVY, handler={"mb": mb, **(handler or {})}, **config)
        model.status = lambda: model.describe()["status"]
        model.wait_asleep = lambda: wait_for(
            lambda: model.status() == "SLEEPING" and not model.describe()["workers"],
            "it to sleep",
            timeout=30,
        )
        return model

    return heavy
