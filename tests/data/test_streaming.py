import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jcomposer
from jcomposer import JComposerError
from jcomposer.data import ImageFolder, Streaming
from jcomposer.data.io.bounded_cache import BoundedCache
from jcomposer.utils.errors import JComposerWarning
from tests.data.mds.write import every_type, point
from tests.data.shards import FIXTURES, epoch, upload, write_shards
from tests.stores import Server, s3_bucket, s3_server  # noqa: F401
from tests.support import StopAt, assert_close, finish, losses, python, tiny

POINTS = {"x": "ndarray:float32", "y": "int"}


def points(folder="set", count=200, per_shard=10, **settings):
    return write_shards(folder, POINTS, map(point, range(count)), per_shard, **settings)


def rows(dataset, **settings):
    return epoch(dataset, "x", **settings)[:, 0].astype(int).tolist()


def cached(folder="cache"):
    return sorted(Path(folder).glob("jcomposer-shards/*.shard"))


def test_the_tests_writer_gives_the_library_s_bytes():
    for file in points(count=4, hashes=["sha1"]).iterdir():
        assert file.read_bytes() == (FIXTURES / "points" / "0" / file.name).read_bytes()


@pytest.mark.parametrize("row", [0, 1])
def test_every_type_of_column_gives_back_what_was_written(row):
    sample, written = Streaming(FIXTURES / "types").samples()[row], every_type(row)
    written["jpeg_array"] = [written["jpeg"]] * 2
    assert sample.keys() == written.keys()
    for kind, value in written.items():
        np.testing.assert_array_equal(np.asarray(sample[kind]), np.asarray(value), kind, strict=True)


@pytest.mark.parametrize("merged", [True, False])
def test_every_compression_and_hash_in_subfolders(merged):
    shutil.copytree(FIXTURES / "points", "set")
    if not merged:
        Path("set/index.json").unlink()
    batch = Streaming(local="set").read(train=True).take(np.arange(24), 0)
    assert batch["x"].tolist() == [point(row)["x"].tolist() for row in range(24)]
    assert batch["y"].tolist() == [0, 1, 2] * 8


def test_pickles_are_refused_by_name_unless_they_are_left_out():
    with pytest.raises(JComposerError, match="The column 'thing' of .*pickles holds pickles"):
        Streaming(FIXTURES / "pickles").read(train=True)
    assert Streaming(FIXTURES / "pickles", columns=["y"]).read(train=True).known() == {"y": [7]}


@pytest.mark.parametrize("part", range(6))
@pytest.mark.parametrize("harm", ["cut", "emptied", "missing", "hash"])
def test_a_damaged_shard_is_named(part, harm):
    (file,) = Path(shutil.copytree(FIXTURES / "points" / str(part), "set")).glob("shard.*")
    if harm == "hash":
        (entry,) = json.loads(Path("set/index.json").read_text())["shards"]
        entry["raw_data"]["hashes"] = dict.fromkeys(entry["hashes"], "00")
        Path("set/index.json").write_text(json.dumps({"shards": [entry]}))
    elif harm == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: -20 if harm == "cut" else 0])
    with pytest.raises(JComposerError, match=file.name):
        Streaming("set", "cache").read(train=True).known()
    assert not cached()


def test_no_changed_byte_gives_any_other_error():
    file = points(count=2) / "shard.00000.mds"
    for target in (file, file.with_name("index.json")):
        sound = target.read_bytes()
        for place in range(len(sound)):
            target.write_bytes(sound[:place] + bytes([sound[place] ^ 0x11]) + sound[place + 1 :])
            try:
                Streaming("set", columns=["x", "y"]).read(train=True).known()
            except JComposerError as error:
                assert "set" in str(error)
        target.write_bytes(sound)


def test_a_subfolder_that_lacks_its_index_is_not_passed_over():
    points("set/a"), (points("set/b") / "index.json").unlink()
    with pytest.raises(JComposerError, match="b/shard.00000.mds has no valid index.json"):
        Streaming("set").read(train=True)


def test_splits_are_subfolders_or_a_fraction():
    points("set/train", 40), points("set/val", 8), points("set/val_small", 2)
    assert [Streaming("set").read(train).size for train in (True, False)] == [40, 8]
    carved = Streaming("set", val_fraction=0.2)
    assert sorted(rows(carved)) == list(range(32))
    assert rows(carved, training=False) == list(range(32, 40))
    with pytest.warns(JComposerWarning, match="trained on too"):
        Streaming("set").read(True).check_held_out(carved.read(False))


