import gzip
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError
from jcomposer.core.timeline.clock import Clock
from jcomposer.data.medical.brats import BraTS
from jcomposer.data.medical.brats_patches import augment
from tests.support import counting_compiles


def save_pair(name, image, label):
    np.save(f"{name}_x.npy", image.astype(np.float32))
    np.save(f"{name}_y.npy", label[None].astype(np.uint8))


def random_pairs(*shapes, channels=2):
    rng, pairs = np.random.RandomState(0), []
    for index, shape in enumerate(shapes):
        label = rng.randint(3, size=shape)
        pairs.append((rng.randn(channels, *shape) / 2 + label, label))
        save_pair(f"case{index}", *pairs[-1])
    return pairs


def save_nifti(path, voxels, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels.astype(np.float32), np.eye(4) if affine is None else affine).to_filename(path)


def brats(datadir=".", **options):
    return BraTS(datadir, **{"hold_out": False, "patch_size": (4, 4), "cache_dir": "cache"} | options)


def everything(dataset, seed=0, training=False, epoch=0):
    source = dataset.source(seed, training=training)
    return source.take(np.arange(source.size), epoch)


def test_the_held_out_volumes_are_scikit_learn_s_first_fold():
    for index in range(10):
        save_pair(f"case{index}", np.full((4, 1, 2, 2), index), np.ones((1, 2, 2)))
    dataset = BraTS(".", patch_size=(2, 2), augment=False)
    assert everything(dataset)["image"][:, 0, 0, 0].tolist() == [2, 8]
    assert everything(dataset, training=True)["image"][:, 0, 0, 0].tolist() == [0, 1, 3, 4, 5, 6, 7, 9]
    assert dataset.read(True).facts == {"in_channels": 4, "num_classes": 2}


def test_tiles_count_every_voxel_once():
    shapes = [(2, 4, 4), (3, 9, 5), (1, 3, 6)]
    for index, shape in enumerate(shapes):
        numbers = np.arange(np.prod(shape)).reshape(shape)
        save_pair(f"case{index}", numbers[None], numbers)
    tiles = everything(brats())
    for index, shape in enumerate(shapes):
        image, label = (tiles[key][tiles["volume"] == index] for key in ("image", "label"))
        assert sorted(label[label != -100]) == list(range(np.prod(shape)))
        np.testing.assert_array_equal(image[label != -100, 0], label[label != -100])
    assert set(everything(brats(limit=2))["volume"]) == {0, 1}


def test_a_patch_depends_on_the_seed_the_epoch_and_its_number_alone():
    random_pairs((5, 9, 9), (4, 8, 7))
    dataset = brats(patches_per_volume=4, shuffle=False)
    whole = everything(dataset, 3, True, epoch=2)["image"]
    resumed = dataset.loader(2, 3, training=True).epoch(Clock()._replace(epoch=2, sample_in_epoch=4))
    np.testing.assert_array_equal(np.concatenate([item.batch["image"] for item in resumed]), whole[4:])
    others = [everything(dataset, seed, True, epoch)["image"] for seed, epoch in [(4, 2), (3, 1)]]
    assert len({patch.tobytes() for patch in np.concatenate([whole, *others])}) == 24


@pytest.mark.parametrize(("oversampling", "least", "most"), [(0, 0, 10), (0.33, 22, 46), (1, 100, 100)])
def test_oversampling_finds_the_two_largest_objects(oversampling, least, most):
    label, image = np.zeros((20, 30, 30)), np.zeros((1, 20, 30, 30))
    for side, depth in [(3, 2), (2, 9), (1, 15)]:
        label[depth, depth : depth + side, -side:], image[0, depth] = 1, side
    save_pair("case", image, label)
    patches = everything(brats(oversampling=oversampling, patches_per_volume=100, augment=False), training=True)
    sides = patches["image"][:, 0, 0, 0]
    held_whole = (sides > 1) & (patches["label"].sum((1, 2)) == sides**2)
    assert least <= held_whole.sum() <= most
    assert not oversampling or set(sides[held_whole]) == {2, 3}


