import graphlib

from tests.test_layers import ROOT, imports_of


def test_the_fast_paths_import_each_other_in_no_cycle():
    graph = {
        file.stem: {name.split(".")[2] for name in imports_of(file) if name.startswith("ts._optimize.")}
        for file in (ROOT / "workers/compat/ts/_optimize").glob("[!_]*.py")
    }
    assert graph["optimizer"] == set()
    graphlib.TopologicalSorter(graph).prepare()


def test_the_pool_imports_neither_the_fast_paths_nor_torchserves_package():
    folders = (ROOT / "workers" / name for name in ("pools", "scaling", "scheduling"))
    names = {name for folder in folders for file in folder.glob("*.py") for name in imports_of(file)}
    assert names and [name for name in names if name.startswith("ts.")] == []
