import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from jcomposer.data.vision.mnist import read_mnist
from jcomposer.utils.errors import JComposerError

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PIXELS = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)


def idx(values):
    values = np.asarray(values, np.uint8)
    return struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape) + values.tobytes()


def write(folder, labels=(7, 0, 9), rename=str, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in (IMAGES, PIXELS), (LABELS, labels):
        (folder / rename(name)).write_bytes(pack(idx(values)))
        (folder / f"._{name}").write_bytes(b"\0\5\26\7")
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")


def assert_reads(datadir):
    images, labels = read_mnist(datadir, train=True)
    np.testing.assert_array_equal(images, PIXELS[..., None], strict=True)
    np.testing.assert_array_equal(labels, np.array([7, 0, 9], np.int32), strict=True)
    assert images.flags.writeable


@pytest.fixture(params=["folder", "zip", "tar", "gztar"])
def packed(request, tmp_path_factory):
    """Gives a folder as it is, or as an archive."""
    base = str(tmp_path_factory.mktemp("packed") / "données 1")
    if request.param == "folder":
        return lambda folder: folder
    return lambda folder: Path(shutil.make_archive(base, request.param, folder))


def test_real_files(shared_data):
    images, labels = read_mnist(shared_data / "mnist", train=True)
    assert images.shape == (60_000, 28, 28, 1)
    assert images.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    assert labels[:5].tolist() == [5, 0, 4, 1, 9]
    images, labels = read_mnist(shared_data / "mnist", train=False)
    assert (len(images), labels[:5].tolist()) == (10_000, [7, 2, 1, 0, 4])


@pytest.mark.parametrize("place", [".", "raw", "MNIST/raw", "mnist"])
def test_known_places(tmp_path, place, packed):
    write(tmp_path / "mes données" / place, pack=gzip.compress)
    assert_reads(packed(tmp_path / "mes données"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("rename", [str, str.upper, "{}.gz".format, lambda name: name.replace("-idx", ".idx")])
def test_spellings(tmp_path, rename, pack):
    write(tmp_path, rename=rename, pack=pack)
    assert_reads(tmp_path)


def test_archive_in_a_folder(tmp_path):
    write(tmp_path / "source")
    shutil.make_archive(tmp_path / "data" / "MNIST", "zip", tmp_path / "source")
    assert_reads(tmp_path / "data")


@pytest.mark.parametrize("parent", [".", "mnist-family"])
def test_mnist_wins_over_a_look_alike(tmp_path, parent, packed):
    write(tmp_path / parent / "FashionMNIST", labels=(1, 1, 1))
    write(tmp_path / parent / "MNIST/raw")
    assert_reads(packed(tmp_path))


def test_look_alike_is_read_only_when_pointed_at(tmp_path, packed):
    write(tmp_path / "FashionMNIST/raw")
    assert_reads(packed(tmp_path / "FashionMNIST"))
    with pytest.raises(JComposerError, match="Found no"):
        read_mnist(tmp_path, train=True)


def test_two_look_alikes_in_an_archive_are_ambiguous(tmp_path):
    write(tmp_path / "source/FashionMNIST")
    write(tmp_path / "source/KMNIST")
    shutil.make_archive(tmp_path / "both", "zip", tmp_path / "source")
    with pytest.raises(JComposerError, match=r"both\.zip holds more than one data set"):
        read_mnist(tmp_path / "both.zip", train=True)


def test_folders_are_never_mixed(tmp_path, packed):
    write(tmp_path / "MNIST/raw")
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(PIXELS))
    with pytest.raises(JComposerError, match=f"lacks {IMAGES}, {LABELS}"):
        read_mnist(packed(tmp_path), train=True)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        (IMAGES, b"", "not an IDX file of images"),
        (IMAGES, idx(PIXELS)[:10], "not an IDX file of images"),
        (LABELS, idx(PIXELS), "not an IDX file of labels"),
        (IMAGES, idx(PIXELS)[:-1], "declares 2,352 bytes of data but holds 2,351"),
        (IMAGES, struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "but holds 0"),
        (IMAGES, idx(PIXELS[:0]), "no examples"),
        (IMAGES, idx(PIXELS[:, :14]), "14 x 28"),
        (IMAGES, gzip.compress(idx(PIXELS))[:-20], "damaged or cut short"),
        (IMAGES, gzip.compress(idx(PIXELS))[:-8] + bytes(8), "damaged or cut short"),
        (LABELS, idx([1, 2]), "has 2 labels"),
        (LABELS, idx([1, 2, 10]), "label 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, name, content, problem):
    write(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JComposerError, match=f"{name} .*{problem}"):
        read_mnist(tmp_path, train=True)


def test_unreadable_file(tmp_path):
    write(tmp_path)
    (tmp_path / LABELS).unlink()
    (tmp_path / LABELS).symlink_to("gone")
    with pytest.raises(JComposerError, match=f"Cannot read .*{LABELS}"):
        read_mnist(tmp_path, train=True)


def test_datadir_that_is_missing_or_a_plain_file(tmp_path):
    write(tmp_path)
    with pytest.raises(JComposerError, match=r"nowhere.*download"):
        read_mnist(tmp_path / "nowhere", train=True)
    with pytest.raises(JComposerError, match="not a whole tar or zip archive"):
        read_mnist(tmp_path / LABELS, train=True)
