import dataclasses
import io
import itertools
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import jcomposer
from jcomposer import JComposerError
from jcomposer.config.resolve import with_torch_loader
from jcomposer.core.timeline.clock import Clock
from jcomposer.data import Examples
from jcomposer.data.datasets import as_dataset
from jcomposer.utils.errors import JComposerWarning
from tests.support import StopAt, losses, points, tiny


def draws():
    return np.array([torch.rand(()).item(), np.random.rand(), random.random()], np.float32)


class Plain:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"id": index, "noise": draws()}


class Noisy(Plain, data.Dataset):
    pass


class Doubling(DataLoader):
    def __iter__(self):
        return (batch | {"id": 2 * batch["id"]} for batch in super().__iter__())


class Circling(data.Sampler):
    def __len__(self):
        return sys.maxsize

    def __iter__(self):
        return itertools.cycle(range(10))


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        return ({"id": index, "noise": draws()} for index in torch.randperm(10))


def loader_of(dataset, batch_size=4, seed=0, training=True):
    return with_torch_loader(as_dataset(dataset)).loader(batch_size, seed, training=training)


def ids(dataset, epoch=0, **options):
    return [item.batch["id"].tolist() for item in loader_of(dataset, **options).epoch(Clock(epoch=epoch))]


def test_a_loader_keeps_its_order_its_last_batch_and_its_collate_fn():
    assert ids(DataLoader(Noisy(), 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert ids(DataLoader(Noisy(), 4, sampler=[9, 9, 1, 2, 3], drop_last=True)) == [[9, 9, 1, 2]]
    assert ids(DataLoader(Noisy(), batch_sampler=[[3, 2, 1, 0], [7]])) == [[3, 2, 1, 0], [7]]
    summed = DataLoader(range(8), 4, collate_fn=lambda rows: {"id": torch.tensor(rows).cumsum(0)})
    assert ids(summed) == [[0, 1, 3, 6], [4, 9, 15, 22]]
    second = dataclasses.replace(loader_of(summed), share=lambda rows: slice(2, rows))
    assert [item.batch["id"].tolist() for item in second.epoch()] == [[3, 6], [15, 22]]


def test_a_bare_data_set_has_the_order_of_arrays():
    for training in (True, False):
        assert ids(Noisy(), training=training) == ids({"id": np.arange(10)}, training=training)


@pytest.mark.parametrize(
    "make",
    [
        Plain,
        Noisy,
        NoisyStream,
        lambda: Doubling(Noisy(), 4, shuffle=True),
        lambda: Doubling(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: DataLoader(Noisy(), 4, shuffle=True),
        lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: DataLoader(Noisy(), 4, sampler=data.WeightedRandomSampler([1.0] * 10, 10)),
        lambda: DataLoader(NoisyStream(), 4),
    ],
)
def test_resuming_is_exact_and_draws_follow_seed_and_epoch(make):
    loader = loader_of(make())
    items = list(loader.epoch(Clock(epoch=1)))
    rest = loader_of(make()).epoch(Clock(1, 1, sample_in_epoch=4), items[0].cursor)
    np.testing.assert_equal([item.batch for item in rest], [item.batch for item in items[1:]])
    assert len(np.unique(items[0].batch["noise"])) == 12
    for other in next(loader.epoch()), next(loader_of(make(), seed=1).epoch(Clock(epoch=1))):
        assert (other.batch["noise"] != items[0].batch["noise"]).all()
        assert (other.batch["id"] != items[0].batch["id"]).any()


@pytest.mark.parametrize("dataset", [Plain(), Noisy(), NoisyStream(), Doubling(Noisy(), 4)])
def test_the_user_s_generators_are_left_alone(dataset):
    def after(action):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        action()
        return draws().tolist()

    assert after(lambda: ids(dataset)) == after(lambda: None)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_change_nothing():
    alone, helped = (loader_of(DataLoader(Noisy(), 4, shuffle=True, num_workers=count)) for count in (0, 2))
    np.testing.assert_equal([item.batch for item in helped.epoch()], [item.batch for item in alone.epoch()])


def test_channels_are_moved_only_when_asked_and_nothing_is_cast():
    images = torch.arange(4 * 3 * 5 * 6).reshape(4, 3, 5, 6).to(torch.uint8)
    dataset = TensorDataset(images, torch.ones(4, dtype=torch.bfloat16))
    with pytest.raises(JComposerError, match=r"\(3, 5, 6\).*channels_first=True"):
        loader_of(dataset)
    for given, choice in (dataset, True), (dataset, False), ((images, np.ones(4)), True):
        x, y = next(loader_of(Examples(given, channels_first=choice), training=False).epoch()).batch
        np.testing.assert_array_equal(x, (images.permute(0, 2, 3, 1) if choice else images).numpy(), strict=True)
        assert y.dtype.name == ("bfloat16" if given is dataset else "float64")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (DataLoader(Noisy(), 5), "batch of 5, but batch_size is 4"),
        (DataLoader(Noisy(), batch_sampler=data.BatchSampler(range(10), 5, False)), "batch of 5"),
        (DataLoader(Noisy(), batch_sampler=[[0], [1, 2, 3, 4]]), "batch of 1"),
        (DataLoader(Noisy(), None), "makes no batches"),
        (DataLoader(Noisy(), 4, sampler=data.DistributedSampler(Noisy(), 2, 0)), "Remove the DistributedSampler"),
        (DataLoader(range(8), 4, collate_fn=lambda rows: torch.tensor(rows[1:])), "made 3 rows of 4"),
        (DataLoader([(1.0, "a.jpg")] * 4, 4), "must be an array of numbers"),
        (Examples(DataLoader(Noisy(), 4), shuffle=True), "is the DataLoader's to set"),
        (Examples(Noisy(), channels_first=True), "no array of a batch has four axes"),
    ],
)
def test_what_cannot_work_is_refused(dataset, message):
    with pytest.raises(JComposerError, match=message):
        list(loader_of(dataset).epoch())


@pytest.mark.parametrize("length", [3, 100])
def test_a_stream_that_is_used_up_by_reading_is_refused(length):
    class Spent(data.IterableDataset):
        numbers = iter(range(length))

        def __iter__(self):
            return self.numbers

    with pytest.raises(JComposerError, match="Spent continues where it left off"):
        loader_of(Spent())


def test_a_stream_that_starts_differently_each_time_is_reported():
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().normal(size=(8, 2)))

    with pytest.warns(JComposerWarning, match="cannot be resumed"):
        loader_of(Unseeded())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stream_that_every_worker_repeats_is_refused():
    class Numbers(data.IterableDataset):
        def __init__(self, is_split):
            self.is_split = is_split

        def __iter__(self):
            worker = data.get_worker_info()
            return ({"id": index} for index in (range(worker.id, 8, 2) if self.is_split else range(8)))

    assert ids(DataLoader(Numbers(True), 4, num_workers=2)) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    with pytest.raises(JComposerError, match="Each of the 2 workers gives the same"):
        loader_of(DataLoader(Numbers(False), 4, num_workers=2))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_subclass_is_read_through_its_own_iter(drop_last):
    given = Doubling(Noisy(), 4, drop_last=drop_last)
    assert ids(given) == [batch["id"].tolist() for batch in given]
    assert loader_of(given).plan.batches_per_epoch == len(given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batches: batches[1:], "Changed.__iter__ gives 8 of the 12 examples"),
        (lambda batches: batches * 2, "Changed.__iter__ gives more than the 12 examples"),
        (lambda batches: [torch.cat(batches)], "batch of 12, but batch_size is 4"),
    ],
)
def test_a_subclass_that_belies_its_sizes_is_refused(change, message):
    class Changed(DataLoader):
        def __iter__(self):
            return iter(change(list(super().__iter__())))

    with pytest.raises(JComposerError, match=message):
        list(loader_of(Changed(range(12), 4)).epoch())


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"batch_size": 4, "sampler": itertools.cycle(range(10))},
        lambda: {"batch_size": 4, "sampler": Circling()},
        lambda: {"batch_sampler": ([*rows] for rows in data.BatchSampler(Circling(), 4, False))},
    ],
)
def test_an_endless_sampler_is_a_stream_that_resumes_without_reading_again(settings):
    read = []

    class Watched(Noisy):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    loader, resumed = (loader_of(DataLoader(Watched(), **settings())) for _ in range(2))
    items = list(itertools.islice(loader.epoch(), 3))
    assert loader.source.endless
    assert [item.batch["id"].tolist() for item in items] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]
    read.clear()
    np.testing.assert_equal(next(resumed.epoch(Clock(0, 2, sample_in_epoch=8), items[1].cursor)).batch, items[2].batch)
    assert read[:4] == [8, 9, 0, 1]