def test_augmentation_flips_labels_with_their_image_and_changes_about_half_of_the_images():
    label, rng = np.arange(12).reshape(3, 4), np.random.RandomState(0)
    draws = [augment({"image": label[..., None].astype(np.float32), "label": label}, rng) for _ in range(1000)]
    assert np.mean([(x["image"][..., 0] == x["label"]).all() for x in draws]) == pytest.approx(0.85**4, abs=0.04)
    assert np.bincount([x["label"][0, 0] for x in draws])[[0, 3, 8, 11]] == pytest.approx([250] * 4, abs=45)


def scan():
    """In NIfTI's order, with a background around a brain of 4 x 4 x 3 voxels."""
    image, label, rng = np.zeros((7, 6, 5, 4)), np.zeros((7, 6, 5)), np.random.RandomState(0)
    image[1:5, 2:, 1:4], label[1:5, 2:, 1:4] = rng.uniform(100, 900, (4, 4, 3, 4)), rng.randint(4, size=(4, 4, 3))
    return image, label


def old_challenge(image, label, folder="HGG/a/a", joint="_", names=("flair", "t1", "t1ce", "t2")):
    for channel, name in enumerate(names):
        save_nifti(f"{folder}{joint}{name}.nii.gz", image[..., channel])
    save_nifti(f"{folder}{joint}seg.nii.gz", np.where((label == 3) & (joint == "_"), 4, label))
    return brats()


def new_challenge(image, label):
    return old_challenge(image, label, "a/a", "-", ("t2f", "t1n", "t1c", "t2w"))


def decathlon(image, label):
    save_nifti("imagesTr/a.nii.gz", image)
    save_nifti("labelsTr/a.nii", label)
    Path("imagesTr/._a.nii.gz").touch()
    return brats()


def listed_and_mirrored(image, label):
    save_nifti("first.nii", image[::-1, ..., :3], np.array([[-1, 0, 0, 6], *np.eye(4)[1:]]))
    save_nifti("last.nii", np.where(image[..., 3] == 0, np.nan, image[..., 3]))
    save_nifti("atlas.nii", np.where(label == 0, 7, 10 * label) * image.any(-1))
    return brats(None, images=[["first.nii", "last.nii"]], labels=["atlas.nii"], classes=[10, 20, [30, 31]])


@pytest.mark.parametrize("layout", [old_challenge, new_challenge, decathlon, listed_and_mirrored])
def test_every_layout_gives_the_same_normalised_axial_slices(layout):
    image, label = scan()
    dataset, brain = layout(image, label), image[1:5, 2:, 1:4].transpose(2, 1, 0, 3)
    tiles = everything(dataset)
    np.testing.assert_allclose(tiles["image"], (brain - brain.mean((0, 1, 2))) / brain.std((0, 1, 2)), atol=1e-5)
    np.testing.assert_array_equal(tiles["label"], label[1:5, 2:, 1:4].T)
    assert dataset.read(True).facts == {"in_channels": 4, "num_classes": 4}


