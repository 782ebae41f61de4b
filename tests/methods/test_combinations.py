"""Methods together: Composer's published stacks, and a seeded sample of pairs."""

import itertools
import random

import numpy as np
import optax
import pytest

import jcomposer
from jcomposer import JComposerError, Task, Timeline, methods
from jcomposer.methods import METHODS
from jcomposer.models import CifarResNet
from tests.methods.contract import CONTRACTS, Contract
from tests.support import ONE_DEVICE, ConvNet, assert_same_bits, images, losses

pytestmark = pytest.mark.long


def resizing(initial, delay):
    return {"initial_scale": initial, "delay_fraction": delay, "finetune_fraction": 0.2, "buckets": 2}


# As published, but for the average and SAM's interval, which are cut to the length of these runs.
MILD = {
    "blurpool": {},
    "channels_last": {},
    "ema": {"half_life": "2ba", "update_interval": "2ba"},
    "label_smoothing": {"smoothing": 0.08},
    "progressive_resizing": resizing(0.5, 0.4),
}
MEDIUM = MILD | {"label_smoothing": {"smoothing": 0.1}, "mixup": {"alpha": 0.2}, "sam": {"rho": 0.5, "interval": 10}}
HOT = MEDIUM | {
    "label_smoothing": {"smoothing": 0.13},
    "progressive_resizing": resizing(0.6, 0.2),
    "mixup": {"alpha": 0.25},
    "sam": {"rho": 0.5, "interval": 5},
    "colout": {"p_row": 0.05, "p_col": 0.05},
    "randaugment": {"depth": 1, "severity": 10},
    "stochastic_depth": {"target_layer_name": "ResNetBottleneck", "stochastic_method": "sample", "drop_rate": 0.1},
}


@pytest.mark.parametrize(
    "stack", [*(pytest.param(x, marks=pytest.mark.slow) for x in (MILD, MEDIUM)), HOT], ids=["mild", "medium", "hot"]
)
def test_composer_s_stacks_train_a_small_resnet(stack):
    result = jcomposer.train(
        model=lambda rngs: CifarResNet(8, 4, rngs=rngs),
        train_dataset=images(160),
        val_dataset=images(32, seed=1),
        batch_size=8,
        eval_batch_size=32,
        max_duration="4ep",
        eval_interval="1dur",
        save_interval=None,
        optimizer={"decoupled_sgdw": {"lr": 0.05, "momentum": 0.875, "weight_decay": 5e-4}},
        schedulers={"cosine_decay": {"t_warmup": "4ba"}},
        methods=stack,
        parallelism=ONE_DEVICE,
    )
    assert result.metrics["metrics/eval/accuracy"] > 0.7


PAIRS = list(itertools.combinations(CONTRACTS, 2))


def pair_config(first, second):
    """On the first one's job, unless only the second needs a special one."""
    contracts = [CONTRACTS[name] for name in (first, second)]
    contract = max(contracts, key=lambda contract: contract.job.__name__ != "vision")
    listed = [METHODS.entries[name](**own.settings) for name, own in zip((first, second), contracts, strict=True)]
    return contract.config(*listed, microbatches=1, val_dataset=None)


@pytest.mark.filterwarnings("ignore::jcomposer.JComposerWarning")
@pytest.mark.parametrize(("first", "second"), random.Random(0).sample(PAIRS, 16))
def test_a_pair_trains_or_is_refused_at_the_start_with_a_reason(first, second):
    try:
        trainer = jcomposer.Trainer(pair_config(first, second))
    except JComposerError as error:
        assert first in str(error) or second in str(error)
    else:
        values = losses(trainer.fit())
        assert np.isfinite(values).all()
        assert min(values[1:]) < values[0]


@pytest.mark.parametrize("pair", [("label_smoothing", "mixup"), ("blurpool", "weight_standardization")])
def test_the_order_of_the_list_does_not_matter(pair):
    assert_same_bits(*(jcomposer.train(pair_config(*order), max_duration="2ba").state for order in (pair, pair[::-1])))


class Patches(ConvNet):
    def __call__(self, x):
        return super().__call__(x.reshape(len(x), x.shape[1] // 8 * 8, -1, 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model": Patches(), "methods": [{"progressive_resizing": {"size_increment": 2}}]},
            "progressive_resizing: comes to 7/8 at step",
        ),
        ({"model": "mnist_classifier", "train_dataset": "digits", "methods": ["progressive_resizing"]}, "too small"),
        ({"optimizer": "schedule_free_adamw", "methods": ["swa"]}, "swa: averages weights"),
        (
            {"task": Task(criterion=optax.softmax_cross_entropy_with_integer_labels), "methods": ["mixup"]},
            "interpolate_loss: true",
        ),
    ],
)
def test_what_would_fail_or_mislead_later_is_refused_at_the_start(changes, message):
    with pytest.raises(JComposerError, match=message):
        jcomposer.Trainer(Contract().config(max_duration="40ba", val_dataset=None, **changes))


def test_old_names_of_arguments_work_from_python_too():
    assert methods.LabelSmoothing(alpha=0.3) == methods.LabelSmoothing(0.3)
    assert methods.SWA(swa_start=0.8, anneal_epochs=5, swa_lr=0.05).schedule_swa_lr


def test_swa_keeps_to_the_ends_of_epochs_after_a_batch_size_ramp():
    timeline = methods.BatchSizeWarmup("1ba").timeline(Timeline.of(8, 5).lasting("10ep"))
    assert methods.SWA().window(timeline).first == timeline.steps("7ep") != 35
