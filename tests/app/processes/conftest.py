import pytest

from tests.support.several import Several


@pytest.fixture(scope="module")
def server():
    with Several() as running:
        yield running


@pytest.fixture
def lines(server):
    with server.lines() as lines:
        yield lines
