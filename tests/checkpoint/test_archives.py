import gzip
import io
import json
import random
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from jcomposer import JComposerError
from jcomposer.checkpoint.archives import check_packable, is_archive, pack, unpack

FILES = {"manifest.json": b"{}", "arrays/empty": b"", f"arrays/é{'d' * 120}/0": random.Random(0).randbytes(3000)}
PROGRAMS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "lzma": "lzma", "zst": "zstd", "lz4": "lz4", "lzo": "lzop"}
OUT = Path("out")


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"needs the program {program}")
    return program


@pytest.fixture(params=PROGRAMS)
def suffix(request):
    if request.param == "lzo":
        needs("lzop")
    return request.param


def fleeting(files):
    """Each file lasts only until the next is asked for."""
    for name, content in files.items():
        Path("next").write_bytes(content)
        yield name, Path("next")
        Path("next").unlink()


def packed(name, files=FILES):
    pack(fleeting(files), {name: len(content) for name, content in files.items()}, Path(name))
    return Path(name)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unpacked(archive):
    unpack(Path(archive), OUT)
    return contents(OUT)


def member(name, content=b"", **fields):
    header = tarfile.TarInfo(name)
    for field, value in ({"size": len(content)} | fields).items():
        setattr(header, field, value)
    return header.tobuf() + content + bytes(-len(content) % 512)


def declaring(sizes, version=1):
    return member("jcomposer-archive.json", json.dumps({"format_version": version, "sizes": sizes}).encode())


def tar_of(*members):
    Path("a.tar").write_bytes(b"".join(members) + bytes(1024))
    return Path("a.tar")


def assert_refused(archive, message):
    with pytest.raises(JComposerError, match=message) as refusal:
        unpack(archive, OUT)
    assert str(archive) in str(refusal.value)
    assert not list(OUT.glob("*"))


def test_names():
    assert all(map(is_archive, ["a.tar", "a.TGZ", "ep1.pt.zst", "s3://b/a.tar.lzma", "a.lzo"]))
    assert not any(map(is_archive, ["ep1.pt", "tar", "a.gz/step_1", "a.zip"]))


def test_a_round_trip_goes_by_content_not_by_name(suffix):
    archive = packed(f"a.pt.{suffix.upper()}").rename("renamed.tar")
    assert unpacked(archive) == FILES


def test_any_other_name_gives_a_plain_tar():
    with tarfile.open(packed("ep1.pt"), "r:") as tar:
        assert tar.getnames() == ["jcomposer-archive.json", *FILES]
    assert unpacked("ep1.pt") == FILES


def test_the_standard_programs_read_ours_and_we_theirs(suffix):
    program, theirs = needs(PROGRAMS[suffix]), Path("theirs")
    theirs.mkdir()
    subprocess.run(f"{program} -dc < {packed(f'a.{suffix}')} | {needs('tar')} xf - -C theirs", shell=True, check=True)
    assert contents(theirs).items() > FILES.items()
    subprocess.run(f"tar cf - ./theirs | {program} -c > by_hand", shell=True, check=True)
    assert unpacked("by_hand") == FILES


def test_damage_is_noticed(suffix):
    archive = packed(f"a.{suffix}")
    whole = archive.read_bytes()
    for length in (12, len(whole) // 2, len(whole) - 4, len(whole) - 1):
        archive.write_bytes(whole[:length])
        assert_refused(archive, "garbled or cut short")
    if suffix != "lzma":  # which has no checksum
        archive.write_bytes(whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:])
        assert_refused(archive, "garbled or cut short")


@pytest.mark.parametrize("suffix", ["gz", "zst", "lz4"], indirect=True)
def test_memory_stays_bounded(suffix):
    with Path("big").open("wb") as file:
        file.truncate(size := 32 << 20)
    tracemalloc.start()
    try:
        pack([("big", Path("big"))], {"big": size}, Path(f"a.{suffix}"))
        unpack(Path(f"a.{suffix}"), OUT)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert (OUT / "big").stat().st_size == size


