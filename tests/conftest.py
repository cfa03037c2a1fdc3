import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.server import Server  # noqa: E402


@pytest.fixture(scope="module")
def server():
    """A server with no models, shared by a module's tests."""
    with Server() as running:
        yield running


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the log of a shared server with the test that failed on it."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Server):
                report.sections.append(("server log", value.log[-8000:]))
    return report