def test_a_scan_is_converted_once_and_again_when_it_changes(monkeypatch):
    image, label = scan()
    dataset = decathlon(image, label)
    before = dataset.read(True).fingerprint()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "nibabel", None)
        assert dataset.read(True).fingerprint() == before
        with pytest.raises(JComposerError, match=r"pip install 'jcomposer\[medical\]'"):
            brats(cache_dir="other").read(True)
    assert decathlon(image, label % 2).read(True).fingerprint() != before


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: np.save("case0_x.npy", np.array([{}])), r"case0_x.npy is not a complete .npy array"),
        (lambda: cut("case0_x.npy"), r"case0_x.npy is not a complete .npy array"),
        (lambda: Path("case0_y.npy").unlink(), r"case0_x.npy has no labels"),
        (lambda: np.save("case0_y.npy", np.ones((1, 2, 4, 5))), r"case0_y.npy has \(1, 2, 4, 5\)"),
        (lambda: np.save("case0_y.npy", np.full((2, 4, 4), 0.5)), r"case0_y.npy is not a label volume"),
        (lambda: np.save("case1_x.npy", np.ones((3, 2, 4, 4))), r"case1_x.npy has 3 channels"),
        (lambda: np.save("case1_x.npy", np.full((2, 2, 4, 4), np.nan)), r"Slice 0 of .*case1_x.npy"),
    ],
)
def test_damaged_arrays_are_named(damage, message):
    random_pairs((2, 4, 4), (2, 4, 4))
    damage()
    with pytest.raises(JComposerError, match=message):
        everything(brats())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: cut("HGG/a/a_t1.nii.gz"), r"a_t1.nii.gz is damaged or cut short"),
        (lambda: Path("HGG/a/a_t1.nii.gz").write_text("text"), r"a_t1.nii.gz cannot be read as NIfTI"),
        (lambda: Path("HGG/a/a_t2.nii.gz").unlink(), r"has no a_t2.nii.gz"),
        (lambda: Path("HGG/a/a_seg.nii.gz").unlink(), r"a has no \*_seg.nii.gz"),
        (lambda: save_nifti("HGG/a/a_seg.nii.gz", scan()[1], np.diag([-1, 1, 1, 1])), "do not lie on one grid"),
    ],
)
def test_damaged_scans_are_named(damage, message):
    dataset = old_challenge(*scan())
    damage()
    with pytest.raises(JComposerError, match=message):
        dataset.read(True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datadir": None}, "datadir: must be given, or else images and labels"),
        ({"datadir": None, "images": ["a.nii"]}, "labels: must name one file for each"),
        ({"datadir": None, "images": ["a.nii"], "labels": ["b.nii"]}, "There is no file .*a.nii"),
        ({"classes": [1, [1, 2]]}, "classes: .* none twice"),
        ({"classes": [9]}, "All labels are background"),
        ({"hold_out": True}, "cannot split a single volume"),
    ],
)
def test_bad_settings_are_refused(options, message):
    random_pairs((2, 4, 4))
    with pytest.raises(JComposerError, match=message):
        brats(**options).read(True)


@pytest.mark.long
def test_the_unet_recipe_learns_and_its_dice_is_that_of_whole_volumes():
    pairs = random_pairs((3, 4, 4), (6, 4, 4), (2, 4, 4))
    trainer = jcomposer.Trainer(
        "unet",
        model={"unet": {"widths": [4, 4]}},
        train_dataset=brats(patches_per_volume=40),
        val_dataset=brats(split="train"),
        batch_size=4,
        eval_batch_size=4,  # across the volumes' ends, and with a rest that the devices do not divide
        max_duration="2ep",
        eval_interval="2ep",
        save_interval=None,
        optimizer={"adam": {"lr": 0.05}},
        parallelism={"fsdp": 2},
        loggers=[],
    )
    with counting_compiles() as compiled:
        reported = trainer.fit().metrics["metrics/eval/dice"]
    assert compiled.count("_observations") == 2
    volumes = zip(np.split(trainer.predict().argmax(-1), [3, 9]), (label for _, label in pairs), strict=True)
    scores = [2 * np.sum((x == c) & (y == c)) / (np.sum(x == c) + np.sum(y == c)) for x, y in volumes for c in (1, 2)]
    assert reported == pytest.approx(100 * np.mean(scores), rel=1e-12)
    assert reported > 50


def test_names_in_upper_case_and_a_suffix_that_lies():
    expected = everything(dataset := old_challenge(*scan()))
    Path("HGG/a/a_t1.nii.gz").write_bytes(gzip.decompress(Path("HGG/a/a_t1.nii.gz").read_bytes()))
    Path("HGG/a/a_t2.nii.gz").rename("HGG/a/a_t2.nii")
    for path in list(Path("HGG/a").iterdir()):
        path.rename(path.with_name(path.name.upper()))
    np.testing.assert_equal(everything(dataset), expected)


def test_no_array_is_left_out_for_its_letter_case():
    random_pairs((1, 4, 4), (1, 4, 4))
    for side in "xy":
        Path(f"case1_{side}.npy").rename(f"case1_{side.upper()}.NPY")
    assert brats().read(True).size == 2


def test_a_volume_that_is_trained_on_is_not_held_out():
    random_pairs((2, 4, 4), (2, 4, 4))
    brats(hold_out=True).read(True).check_held_out(brats(hold_out=True).read(False))
    with pytest.raises(JComposerError, match=r"case\d_x.npy, which is also trained on"):
        brats().read(True).check_held_out(brats(hold_out=True).read(False))


def test_the_checksum_follows_the_voxels():
    image, label = random_pairs((2, 4, 4), (2, 4, 4))[1]
    before = brats().read(True).checksum()
    save_pair("case1", -image, label)
    assert brats().read(True).checksum() != before