def test_a_missing_compressor_is_named_early(monkeypatch):
    monkeypatch.setitem(sys.modules, "lz4.frame", None)
    monkeypatch.setenv("PATH", "")
    check_packable("a.tar.gz")
    check_packable("a.pt")
    for name, fix in (("a.lz4", r"pip install 'jcomposer\[archives\]'"), ("a.lzo", "apt install lzop")):
        with pytest.raises(JComposerError, match=fix):
            check_packable(name)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"a": 2}, "declared 2 bytes"),
        ({"a": 4}, "declared 4 bytes"),
        ({}, "not in its list of contents"),
        ({"a": 3, "b": 1}, "'b' .* is missing"),
        ({"../a": 3}, "not a plain path"),
    ],
)
def test_a_failed_pack_leaves_the_earlier_archive(sizes, message):
    earlier = packed("saved/a.tgz").read_bytes()
    with pytest.raises(JComposerError, match=message):
        pack(fleeting({"a": b"abc"}), sizes, Path("saved/a.tgz"))
    assert contents(Path("saved")) == {"a.tgz": earlier}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk(suffix):
    Path(f".a.{suffix}.partial").symlink_to("/dev/full")
    with pytest.raises(JComposerError, match=f"Cannot pack a.{suffix}"):
        packed(f"a.{suffix}", {"a": random.Random(0).randbytes(200_000)})
    assert not list(Path().glob(f"*.{suffix}*"))


def test_a_folder_that_was_packed_on_a_mac():
    folder = member("./runs/step_1", type=tarfile.DIRTYPE, pax_headers={"SCHILY.xattr.com.apple.a": "b\nc=d"})
    litter = [member(name, b"litter") for name in ("._runs", "./runs/.DS_Store", "./runs/step_1/._manifest.json")]
    files = [member(f"./runs/step_1/{name}", content) for name, content in FILES.items()]
    assert unpacked(tar_of(folder, *litter, *files)) == FILES


def test_only_an_archive_made_by_hand_loses_its_top_folder():
    assert unpacked(packed("a.tar", {"arrays/0": b"a"})) == {"arrays/0": b"a"}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("../escaped", {}, "not a plain path"),
        ("b/../../escaped", {}, "not a plain path"),
        ("{cwd}/escaped", {}, "not a plain path"),
        ("b", {"pax_headers": {"path": "../escaped"}}, "not a plain path"),
        ("b/" * 40 + "c", {}, "not a plain path"),
        ("b", {"type": tarfile.SYMTYPE, "linkname": ".."}, "a link"),
        ("b", {"type": tarfile.LNKTYPE, "linkname": "a"}, "a link"),
        ("b", {"type": tarfile.CHRTYPE}, "a device"),
        ("b", {"type": tarfile.GNUTYPE_SPARSE}, "sparse"),
        ("b", {"pax_headers": {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}}, "sparse"),
        ("b", {"pax_headers": {"comment": "x" * 2**20}}, "garbled"),
        ("b", {"pax_headers": {"size": "-1"}}, "damaged"),
        ("./a", {}, "collides|does not declare"),
        ("a/b", {}, "collides"),
        (".", {}, "collides"),
    ],
)
def test_only_plain_files_inside_the_folder_are_written(declared, name, fields, message):
    name = name.format(cwd=Path.cwd())
    declaration = [declaring({"a": 0, name: 0})] if declared else []
    assert_refused(tar_of(*declaration, member("a"), member(name, **fields)), message)
    assert not Path("escaped").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([declaring({"a": 1}), member("a", size=1 << 40)], "does not declare"),
        ([declaring({"a": 1}), member("a", b"a"), member("b")], "does not declare"),
        ([declaring({"a": 1, "b": 1}), member("a", b"a")], "cut short"),
        ([declaring({"a": 0}), member("a"), bytes(1024), member("b")], "garbled"),
        ([member("a"), b"x" * 512, member("b")], "garbled"),
        ([declaring({"a": 1 << 62, "b": -(1 << 62)})], "damaged"),
        ([declaring(["a"])], "damaged"),
        ([declaring({}, version=2)], "Upgrade"),
        ([member("jcomposer-archive.json", size=1 << 30)], "list of contents"),
        ([member("./composer_states.pt")], "Composer's"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_must_be_what_it_declares(members, message):
    assert_refused(tar_of(*members), message)


def test_free_space_is_checked_before_writing(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_refused(tar_of(declaring({"a": 600, "b": 600})), "needs 1,200 bytes, and out has 1,000")
    assert_refused(tar_of(member("a", b"a"), member("b", size=5000)), "needs 5,000 bytes")


def test_other_files_are_told_apart():
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as file:
        file.writestr("data.pkl", "")
    Path("a.pt.gz").write_bytes(gzip.compress(zipped.getvalue()))
    Path("page.tar").write_text("<html>Not found</html>")
    assert_refused(Path("a.pt.gz"), "Composer's")
    assert_refused(Path("page.tar"), "not a tar")
    assert_refused(Path("missing.tar"), "No such file")


def test_what_is_in_the_folder_stays():
    OUT.mkdir()
    (OUT / "manifest.json").write_bytes(b"mine")
    with pytest.raises(JComposerError, match="already holds"):
        unpack(packed("a.tar"), OUT)
    assert contents(OUT) == {"manifest.json": b"mine"}
