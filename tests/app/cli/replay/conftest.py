import pytest

from tests.app.cli.replay.support import Failed


@pytest.fixture(scope="session")
def failed():
    with Failed() as server:
        server.fail_all()
        yield server