def test_a_finite_sampler_without_a_length_has_epochs():
    class Odd(data.Sampler):
        def __iter__(self):
            return iter(range(1, 10, 2))

    assert loader_of(DataLoader(Noisy(), 4, sampler=Odd())).plan.batches_per_epoch == 2


def test_a_data_set_of_a_huge_length_is_not_listed():
    assert next(loader_of(DataLoader(range(2**31 - 1), 4)).epoch()).batch.tolist() == [0, 1, 2, 3]


def test_a_sampler_with_state_of_its_own_gives_pytorch_s_epochs_also_after_a_resume():
    class Shuffling(data.Sampler):
        def __init__(self):
            self.random = random.Random(0)

        def __iter__(self):
            return iter(self.random.sample(range(10), 8))

    theirs, ours, resumed = (DataLoader(Noisy(), 4, sampler=Shuffling()) for _ in range(3))
    expected = [[batch["id"].tolist() for batch in theirs] for _ in range(5)]
    loader = loader_of(ours)
    assert [[item.batch["id"].tolist() for item in loader.epoch(Clock(epoch))] for epoch in range(5)] == expected
    assert ids(resumed, epoch=4) == expected[4]


def test_a_data_set_s_own_getitems_is_used_as_in_pytorch():
    class Batched(data.Dataset):
        def __getitems__(self, indices):
            return {"id": torch.tensor(indices).cumsum(0)}

    given = DataLoader(data.Subset(Batched(), range(2, 8)), 4, collate_fn=lambda batch: batch)
    assert ids(given) == [batch["id"].tolist() for batch in given]


