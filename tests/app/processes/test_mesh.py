from types import SimpleNamespace

from app.processes.mesh import ProcessMesh


def test_a_pool_that_has_left_does_not_take_its_successor_with_it():
    mesh = ProcessMesh(SimpleNamespace(index=1), 2)
    leaving, successor = (SimpleNamespace(key="m/1.0#1", name=name) for name in ("old", "new"))
    mesh.pools[successor.key] = successor
    mesh.forget(leaving)
    assert mesh.pools == {successor.key: successor}
    mesh.forget(successor)
    assert mesh.pools == {}