def test_an_epoch_has_each_row_once_from_few_shards_at_a_time():
    dataset = Streaming(points(count=195), shuffled_shards=4, drop_last=False)
    order = rows(dataset)
    assert sorted(order) == list(range(195))
    assert order not in (rows(dataset, seed=1), rows(dataset, epoch=1))
    assert rows(dataset, batch_size=5, batch=13, sample_in_epoch=65) == order[65:]
    shards = np.array(order) // 10
    assert max(len({*shards[:place]} & {*shards[place:]}) for place in range(195)) == 4


def test_reading_starts_before_the_download_ends_and_a_copy_is_fetched_once(s3_bucket):  # noqa: F811
    dataset = Streaming(upload(points(count=400), s3_bucket), "cache", shuffled_shards=2)
    server = s3_server()

    def fetched():
        return [each for each in server.requests if each.startswith("GET") and ".mds?" in each]

    next(dataset.loader(2, 0, training=True).epoch())
    assert len(fetched()) <= 3
    assert rows(dataset) == rows(dataset) == rows(Streaming("set", shuffled_shards=2))
    assert len(fetched()) == len(cached()) == 40


def test_a_shard_that_was_written_again_or_a_damaged_copy_is_fetched_again():
    dataset = Streaming(points(count=8), "cache", shuffle=False)
    assert rows(dataset) == list(range(8))
    cached()[0].write_bytes(b"")
    assert rows(dataset) == list(range(8))
    write_shards("set", POINTS, map(point, range(8, 16)))
    assert rows(dataset) == list(range(8, 16))


@pytest.mark.parametrize("room", [0, 3])
def test_the_cache_keeps_its_limit_and_others_files(room):
    size = (points() / "shard.00000.mds").stat().st_size
    others = [Path("cache", name) for name in ("shard.00000.mds", "index.json", "jcomposer-shards/mine.shard")]
    for file in others:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert rows(Streaming("set", "cache", cache_limit=room * size)) == rows(Streaming("set"))
    assert len(cached()) == room + 1
    assert [file.read_text() for file in others] == ["mine"] * 3


def test_a_mapped_copy_stays_until_it_is_let_go():
    cache, content = BoundedCache(Path("cache"), 2**20), memoryview(bytes(2**20))

    def write(key):
        with cache.entry([key]) as entry:
            return entry.write(content)

    held, first = write(1), cached()
    assert write(2) is content and cached() == first
    del held
    assert write(2) is not content and len(cached()) == 1 and cached() != first


@pytest.mark.long
def test_processes_share_a_small_cache():
    samples = ({"x": np.full(2**15, row), "y": 0} for row in range(96))
    write_shards("set", POINTS, samples, per_shard=8)
    script = """if True:
        from pathlib import Path
        from jcomposer.data import Streaming
        items = Streaming("set", "cache", cache_limit="4MB", shuffled_shards=2).loader(4, 0, training=True).epochs()
        print(sorted(int(x.mean()) for _, item in zip(range(72), items) for x in item.batch["x"]))
    """
    for process in [python("-c", script) for _ in range(3)]:
        assert json.loads(finish(process)) == sorted([*range(96)] * 3)
    assert 0 < sum(file.stat().st_size for file in cached()) <= 4e6


@pytest.mark.parametrize("encoding", ["png", "pil", "bytes"])
def test_pictures_are_cropped_and_named_as_an_image_folder_s_are(encoding):
    samples, random = [], np.random.default_rng(0)
    for row, name in enumerate(["cat"] * 4 + ["dog"] * 4):
        (file := Path("photos", name, f"{row}.png")).parent.mkdir(parents=True, exist_ok=True)
        (image := Image.fromarray(random.integers(256, size=(20 + row, 30, 3), dtype=np.uint8))).save(file)
        samples.append({"photo": file.read_bytes() if encoding == "bytes" else image, "label": name})
    ours = Streaming(write_shards("set", {"photo": encoding, "label": "str"}, samples, 3), crop_size=8, split="train")
    theirs = ImageFolder("photos", crop_size=8, split="train")
    for training in (True, False):
        a, b = (each.source(3, training=training) for each in (ours, theirs))
        assert_close(a.take(np.arange(8), 1), b.take(np.arange(8), 1), 0)
        assert (a.prepare, a.facts) == (b.prepare, b.facts)
        assert ours.conventions(a, training=training) == theirs.conventions(b, training=training)