def test_a_collate_fn_may_fill_one_buffer_again_and_again():
    buffer = torch.zeros(4, dtype=torch.int32)
    given = DataLoader(range(8), 4, collate_fn=lambda rows: buffer.copy_(torch.tensor(rows)))
    assert [item.batch.tolist() for item in list(loader_of(given).epoch())] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("persistent_workers", [False, True])
def test_a_worker_init_fn_gets_the_data_set_and_seeds_that_follow_run_and_epoch(persistent_workers):
    class NeedsItsWorker(data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"id": self.random.getrandbits(30)}

    def start(number):
        worker = data.get_worker_info()
        worker.dataset.random = random.Random(worker.seed)

    def two_epochs(seed):
        settings = {"num_workers": 1, "worker_init_fn": start, "persistent_workers": persistent_workers}
        items = loader_of(DataLoader(NeedsItsWorker(), 4, **settings), seed=seed).epochs()
        return [draw for item in itertools.islice(items, 2) for draw in item.batch["id"].tolist()]

    assert len({*two_epochs(0), *two_epochs(1)}) == 16


def test_only_what_is_hashed_whole_is_not_sampled():
    large = np.broadcast_to(np.float32(0), (8, 2**23))
    assert all(loader_of(dataset).source.is_sampled for dataset in (Noisy(), NoisyStream(), Plain(), large))
    assert not loader_of(large[:, :4]).source.is_sampled


def test_examples_that_share_an_open_file_are_not_mixed_up():
    class InOneFile:
        file = io.BytesIO(bytes(range(64)))

        def __len__(self):
            return 64

        def __getitem__(self, index):
            self.file.seek(index)
            time.sleep(1e-4)  # as a disk would, it lets other threads run
            return {"id": self.file.read(1)[0]}

    assert np.ravel(ids(InOneFile(), training=False)).tolist() == list(range(64))


def test_a_loader_trains_and_resumes_as_its_arrays_do():
    x, y = points().values()
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 8)
    config = tiny(model={"mlp": {"hidden": [8], "num_classes": 3}}, train_dataset=loader, val_dataset=loader)
    expected = jcomposer.train(config, train_dataset=Examples((x, y), shuffle=False), val_dataset=(x, y))
    jcomposer.train(config, run_name="parts", save_interval="100ep", callbacks=[StopAt(7)])
    result = jcomposer.train(config, run_name="parts", save_interval="100ep")
    assert losses(result) == losses(expected)
    assert result.metrics["metrics/eval/accuracy"] == expected.metrics["metrics/eval/accuracy"]


def test_a_limit_must_keep_its_examples():
    assert ids(Examples(DataLoader(Noisy(), 4), limit=4), epoch=1) == [[0, 1, 2, 3]]
    with pytest.raises(JComposerError, match="Use a Subset"):
        loader_of(Examples(DataLoader(Noisy(), 4, shuffle=True), limit=4))
