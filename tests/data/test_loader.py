import itertools

import grain
import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jcomposer
from jcomposer import JComposerError
from jcomposer.core.timeline.clock import Clock
from jcomposer.data import Examples
from jcomposer.data.datasets import as_dataset
from jcomposer.data.vision.images import ImagePipeline
from tests.support import points, tiny

RECORDS = grain.MapDataset.source(list(zip(*points().values(), strict=True)))


def rows(items, count):
    return [item.batch["id"].tolist() for item in itertools.islice(items, count)]


def numbered(size, **settings):
    return Examples({"id": np.arange(size)}, **settings)


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 2**32 - 1))
def test_the_order_depends_on_seed_and_position_alone(size, batch_size, seed):
    def loader(batch_size):
        return numbered(size, drop_last=False).loader(batch_size, seed, training=True)

    batches = [item.batch["id"].tolist() for item in loader(batch_size).epoch(Clock(epoch=3))]
    order = [row for batch in batches for row in batch]
    assert sorted(order) == list(range(size))
    assert order == [batch[0] for batch in rows(loader(1).epoch(Clock(epoch=3)), size)]
    assert (
        rows(loader(batch_size).epoch(Clock(3, 1, sample_in_epoch=len(batches[0]))), size)[: len(batches) - 1]
        == batches[1:]
    )


def test_epochs_and_seeds_shuffle_anew_and_evaluation_keeps_the_order():
    first, second = rows(numbered(20).loader(20, 0, training=True).epochs(), 2)
    assert first != second != rows(numbered(20).loader(20, 1, training=True).epochs(), 1)[0]
    assert rows(numbered(9, limit=5).loader(2, 0, training=False).epoch(), 9) == [[0, 1], [2, 3], [4]]


def test_records_come_in_the_arrays_order_and_none_before_the_position_is_read():
    read = []
    records = grain.MapDataset.range(12).map(lambda row: read.append(row) or {"id": row})
    loader = Examples(records).loader(4, 5, training=True)
    batches = rows(loader.epoch(Clock(epoch=1, sample_in_epoch=8)), 9)
    assert batches == rows(numbered(12).loader(4, 5, training=True).epoch(Clock(epoch=1, sample_in_epoch=8)), 9)
    assert sorted(read) == sorted(batches[0])


def test_a_stream_asks_for_its_length_when_progress_is_needed():
    stream = grain.MapDataset.source(
        [{"x": x, "y": y} for x, y in zip(*points().values(), strict=True)]
    ).to_iter_dataset()
    config = tiny(model={"mlp": {"num_classes": 3}}, schedulers="linear")
    with pytest.raises(JComposerError, match="a stream's limit"):
        jcomposer.train(config, train_dataset=stream)
    assert jcomposer.train(config, train_dataset=Examples(stream, limit=40)).metrics["lr"] == pytest.approx(0.01)
    with pytest.raises(JComposerError, match="ended after 40"):
        jcomposer.train(config, train_dataset=Examples(stream, limit=48))


def test_a_limit_takes_the_same_examples_of_a_shuffled_set_in_every_epoch():
    records = grain.MapDataset.range(32).shuffle(1).map(lambda row: {"id": row})
    first, second = rows(Examples(records, limit=16).loader(16, 0, training=True).epochs(), 2)
    assert sorted(first) == sorted(second)


def test_a_split_of_a_shuffled_set_is_refused_unless_it_is_fixed():
    records = grain.MapDataset.range(32).shuffle(1).map(lambda row: {"id": row})
    with pytest.raises(JComposerError, match="wrap_around=True"):
        Examples(records[:16].map(dict)).loader(16, 0, training=True)
    fixed = records.slice(slice(24), wrap_around=True)[:16]
    first, second = rows(Examples(fixed).loader(16, 0, training=True).epochs(), 2)
    assert sorted(first) == sorted(second)


def test_random_transforms_draw_anew_under_a_limit():
    records = grain.MapDataset.range(32).random_map(lambda row, rng: {"id": rng.integers(10**6)}, seed=0)
    first, second = rows(Examples(records, limit=16).loader(16, 0, training=True).epochs(), 2)
    assert not set(first) & set(second)


def with_label(value):
    data = points()
    data["y"][17] = value
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_label(3), "Row 17 has 3 as a label in 'y', but the model has 3 classes"),
        (with_label(-1), "Row 17 has -1"),
        (with_label(2**40), "would wrap"),
        (grain.MapDataset.source(list(zip(*with_label(3).values(), strict=True))), "Row 17 has 3"),
        (points() | {"y": np.linspace(0, 1, 40)}, "task: regression"),
        (points() | {"y": points()["x"][:, :3]}, "is not a probability distribution"),
        (points() | {"y": np.zeros(39, int)}, "'x': 40, 'y': 39"),
        (points() | {"y": np.array(["cat"] * 40)}, "array of numbers"),
        (points(0), "empty"),
        (points(7), "7 examples, too few for one batch of 8"),
        (grain.MapDataset.range(64).batch(8), "is batched"),
        (iter([]), "cannot be resumed"),
        (points() | {"x": np.ma.masked_less(points()["x"], 0)}, "masked values"),
        (points() | {"x": [[[1.0], [1.0, 2.0]]] * 40}, "differ in length"),
        (points() | {"x": np.zeros((40, 5))}, r"train_dataset: does not fit the model.*x: float32\[8,5\]"),
        (RECORDS.repeat(), "repeats for ever"),
        (RECORDS.repeat()[1::8], "repeats for ever"),
        (Examples(RECORDS.to_iter_dataset(), shuffle=True), "cannot reorder a stream"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(JComposerError, match=message):
        jcomposer.train(tiny(model={"mlp": {"in_features": 6, "num_classes": 3}}, train_dataset=data))


def test_images_are_shifted_and_flipped_one_by_one_in_training_only():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    pipeline, batch = ImagePipeline(white=1, shift=1, flip=True), {"image": np.stack([image] * 300)}
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    expected = np.unique(windows + [window[:, ::-1] for window in windows], axis=0)
    np.testing.assert_array_equal(np.unique(pipeline(batch, jax.random.key(0))["image"], axis=0), expected)
    np.testing.assert_array_equal(pipeline(batch, None)["image"], batch["image"])


def test_cifar_travels_as_bytes_and_arrives_normalised(shared_data):
    loader = as_dataset({"cifar10": {"datadir": shared_data / "cifar10"}}).loader(4000, 0, training=True)
    (item,) = loader.epoch()
    assert item.batch["image"].dtype == np.uint8
    images = np.asarray(loader.source.prepare(item.batch, None)["image"], np.float64)
    np.testing.assert_allclose([images.mean((0, 1, 2)), images.std((0, 1, 2))], [[0] * 3, [1] * 3], atol=0.02)


def test_synthetic_kinds():
    def examples(**settings):
        source = as_dataset({"synthetic": {"shape": [50], "num_samples": 6, **settings}}).read(True)
        return source.take(np.arange(source.size), epoch=0)

    assert examples(data_type="increasing", sample_pool_size=4)["image"][:, 0].tolist() == [0, 1, 2, 3, 0, 1]
    separable = examples(data_type="separable", one_hot=True)
    np.testing.assert_array_equal(separable["image"].mean(-1) > 0, separable["label"].argmax(-1))