def test_a_text_is_tokenised_and_other_strings_are_told_of():
    samples = [{"text": text, "id": "a", "label": 1} for text in ("hi", "a long one")]
    dataset = Streaming(write_shards("set", {"text": "str", "id": "str", "label": "int"}, samples), seq_len=4)
    with pytest.warns(JComposerWarning, match=r"\['id'\]"):
        batch = dataset.read(train=True).known()
    assert batch["input_ids"].tolist() == [[*b"hi", 253, 253], [*b"a lo"]]
    assert batch["attention_mask"].sum(1).tolist() == [2, 4]
    alone = Streaming("set", columns=["text"], seq_len=4).read(train=True).known()
    assert Streaming("set", columns=["text"]).for_model(None, masked=False).tokenizer == "bytes"
    with pytest.raises(JComposerError, match="Use the data set lm"):
        Streaming("set", columns=["text"]).for_model(None, masked=True)
    assert alone["input_ids"].tolist() == [[*b"hi", 255, 253], [*b"a lo"]]


@pytest.mark.parametrize(
    ("columns", "cells", "settings", "message"),
    [
        ({"x": "ndarray:int8"}, [np.ones(2), np.ones(3)], {}, r"00000.mds, sample 1: the column 'x' holds int8\[3\]"),
        ({"x": "json"}, [1, 0.5], {}, "sample 1: the column 'x' holds float64"),
        ({"x": "json"}, [1, b"{"], {}, "sample 1: the column 'x' is no valid json"),
        ({"x": "png"}, [Image.new("L", (4, 4)), b"?"], {}, "sample 1 is cut short or not an image. Copy or write"),
        ({"x": "int"}, [1], {"columns": ["xx"]}, "has no column 'xx'. Did you mean 'x'"),
        ({"x": "int"}, [1], {"crop_size": 8}, "crop_size: is for one column of the type jpeg"),
        ({"x": "int"}, [1], {"cache_limit": "lots"}, "cache_limit: "),
        ({"x": "str"}, ["a"], {}, "has no column of numbers or pictures"),
    ],
)
def test_what_cannot_be_batched_is_refused(columns, cells, settings, message):
    write_shards("set", columns, [{"x": cell} for cell in cells])
    with pytest.raises(JComposerError, match=message):
        Streaming("set", **settings).read(train=True).known()


def test_a_set_that_is_sorted_by_class_is_told_of():
    write_shards("set", POINTS, [point(row) | {"y": row // 50} for row in range(100)])
    with pytest.warns(JComposerWarning, match="sorted by label"):
        assert Streaming("set").read(train=True).facts == {"num_classes": 2}


@pytest.mark.long
def test_a_run_resumes_on_another_layout_from_another_place(s3_bucket):  # noqa: F811
    def config(**place):
        return tiny(train_dataset={"streaming": {"shuffled_shards": 2, "num_classes": 3, **place}}, run_name="a")

    whole = jcomposer.train(config(local=points(count=60)) | {"run_name": "whole"})
    jcomposer.train(config(local="set") | {"callbacks": [StopAt(3)], "save_interval": "1ep"})
    moved = config(remote=upload("set", s3_bucket), local="cache", cache_limit="2kb")
    resumed = jcomposer.train(moved | {"parallelism": {"fsdp": 4}})
    assert_close(losses(resumed), losses(whole), 1e-4)


def test_splits_are_found_on_the_web():
    from werkzeug.exceptions import NotFound
    from werkzeug.middleware.shared_data import SharedDataMiddleware

    points("set/train", 16), points("set/val", 4)
    server = Server(SharedDataMiddleware(NotFound(), {"/set": str(Path("set").resolve())}))
    dataset = Streaming(f"{server.url}/set", "cache")
    assert (sorted(rows(dataset)), rows(dataset, training=False)) == ([*range(16)], [*range(4)])
    server.stop()


def test_what_an_operating_system_left_is_passed_over():
    points("set/a", 8), points("set/.trash", 8), Path("set/._shard.00000.mds").write_text("?")
    assert Streaming("set").read(train=True).size == 8
