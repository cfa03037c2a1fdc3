import os

from workers import host


def test_a_memory_file_needs_nothing_that_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(descriptor := host.memory_file(), "r+b", buffering=0) as file:
        file.write(b"noted")
        assert os.pread(descriptor, 5, 0) == b"noted" and not os.get_inheritable(descriptor)
        assert not host.LINUX or "memfd:relight" in os.readlink(f"/proc/self/fd/{descriptor}")
