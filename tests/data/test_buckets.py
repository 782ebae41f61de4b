import dataclasses
import itertools
import json
from pathlib import Path

import grain
import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, strategies as st

import jcomposer
from jcomposer import JComposerError
from jcomposer.config import load
from jcomposer.config.resolve import resolve
from jcomposer.core.timeline.batch_plan import BatchPlan
from jcomposer.core.timeline.clock import Clock
from jcomposer.data import Examples
from jcomposer.data.pipeline.buckets import Buckets
from jcomposer.data.pipeline.order import Groups, permutation
from jcomposer.trainer.plan import plan_run
from tests.support import StopAt, assert_close, losses, tiny


def sentences(count=300, width=64):
    """Mostly short, as text is. `label` numbers the rows."""
    lengths = np.random.default_rng(0).geometric(0.07, count).clip(max=width)
    mask = (np.arange(width) < lengths[:, None]).astype(np.int32)
    return {"input_ids": 3 * mask, "attention_mask": mask, "label": np.arange(count)}


def bucketed(data=None, size=8, training=True, seed=0, **changes):
    loader = Examples(data or sentences()).loader(size, seed, training=training)
    return dataclasses.replace(loader, **{"most_buckets": 3, "group_by_length": True} | changes)


def rows(items):
    return [item.batch["label"].tolist() for item in items]


def shapes(batches):
    return {batch["input_ids"].shape for batch in batches}


@given(st.integers(1, 60), st.booleans(), st.integers(0, 9), st.integers(0, 59), st.booleans())
def test_an_epoch_s_bounds_are_those_of_one_batch_after_another(examples, drop_last, step, position, ramped):
    plan = BatchPlan(7, examples, drop_last, ((3, 2), (8, 4)) * ramped)
    expected, is_last = [position % examples], False
    while not is_last:
        size, is_last = plan.batch(step + len(expected) - 1, expected[-1])
        expected.append(expected[-1] + size)
    groups = Groups.of(plan, step, position % examples)
    assert [(rows[0], rows[-1] + 1) for rows in groups] == list(itertools.pairwise(expected))
    assert groups.end == expected[-1]


@pytest.mark.parametrize("size", [200, 256, 70_000])
def test_the_narrow_permutation_is_numpy_s(size):
    np.testing.assert_array_equal(permutation(size, 5, 2), np.random.RandomState([5, 2]).permutation(size))


def test_buckets_have_the_least_padding_and_each_is_worth_a_compile():
    tokens = sentences()["attention_mask"].sum(1)

    def positions(lengths):
        return np.array(lengths)[np.searchsorted(lengths, tokens)].sum()

    least = min(positions([*shorter, 64]) for shorter in itertools.combinations(range(8, 64, 8), 2))
    assert positions(Buckets.fitted(tokens, 64, most=3, draws=1).lengths) == least
    assert len(Buckets.fitted(tokens, 64, most=8, draws=1).lengths) < 6
    assert Buckets.fitted(tokens, 64, most=8, draws=1, least=64).lengths == (64,)
    assert Buckets.fitted(np.array([50, 60, 61]), 61, most=4, draws=1).lengths == (61,)


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_loses_only_padding_and_has_a_listed_shape(training):
    data, loader = sentences(), bucketed(training=training)
    batches = [item.batch for item in loader.epoch()]
    for batch in batches:
        np.testing.assert_array_equal(batch["attention_mask"].sum(1), data["attention_mask"][batch["label"]].sum(1))
    assert shapes(batches) == shapes(loader.shapes())
    assert len(shapes(batches)) > 2
    assert loader.sample()["input_ids"].shape == (8, 64)
    if not training:
        assert np.concatenate(rows(loader.epoch())).tolist() == list(range(300))


def test_the_shapes_of_a_ramp_and_of_short_last_batches_are_listed():
    loader = bucketed(sentences(30), most_buckets=1, plan=BatchPlan(8, 30, False, ((2, 2), (11, 4))))
    assert shapes(item.batch for item in itertools.islice(loader.epochs(), 30)) == shapes(loader.shapes())


