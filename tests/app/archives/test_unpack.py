import io
import os
import stat
import tarfile
import tracemalloc
import zipfile
import zlib

import pytest

from app.archives.unpack import Limits, content_root, unpack
from workers.errors import InvalidModel

ROOMY = Limits(max_bytes=10**7, max_entries=100)


class Link(str):
    pass


def write_zip(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFLNK if isinstance(content, Link) else stat.S_IFREG) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return path


def write_tar(path, entries, *special):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Link):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for member in special:
            archive.addfile(member)
    return path


def member(name, **fields):
    info = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(info, key, value)
    return info


@pytest.fixture(params=[write_zip, write_tar])
def pack(request, tmp_path):
    return lambda entries: request.param(tmp_path / "a.mar", entries)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_files_folders_and_links_within_the_archive_come_out(pack, out):
    unpack(pack({"a/b.txt": b"b", "c\\d.txt": b"d", "e/link": Link("../a/b.txt")}), out, ROOMY)
    assert [(out / name).read_text() for name in ("a/b.txt", "c/d.txt", "e/link")] == ["b", "d", "b"]


@pytest.mark.parametrize(
    "entries",
    [
        {"../escaped": b"x"},
        {"a/../../escaped": b"x"},
        {"..\\escaped": b"x"},
        {"link": Link("..")},
        {"link": Link(".."), "link/escaped": b"x"},
        {"here": Link("."), "up": Link("here/..")},
        {"here": Link("."), "here/up": Link("..")},
    ],
)
def test_nothing_leaves_the_folder(pack, out, entries):
    with pytest.raises(InvalidModel, match=r"outside the archive|is a link and also"):
        unpack(pack(entries), out, ROOMY)
    assert sorted(path.name for path in out.parent.iterdir()) == ["a.mar", "out"]


def test_an_absolute_path_is_refused(pack, out):
    with pytest.raises(InvalidModel, match="outside the archive"):
        unpack(pack({str(out.parent / "escaped"): b"x"}), out, ROOMY)
    assert not (out.parent / "escaped").exists()


def test_a_hard_link_stays_inside_and_a_pipe_is_refused(tmp_path, out):
    archive = tmp_path / "a.tar.gz"
    unpack(write_tar(archive, {"a": b"1"}, member("b", type=tarfile.LNKTYPE, linkname="a")), out, ROOMY)
    assert (out / "b").read_text() == "1"
    with pytest.raises(InvalidModel, match="outside the archive"):
        unpack(write_tar(archive, {}, member("c", type=tarfile.LNKTYPE, linkname="../a.tar.gz")), out, ROOMY)
    with pytest.raises(InvalidModel, match="device or a pipe"):
        unpack(write_tar(archive, {}, member("d", type=tarfile.FIFOTYPE)), out, ROOMY)


def test_size_and_entries_are_limited(pack, out):
    with pytest.raises(InvalidModel, match=r"more than 100000 bytes \(max_archive_size\)"):
        unpack(pack({"a": bytes(60_000), "b": bytes(60_000)}), out, Limits(100_000, 10))
    with pytest.raises(InvalidModel, match=r"more than 2 entries \(max_archive_entries\)"):
        unpack(pack(dict.fromkeys("abc", b"")), out, Limits(100_000, 2))


def test_a_huge_tar_header_is_not_read_into_memory(tmp_path, out):
    huge = member("a", pax_headers={"comment": "x" * 2**21})
    with pytest.raises(InvalidModel, match="tar header claims"):
        unpack(write_tar(tmp_path / "a.tar.gz", {}, huge), out, ROOMY)


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:9000] + b"!!" + data[9002:]])
def test_damage_is_noticed(pack, out, damage):
    archive = pack({"weights": os.urandom(50_000)})
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InvalidModel, match=r"a\.mar: it is damaged or cut short"):
        unpack(archive, out, ROOMY)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"<html>", "neither a zip nor a tar"), (b"<!DOCTYPE html>", "a web page")],
)
def test_what_is_not_an_archive_is_named(tmp_path, out, content, cause):
    (tmp_path / "a.mar").write_bytes(content)
    with pytest.raises(InvalidModel, match=cause):
        unpack(tmp_path / "a.mar", out, ROOMY)


def test_the_root_is_the_one_subfolder_whatever_a_mac_adds(pack, out):
    unpack(pack({"m/MAR-INF/x": b"", "__MACOSX/m/x": b"", "._m": b""}), out, ROOMY)
    assert content_root(out, "MAR-INF") == out / "m"
    assert content_root(out / "m", "MAR-INF") == out / "m"


def test_a_utf8_name_without_its_flag_reads_as_utf8(tmp_path, out):
    archive = write_zip(tmp_path / "a.mar", {"cafXX": b"1"})
    archive.write_bytes(archive.read_bytes().replace(b"cafXX", "café".encode()))
    unpack(archive, out, ROOMY)
    assert (out / "café").exists()


def peak_while_refused(archive, out, told, limits=ROOMY):
    tracemalloc.start()
    try:
        with pytest.raises(InvalidModel, match=told):
            unpack(archive, out, limits)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_compression_is_expanded_a_piece_at_a_time_and_checked(tmp_path, out, method):
    def write(content):
        with zipfile.ZipFile(tmp_path / "a.mar", "w", method) as archive:
            archive.writestr("empty", b"")
            archive.writestr("weights", content)
        return tmp_path / "a.mar"

    content = bytes(range(256)) * 5000
    unpack(archive := write(content), out, ROOMY)
    assert (out / "weights").read_bytes() == content
    checksum = zlib.crc32(content).to_bytes(4, "little")
    archive.write_bytes(archive.read_bytes().replace(checksum, b"oops"))
    peak_while_refused(archive, out, "damaged")
    assert peak_while_refused(write(bytes(2**25)), out, "max_archive_size") < 2**24


def test_a_tars_headers_are_not_kept(tmp_path, out):
    entries = [member(f"f{n}", pax_headers={"comment": "x" * 500_000}) for n in range(101)]
    assert peak_while_refused(write_tar(tmp_path / "a.tar.gz", {}, *entries), out, "entries") < 2**24


def test_a_tars_map_of_holes_is_limited(tmp_path, out):
    holes = b"10000000\n" + b"1\n" * 10**7
    entry = member("a", size=len(holes), pax_headers={"GNU.sparse.major": "1", "GNU.sparse.minor": "0"})
    (tmp_path / "a.tar").write_bytes(entry.tobuf() + holes)
    with pytest.raises(InvalidModel, match="headers of a tar entry"):
        unpack(tmp_path / "a.tar", out, ROOMY)


def test_the_targets_of_links_are_limited_together(pack, out):
    archive = pack({f"link{n}": Link("x" * 500_000) for n in range(50)})
    assert peak_while_refused(archive, out, "links are too long") < 2**24
