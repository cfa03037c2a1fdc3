"""A shadow leaves the server's process, whichever of them has its worker."""

from tests.support.server import ECHO, wait_for


def test_an_idle_shadow_moves_to_a_process_of_its_own(server):
    for version in "1234":  # Each has its worker in the next process.
        server.deploy("quiet", ECHO, version=version)

    def placements(version):
        return [worker["placement"] for worker in server.describe(f"quiet/{version}")["workers"]]

    for version in "234":
        assert placements(version) == ["thread"]
        assert server.admin.put("/traffic/quiet", json={"shadow": version}).status_code == 200
        wait_for(lambda version=version: placements(version) == ["process"], "the shadow to move")