def test_grouping_saves_padding_and_keeps_the_same_rows():
    data = sentences(1100)
    grouped, plain = (list(bucketed(data, group_by_length=group).epoch()) for group in (True, False))
    assert sorted(np.concatenate(rows(grouped))) == sorted(np.concatenate(rows(plain)))
    lengths = [[item.batch["input_ids"].shape[1] for item in items] for items in (grouped, plain)]
    assert sum(lengths[0]) < 0.6 * sum(lengths[1])
    assert lengths[0][:64] != sorted(lengths[0][:64])


def test_a_grouped_order_follows_seed_and_epoch_and_resumes():
    order = rows(bucketed().epoch(Clock(epoch=2)))
    assert rows(bucketed().epoch(Clock(2, 5, sample_in_epoch=40))) == order[5:]
    assert rows(bucketed().epoch(Clock(epoch=3))) != order != rows(bucketed(seed=1).epoch(Clock(epoch=2)))


def test_processes_agree_on_each_length():
    first, second = (bucketed(share=lambda rows, at=at: slice(at, at + 1), group_by_length=False) for at in (0, 1))
    for one, other in zip(first.epoch(), second.epoch(), strict=True):
        assert one.batch["input_ids"].shape == other.batch["input_ids"].shape


def test_padding_on_the_left_is_refused():
    data = {name: x[:, ::-1] if x.ndim > 1 else x for name, x in sentences().items()}
    with pytest.raises(JComposerError, match="on the right"):
        list(bucketed(data).epoch())


class Counter(nnx.Module):
    def __init__(self):
        self.bias = nnx.Param(jax.numpy.zeros(40))

    def __call__(self, input_ids):
        return input_ids[:, :1] * self.bias


def by_tokens(tokens, **changes):
    return tiny(model=Counter(), train_dataset=sentences(40), max_duration=f"{tokens}tok") | changes


@pytest.mark.parametrize("methods", [[], [{"batch_size_warmup": {"duration": "2ba"}}]])
@pytest.mark.parametrize("extra", [0, 1])
def test_a_duration_in_tokens_is_planned_to_the_step(methods, extra):
    def planned(tokens):
        return plan_run(resolve(load(by_tokens(tokens, batch_size=12, methods=methods))), "run")

    seen = np.cumsum([item.tokens for item in itertools.islice(planned(2000).loader.epochs(), 12)])
    plan = planned(seen[-2] + extra)
    assert plan.last_step == plan.step.job.timeline.total_steps == 11 + extra


def test_a_run_in_tokens_resumes_to_the_same_end():
    config = by_tokens(1000, save_interval="1ep", schedulers="linear", run_name="tokens")
    jcomposer.train(config, callbacks=[StopAt(3)])
    history = jcomposer.train(config).history
    (_, before), (steps, last) = history["time/token"][-2:]
    assert before < 1000 <= last
    assert history["lr"][-1][1] == pytest.approx(history["lr"][0][1] / steps)


@pytest.mark.long
@pytest.mark.parametrize("direction", [1, -1])
def test_a_stream_ends_at_its_count_whatever_its_first_rows_suggest(direction):
    data = sentences(40)
    order = np.argsort(direction * data["attention_mask"].sum(1))
    stream = grain.MapDataset.source([{name: x[row] for name, x in data.items()} for row in order]).to_iter_dataset()
    with pytest.warns(UserWarning, match="cannot be counted ahead"):
        config = by_tokens(900, train_dataset=stream, save_interval="1ep", run_name="stream")
        jcomposer.train(config, callbacks=[StopAt(6)])
        history = jcomposer.train(config).history
    assert history["time/token"][-2][1] < 900 <= history["time/token"][-1][1]


def test_padded_chats_are_cut_to_buckets_without_changing_the_loss():
    rows = [{"prompt": "a" * (index % 8 * 4 + 1), "response": "yes"} for index in range(16)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    class Widths(jcomposer.Callback, set):
        def batch_end(self, run):
            self.add(run.batch["input_ids"].shape[1])

    def train(**settings):
        data = {"lm": {"files": "rows.jsonl", "seq_len": 128, "pack": False, **settings}}
        model = {"gpt2": {"n_layer": 1, "n_head": 1, "n_embd": 8, "dropout": 0}}
        result = jcomposer.train(tiny(model=model, train_dataset=data, callbacks=[widths := Widths()]))
        return losses(result), widths

    (cut, widths), (whole, full) = train(buckets=4), train()
    assert max(widths) <= 40
    assert full == {128}
    assert_close(cut, whole)
