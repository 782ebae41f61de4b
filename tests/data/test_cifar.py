import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from jcomposer.data import CIFAR10
from jcomposer.data.vision.cifar import read_cifar10
from jcomposer.utils.errors import JComposerError

IMAGES = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(2, 3072)
BATCHES = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]


def binary(labels=(3, 8)):
    return np.column_stack([np.uint8(labels), PLANES]).tobytes()


def pickled(labels=(3, 8), data=PLANES, protocol=None):
    return pickle.dumps({"data": data, "labels": labels}, protocol)


def write(folder, encode, label=None):
    """Writes six batches, each labelled with its number unless `label` is given."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(BATCHES, 1):
        path = folder / (f"{name}.bin" if encode is binary else name)
        path.write_bytes(encode([label or number] * 2))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    return folder


def test_real_binary_archive(shared_data):
    images, labels = read_cifar10(shared_data / "cifar10", train=True)
    assert images.shape == (4000, 32, 32, 3)
    assert np.bincount(labels).tolist() == [400] * 10
    np.testing.assert_allclose(images.mean((0, 1, 2)) / 255, [0.4937, 0.4834, 0.4476], atol=1e-4)


def test_real_pickles_agree_with_the_binary_files(shared_data):
    def examples(name):
        images, labels = read_cifar10(shared_data / "cifar10" / name, train=False)
        return {(image.tobytes(), label) for image, label in zip(images, labels, strict=True)}

    tiny, subset = examples("cifar-10-python-tiny.tar.gz"), examples("cifar-10-binary-subset.tar.gz")
    assert (len(tiny), len(subset)) == (50, 1000)
    assert tiny < subset


@pytest.mark.parametrize(("encode", "name"), [(binary, "cifar-10-batches-bin"), (pickled, "cifar-10-batches-py")])
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_every_kind_of_datadir(tmp_path, encode, name, kind):
    folder = write(tmp_path / "mes données" / name, encode)
    archive = Path(shutil.make_archive(tmp_path / "packed" / "CIFAR-10", kind, folder.parent))
    for datadir in folder, folder.parent, archive, archive.parent:
        images, labels = read_cifar10(datadir, train=True)
        np.testing.assert_array_equal(images, np.tile(IMAGES, (5, 1, 1, 1)), strict=True)
        np.testing.assert_array_equal(labels, np.arange(1, 6, dtype=np.int32).repeat(2), strict=True)
        assert images.flags.c_contiguous
        assert read_cifar10(datadir, train=False)[1].tolist() == [6, 6]
    assert list(archive.parent.iterdir()) == [archive]


def test_unpacked_wins_over_archive_and_binary_over_pickle(tmp_path):
    datadir = tmp_path / "data"
    for label, (encode, name) in enumerate([(pickled, "cifar-10-python"), (binary, "cifar10_binary")], 1):
        shutil.make_archive(datadir / name, "tar", write(tmp_path / name, encode, label))
        assert read_cifar10(datadir, train=False)[1][0] == label
    for label, (encode, name) in enumerate([(pickled, "cifar-10-batches-py"), (binary, "cifar10/raw")], 3):
        write(datadir / name, encode, label)
        assert read_cifar10(datadir, train=False)[1][0] == label


def test_unrelated_folders_and_archives_are_not_opened(tmp_path):
    write(tmp_path / "projects" / "cifar-10-batches-bin", binary)
    (tmp_path / "cifar-100-python.tar.gz").write_bytes(b"not an archive")
    with pytest.raises(JComposerError, match="Found no CIFAR-10"):
        read_cifar10(tmp_path, train=True)


def test_missing_batch(tmp_path):
    (write(tmp_path, binary) / "data_batch_3.bin").unlink()
    with pytest.raises(JComposerError, match=r"lacks data_batch_3\.bin"):
        read_cifar10(tmp_path, train=True)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("labels", [np.array([3, 8], ">i4"), list(np.array([3, 8]))])
def test_batches_pickled_again_by_python_3(tmp_path, protocol, labels):
    (tmp_path / "test_batch").write_bytes(pickled(labels, np.asfortranarray(PLANES), protocol))
    images, labels = read_cifar10(tmp_path, train=False)
    np.testing.assert_array_equal(images, IMAGES)
    assert labels.tolist() == [3, 8]


def test_pickles_run_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "test_batch").write_bytes(pickled(Touch()))
    with pytest.raises(JComposerError, match="test_batch is not a CIFAR-10 batch"):
        read_cifar10(tmp_path, train=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("test_batch.bin", b"", "cut short"),
        ("test_batch.bin", binary()[:-1], "cut short"),
        ("test_batch.bin", binary([3, 10]), "label 10"),
        ("test_batch", b"", "not a pickle"),
        ("test_batch", pickled()[:-100], "cut short"),
        ("test_batch", pickled([3, -1]), "label -1"),
        ("test_batch", pickled([3, 2**32]), "label 4294967296"),
        ("test_batch", pickled([3]), "2 images but 1 labels"),
        ("test_batch", pickled(np.array([3, 8], object)), "not a CIFAR-10 batch"),
        ("test_batch", pickled(["cat", "ship"]), "not a CIFAR-10 batch"),
        ("test_batch", pickled([3, [8]]), "not a CIFAR-10 batch"),
        ("test_batch", pickled(data=PLANES / 255), "not a CIFAR-10 batch"),
        ("test_batch", pickled(data=IMAGES), "not a CIFAR-10 batch"),
        ("test_batch", pickle.dumps({"data": PLANES}), "not a CIFAR-10 batch"),
        ("test_batch", pickle.dumps([1, 2]), "not a CIFAR-10 batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_batches_are_named(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JComposerError, match=f"{name} .*{problem}"):
        read_cifar10(tmp_path, train=False)


@pytest.mark.parametrize("kind", ["zip", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_damaged_archives_are_named(tmp_path, kind, damage):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "test_batch.bin").write_bytes(binary())
    archive = Path(shutil.make_archive(tmp_path / "cifar10", kind, tmp_path / "source"))
    raw = bytearray(archive.read_bytes())
    raw[len(raw) // 2] ^= 1
    archive.write_bytes(raw[: len(raw) // 2] if damage == "cut" else raw)
    with pytest.raises(JComposerError, match=f"{archive.name} is (damaged|not a whole)"):
        read_cifar10(tmp_path, train=False)


def test_val_fraction_holds_out_the_last_training_images_and_leaves_the_test_set_alone(tmp_path):
    write(tmp_path, binary)

    def labels(train, **settings):
        return CIFAR10(tmp_path, val_fraction=0.2, **settings).read(train).known()["label"].tolist()

    assert (labels(True), labels(False)) == ([1, 1, 2, 2, 3, 3, 4, 4], [5, 5])
    assert (labels(False, split="test"), labels(False, limit=1)) == ([6, 6], [5])
    with pytest.raises(JComposerError, match="splits the 10 images so that one part is empty"):
        CIFAR10(tmp_path, val_fraction=0.01).read(True)


def test_evaluating_on_images_that_are_trained_on_is_refused(tmp_path, recwarn):
    held_out = CIFAR10(write(tmp_path, binary), val_fraction=0.2)
    held_out.read(True).check_held_out(held_out.read(False))
    CIFAR10(tmp_path).read(True).check_held_out(CIFAR10(tmp_path).read(False))
    assert not recwarn
    with pytest.raises(JComposerError, match="also trained on"):
        CIFAR10(tmp_path).read(True).check_held_out(held_out.read(False))
    held_out.read(True).check_held_out(CIFAR10(tmp_path).read(False))
    assert "reads the test set" in str(recwarn.pop().message)


def test_alternate_flips_show_each_image_both_ways_in_two_epochs_and_never_in_evaluation(tmp_path):
    data, rows = CIFAR10(write(tmp_path, binary), flip="alternate"), np.array([1, 0])
    training, evaluation = (data.source(0, training=training) for training in (True, False))
    first, second, third = (training.take(rows, epoch)["image"] for epoch in range(3))
    np.testing.assert_array_equal(first, [IMAGES[1, :, ::-1], IMAGES[0]])
    np.testing.assert_array_equal(second, first[:, :, ::-1])
    np.testing.assert_array_equal(third, first)
    np.testing.assert_array_equal(evaluation.take(rows, 0)["image"], IMAGES[rows])
    assert not training.prepare.flip
