"""The memory that a model may still take is its container's, and not the host's."""

from types import SimpleNamespace

import pytest

from workers import host


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 9000),
        ({"memory.max": "max", "memory.current": "300"}, 9000),
        ({"memory.max": "1000", "memory.current": "300", "memory.stat": "anon 250\ninactive_file 50"}, 750),
        ({"memory.max": "1000", "memory.current": "1200"}, 0),
        ({"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "300"}, 700),
        ({"memory/memory.limit_in_bytes": str(2**63), "memory/memory.usage_in_bytes": "300"}, 9000),
    ],
)
def test_a_control_groups_limit_applies(tmp_path, monkeypatch, files, available):
    monkeypatch.setattr(host, "LINUX", True)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host.available_memory(tmp_path) == available
