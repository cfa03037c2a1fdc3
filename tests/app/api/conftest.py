import pytest

pytest.register_assert_rewrite("tests.app.api.support")


@pytest.fixture(scope="module", params=["thread", "process"])
def isolation(request):
    """For a whole module, so that its tests can share models."""
    return request.param


@pytest.fixture(scope="module")
def serve(server, isolation):
    """Serves a model under `isolation`, unless an earlier test has, and returns its name."""

    def serve(name, source, config=None, **options):
        name = f"{name}_{isolation}"
        if server.admin.get(f"/models/{name}").status_code == 404:
            server.deploy(name, source, config={"isolation": isolation, **(config or {})}, **options)
            assert server.describe(name)["workers"][0]["placement"] == isolation
        return name

    return serve
