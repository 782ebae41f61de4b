import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerError, JComposerWarning, Timeline
from jcomposer.core.step.step import Step
from jcomposer.methods.seq_length_warmup import SeqLengthWarmup, apply_seq_length_warmup, set_batch_sequence_length
from jcomposer.models import LanguageModeling, MultiLabel
from jcomposer.models.gpt2 import GPT2
from jcomposer.utils.components import Registry
from tests.methods.contract import TOKENS
from tests.methods.probes import batch_after, flops
from tests.reference import cases
from tests.support import assert_same_bits

BATCH = {"input_ids": TOKENS[:4]}


def lengths(method, timeline, full):
    return [method.length(step, timeline, full) for step in range(timeline.total_steps)]


def step_with(method, sample=BATCH):
    def model(rngs):
        return GPT2(1, 2, 32, 32, 24, dropout=0.0, rngs=rngs)

    return Step(model, LanguageModeling(), optax.sgd(0.1), [method], Timeline().lasting("10ba"), sample=sample)


@cases("seq_length_warmup", "truncate", "keep_end", "reshape")
def test_equals_composer(case):
    batch = set_batch_sequence_length({name: case[name] for name in ("input_ids", "attention_mask")}, **case.args)
    for name, entry in batch.items():
        case.expect(f"out/{name}", entry)


@cases("seq_length_warmup", "schedule")
def test_lengths_without_buckets_equal_composer_s(case):
    args = dict(case.args)
    timeline = Timeline(batches_per_epoch=args.pop("batches_per_epoch")).lasting(args.pop("max_duration"))
    expected = case["length"].tolist()
    if case.id == "schedule_epochs":
        expected[21] = 28  # Composer's ramp of 22 steps ends after 21
    assert lengths(SeqLengthWarmup(**args, buckets=None), timeline, 64) == expected


@pytest.mark.parametrize("buckets", [None, 4])
@pytest.mark.parametrize(("steps", "full"), [(10, 1024), (800, 1024), (100, 12)])
def test_any_ramp_goes_from_the_minimum_to_the_data_s_length_in_its_time(steps, full, buckets):
    found, ramp = lengths(SeqLengthWarmup(buckets=buckets), Timeline().lasting(f"{steps}ba"), full), int(0.3 * steps)
    assert found == sorted(found)
    assert (found[0], found[ramp]) == (8, full)
    assert len(set(found)) <= buckets if buckets else found[ramp - 1] < full


def test_buckets_save_as_many_tokens_as_every_length_does():
    timeline = Timeline().lasting("1000ba")
    few, every = (lengths(SeqLengthWarmup(1.0, buckets=buckets), timeline, 1024) for buckets in (4, None))
    assert sorted(set(few)) == [8, 344, 688, 1024]
    assert sum(few) == pytest.approx(sum(every), rel=0.02)


@pytest.mark.parametrize("duration", [1, "1dur", "10ba", "2ep", "40sp", "640tok"])
def test_the_run_and_the_ramp_take_any_unit(duration):
    registry = Registry("method", {"warmup": SeqLengthWarmup})
    method = registry.build({"warmup": {"duration": duration, "step_size": 4, "buckets": None}})
    assert lengths(method, Timeline.of(4, 5, 16).lasting("640tok"), 16) == [8] * 5 + [12] * 5


@pytest.mark.long
def test_short_sequences_cost_less_and_a_longer_batch_than_the_first_stays_whole():
    step = step_with(SeqLengthWarmup(min_seq_length=4))
    full = flops(step, BATCH, 9)
    assert flops(step, BATCH, 0) < 0.35 * full
    assert flops(step, {"input_ids": np.tile(TOKENS[:4], 2)}, 9) > 1.8 * full


def test_truncation_leaves_classes_alone_and_finds_the_end_without_a_mask():
    tokens, classes = apply_seq_length_warmup((TOKENS, np.arange(32)), 4, preserve_end_of_sequence=True)
    assert_same_bits((tokens, classes), (TOKENS[:, [0, 1, 2, -1]], np.arange(32)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_seq_length": 16}, "Try min_seq_length: 4"),
        ({"duration": 0.01}, "over before the first step"),
        ({"duration": "50ba"}, "takes 50 steps, and this run has 10"),
    ],
)
def test_a_ramp_that_does_not_fit_the_run_warns(settings, message):
    with pytest.warns(JComposerWarning, match=message):
        step_with(SeqLengthWarmup(**settings))


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ({"duration": 2}, BATCH, "between 0 and 1"),
        ({"duration": "soon"}, BATCH, "duration: 'soon' is not a time"),
        ({"max_seq_length": 4}, BATCH, "at least min_seq_length"),
        ({"truncate": False, "preserve_end_of_sequence": True}, BATCH, "needs truncate"),
        ({"truncate": False}, BATCH | {"topic": np.arange(4)}, "'topic' has shape"),
        ({}, {"x": np.zeros((4, 16), np.float32)}, "needs sequences"),
    ],
)
def test_refusals(settings, batch, message):
    with pytest.raises(JComposerError, match=message):
        step_with(SeqLengthWarmup(**settings), batch)


def test_labels_that_are_as_many_as_the_tokens_are_not_cut():
    class Tagger(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(4, 16, rngs=nnx.Rngs(0))

        def __call__(self, ids):
            return self.embed(ids).mean(1)

    batch = {"input_ids": np.zeros((2, 16), int), "labels": np.ones((2, 16), np.float32)}
    seen, _ = batch_after([SeqLengthWarmup()], Tagger(), batch, MultiLabel(), max_duration="10ba")
    assert (seen["input_ids"].shape, seen["labels"].shape) == ((2, 8), (2, 16))
