import dataclasses
import io
import json
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageOps

import jcomposer
from jcomposer import JComposerError
from jcomposer.core.timeline.clock import Clock
from jcomposer.data import ImageFolder, ImageNet
from jcomposer.data.conventions import check_targets
from jcomposer.data.datasets import as_dataset
from jcomposer.data.vision.crops import random_box
from jcomposer.utils.errors import JComposerWarning
from tests.data.pictures import encoded, everything, noise, write, write_set
from tests.support import StopAt, losses, tiny

pytestmark = pytest.mark.filterwarnings("error::jcomposer.utils.errors.JComposerWarning")


@pytest.fixture
def root(tmp_path):
    return write_set(tmp_path / "set")


def paths(dataset, training):
    return set(dataset.source(0, training=training).data.paths())


def single(content, name="a.jpg", kind=ImageFolder, **settings):
    """What evaluation makes of one file."""
    write(Path("one/val/a", name), content)
    return everything(kind("one", **{"resize_size": 16, "crop_size": 16} | settings))["image"][0]


def test_batches_and_one_numbering_for_both_splits(root):
    shutil.rmtree(root / "val" / "bus")
    dataset = as_dataset({"image_folder": {"datadir": str(root), "crop_size": 8}})
    train, val = everything(dataset, training=True), everything(dataset)
    assert (train["image"].shape, train["image"].dtype, train["label"].dtype) == ((12, 8, 8, 3), np.uint8, np.int32)
    assert np.bincount(train["label"]).tolist() == [4, 4, 4]
    assert val["label"].tolist() == everything(ImageFolder(root / "val"))["label"].tolist() == [1, 1, 2, 2]
    source = dataset.source(0, training=False)
    assert source.facts == {"num_classes": 3}
    expected = (val["image"] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(source.prepare(val, None)["image"], expected, atol=1e-5)


def test_evaluation_has_the_pixels_of_transformers(shared_data):
    from transformers.image_transforms import center_crop, get_resize_output_image_size, resize

    folder = shared_data / "imagenet"
    batch = everything(ImageNet(folder, interpolation="bicubic", class_index=folder / "synset_to_index.json"))
    files = sorted(folder.glob("val/*/*"))
    assert len(files) == 40
    for file, pixels in zip(files, batch["image"], strict=True):
        image = np.asarray(Image.open(file).convert("RGB"))
        image = resize(image, get_resize_output_image_size(image, 256, False), Image.Resampling.BICUBIC)
        np.testing.assert_array_equal(pixels, center_crop(image, (224, 224)), str(file))
    assert batch["label"][[0, -1]].tolist() == [1, 945]


@pytest.mark.parametrize(("library", "left"), [(None, 2), ("torchvision", 2), ("transformers", 1)])
def test_a_centre_between_two_pixels(library, left):
    image = noise(19, 16)
    np.testing.assert_array_equal(single(encoded(image), center_crop=library), np.asarray(image)[:, left : left + 16])


def test_crops_depend_on_seed_epoch_and_example_alone(root):
    def pixels(batch_size=12, seed=0, clock=Clock(), share=slice, **settings):  # noqa: B008
        loader = ImageFolder(root, crop_size=8, shuffle=False, **settings).loader(batch_size, seed, training=True)
        return np.concatenate([item.batch["image"] for item in dataclasses.replace(loader, share=share).epoch(clock)])

    first = pixels(num_workers=0)
    np.testing.assert_array_equal(pixels(3, num_workers=3), first)
    np.testing.assert_array_equal(pixels(4, clock=Clock(0, 1, sample_in_epoch=4)), first[4:])
    np.testing.assert_array_equal(pixels(share=lambda rows: slice(6, rows)), first[6:])
    for other in pixels(seed=1), pixels(clock=Clock(epoch=1)):
        assert (other != first).any((1, 2, 3)).all()


def test_boxes_are_distributed_as_torchvision_s():
    rng = Random(0)
    left, top, width, height = np.array([random_box(500, 375, rng) for _ in range(4000)]).T
    assert (left.min(), top.min(), (left + width).max(), (top + height).max()) == (0, 0, 500, 375)
    # Of 20,000 draws of RandomResizedCrop.get_params.
    assert [width.mean(), height.mean(), left.mean(), top.mean()] == pytest.approx(
        [282.5, 270.7, 108.5, 51.9], rel=0.03
    )
    assert random_box(1000, 10, rng) == (493, 0, 13, 10)


def test_reduced_decoding_takes_the_same_crops_and_half_are_mirrored():
    ramps = np.stack([*np.meshgrid(np.linspace(0, 255, 400), np.linspace(0, 255, 304)), np.zeros((304, 400))], -1)
    for index in range(24):
        write(Path(f"big/train/a/{index}.jpg"), encoded(Image.fromarray(ramps.astype(np.uint8)), "JPEG", quality=95))
    reduced, full = (
        everything(ImageFolder("big", crop_size=16, reduced_decoding=choice), training=True)["image"].astype(int)
        for choice in (None, False)
    )
    assert 0 < np.abs(reduced - full).mean() < 2
    assert 5 < (full[:, 0, 0, 0] > full[:, 0, -1, 0]).sum() < 19


@pytest.mark.parametrize(
    ("mode", "form", "name"),
    [
        ("RGB", "PNG", "a.JPEG"),
        ("RGB", "JPEG", "no suffix"),
        ("L", "JPEG", "a.jpg"),
        ("CMYK", "JPEG", "a.jpg"),
        ("P", "GIF", "a.png"),
        ("RGBA", "PNG", "deeper/a.png"),
        ("LA", "PNG", "a.png"),
        ("1", "BMP", "a.bmp"),
    ],
)
def test_every_mode_loads_as_rgb(mode, form, name):
    content = encoded(noise().convert(mode), form)
    np.testing.assert_array_equal(single(content, name), Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(form):
    grey = np.asarray(noise().convert("L"))
    pixels = single(encoded(Image.fromarray(grey.astype(np.uint16) * 257), form))
    np.testing.assert_array_equal(pixels, np.stack([grey] * 3, -1))


@pytest.mark.parametrize("pixel", [np.int32(200), np.int32(2**16), np.int32(-1), np.float32(0.5)])
def test_thirty_two_bits_are_refused_since_their_range_is_unknown(pixel):
    with pytest.raises(JComposerError, match=r"a\.jpg .*no known range"):
        single(encoded(Image.fromarray(np.full((16, 16), pixel)), "TIFF"))


@pytest.mark.parametrize("orientation", range(9))
def test_exif_orientation_turns_all_but_imagenet(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(noise(24, 16), "JPEG", exif=exif)
    stored = Image.open(io.BytesIO(content))
    np.testing.assert_array_equal(single(content, kind=ImageNet), single(encoded(stored)))
    np.testing.assert_array_equal(single(content), single(encoded(ImageOps.exif_transpose(stored))))


@pytest.mark.parametrize(("form", "kept"), [("JPEG", 0), ("JPEG", 0.01), ("JPEG", 0.8), ("PNG", 0.8)])
def test_a_damaged_file_is_an_error_by_path_unless_it_is_skipped_and_counted(root, form, kept):
    sound, content = everything(ImageFolder(root, crop_size=8)), encoded(noise(64, 64), form)
    write(root / "val/car/0 bad.jpg", content[: int(kept * len(content))])
    with pytest.raises(JComposerError, match=r"val/car/0 bad\.jpg .*skip_damaged"):
        everything(ImageFolder(root, crop_size=8, num_workers=2))
    with pytest.warns(JComposerWarning, match=r"Skipped 1 of 7 .*0 bad\.jpg"):
        np.testing.assert_equal(everything(ImageFolder(root, crop_size=8, skip_damaged=True)), sound)


def test_the_fingerprint_follows_the_files_but_not_litter_or_the_place(root):
    def fingerprint(folder=root):
        return ImageFolder(folder).read(True).fingerprint()

    seen = [fingerprint()]
    for name in ("car/.DS_Store", "car/._0.png", "car/Thumbs.db", "__MACOSX/car/0.png", ".ipynb/0.png", "car/0.xml"):
        write(root / "train" / name, b"litter")
    assert fingerprint() == fingerprint(shutil.copytree(root, "moved")) == seen[0]
    file = write(root / "train/car/2a.png", encoded(noise()))
    seen.append(fingerprint())
    file.rename(file.with_name("2b.png"))
    seen.append(fingerprint())
    (root / "train/car/1.png").unlink()
    assert len({*seen, fingerprint()}) == 4


def test_files_that_are_left_out_are_counted(root):
    write(root / "val/car/clip.mov", b"film")
    with pytest.warns(JComposerWarning, match=r"left out: 1, such as .*clip\.mov"):
        assert len(paths(ImageFolder(root), False)) == 6


def test_a_flat_folder_is_split_by_fraction_or_else_warns(root):
    flat = (root / "train").rename(root.parent / "flat")  # one of its classes is called train
    with pytest.warns(JComposerWarning, match="has no val split"):
        assert paths(ImageFolder(flat), False) == (whole := paths(ImageFolder(flat), True))
    dataset = ImageFolder(flat, val_fraction=0.25)
    assert everything(dataset)["label"].tolist() == [0, 1, 2]
    assert paths(dataset, False) == whole - paths(dataset, True)
    assert paths(dataset, False) != paths(dataclasses.replace(dataset, val_seed=1), False)
    dataset.read(True).check_held_out(dataset.read(False))
    with pytest.raises(JComposerError, match="also trained on"):
        ImageFolder(flat).read(True).check_held_out(dataset.read(False))


def test_the_held_out_split_has_several_names_and_the_train_split_can_be_evaluated(root):
    (root / "val").rename(root / "Validation")
    shutil.copytree(root / "train", root / "test")
    assert [len(paths(ImageFolder(root, split=split), False)) for split in (None, "test")] == [6, 12]
    on_train = everything(ImageFolder(root, split="train", limit=3))
    np.testing.assert_equal(on_train, everything(ImageFolder(root, split="test", limit=3)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_index(root, encoding):
    for split in ("train", "val"):
        (root / split / "car").rename(root / split / "cafe\u0301")
    index = {"bus": 7, "caf\xe9": 0, "train": 7, "absent": 9}
    Path("index.json").write_text(json.dumps(index, ensure_ascii=False), encoding)
    for given in (index, "index.json"):
        dataset = as_dataset({"imagenet": {"datadir": root, "class_index": given, "crop_size": 8}})
        assert everything(dataset)["label"].tolist() == [7, 7, 0, 0, 7, 7]
        assert dataset.read(True).facts == {"num_classes": 10}
    with pytest.raises(JComposerError, match="numbers the class 'bus' as 7, but the model was trained with it as 0"):
        check_classes(ImageFolder(root), dataset)


def check_classes(trained, evaluated):
    check_targets(trained.read(True).conventions(training=True), evaluated.read(False).conventions(training=False))


def test_a_class_counts_for_training_without_images_and_for_evaluation_only_with_them(root):
    index = {"bus": 0, "car": 1, "train": 2}
    trained, renumbered = (ImageFolder(root, class_index=index | {"van": number}) for number in (3, 4))
    check_classes(trained, renumbered)
    shutil.copytree(root / "val" / "car", root / "val" / "van")
    with pytest.raises(JComposerError, match="numbers the class 'van' as 4, but the model was trained with it as 3"):
        check_classes(trained, renumbered)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"bus": 0, "car": 1, "trains": 2}', "no number for the class 'train'.*Did you mean 'trains'"),
        ('{"bus": 0, "bus": 1}', "names 'bus' 2 times"),
        ('{"0": "bus"}', "not a class number"),
        ('{"bus": -1}', "not a class number"),
        ('["bus"]', "lists no class"),
        ('{\n"bus": 0,,}', "line 2: is not JSON"),
    ],
)
def test_a_bad_class_index(root, text, message):
    with pytest.raises(JComposerError, match=message):
        ImageFolder(root, class_index=write(Path("index.json"), text.encode())).read(True)


@pytest.mark.parametrize(
    ("change", "train", "message"),
    [
        (lambda root: shutil.rmtree(root / "val"), False, "only images for training.*val_fraction"),
        (lambda root: shutil.rmtree(root / "train"), True, "no train split"),
        (lambda root: shutil.rmtree(root / "train/car"), False, "'car' of .* has no folder in the training split"),
        (lambda root: (root / "train/van").mkdir(), True, "van holds no images"),
        (lambda root: (root / "train/car/up").symlink_to(".."), True, "is a link to a folder that holds it"),
        (lambda root: shutil.copytree(root / "val", root / "valid"), False, "two folders"),
        (shutil.rmtree, True, "does not exist"),
    ],
)
def test_a_bad_layout(root, change, train, message):
    change(root)
    with pytest.raises(JComposerError, match=message):
        ImageFolder(root).read(train)


@pytest.mark.parametrize(
    "setting",
    [
        *({"crop_size": 0}, {"crop_size": 22_400_224}, {"resize_size": 100}, {"crop_pct": 95}),
        *({"mean": [124, 116, 104]}, {"std": [1]}, {"val_fraction": 1}),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_setting(root, setting):
    with pytest.raises(JComposerError, match=f"^{next(iter(setting))}: "):
        ImageFolder(root, **setting).loader(2, 0, training=False)


@pytest.mark.long
def test_a_run_resumes_with_the_same_losses(root):
    dataset = {"imagenet": {"datadir": str(root), "resize_size": 10, "crop_size": 8}}
    config = tiny(train_dataset=dataset, val_dataset=dataset, batch_size=6, save_interval="100ep")
    whole = jcomposer.train(config, run_name="whole", save_interval=None)
    jcomposer.train(config, run_name="parts", callbacks=[StopAt(3)])
    assert losses(jcomposer.train(config, run_name="parts")) == losses(whole)
    assert "metrics/eval/accuracy" in whole.metrics


def test_a_class_index_may_hold_its_numbers_as_text(root):
    index = write(Path("label2id.json"), b'{"bus": "2", "car": "1", "train": "0"}')
    assert ImageFolder(root, class_index=index).read(False).data.labels.tolist() == [2, 2, 1, 1, 0, 0]


def test_the_checksum_follows_every_file_s_content_but_not_the_place(root):
    def checksum(folder=root):
        return ImageFolder(folder).read(True).checksum()

    seen = [checksum()]
    assert checksum(shutil.copytree(root, "moved")) == seen[0]
    for seed in range(2):  # of one size
        write(root / "train/car/1.png", encoded(noise(seed=seed), "BMP"))
        seen.append(checksum())
    assert len(set(seen)) == 3


def test_a_link_to_the_training_folder_is_not_held_out(root):
    shutil.rmtree(root / "val")
    (root / "val").symlink_to("train")
    with pytest.raises(JComposerError, match="also trained on"):
        ImageFolder(root).read(True).check_held_out(ImageFolder(root).read(False))


@pytest.mark.parametrize(("ink", "ground"), [(0, "white"), (255, "black")])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_shape_that_lies_in_alpha_alone_shows(mode, ink, ground):
    image = Image.new("RGBA", (16, 16), (ink,) * 3)
    image.putalpha(noise().convert("1").convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", (16, 16), ground), image).convert("RGB")
    np.testing.assert_array_equal(single(encoded(image.convert(mode))), expected)


def test_an_alpha_of_zero_throughout_is_unused():
    (image := noise()).putalpha(0)
    np.testing.assert_array_equal(single(encoded(image)), noise())
