import functools

import numpy as np
import optax
import torch

from jcomposer import Timeline, functional as CF, make_step
from jcomposer.methods import ProgressiveResizing
from jcomposer.models import Classification
from tests.methods.probes import flops
from tests.reference import cases, nchw, nhwc
from tests.support import ConvNet, assert_close, images


@cases("progressive_resizing", "resize", "crop")
def test_equals_composer(case):
    offset = case["offset"] if "offset" in case else None  # noqa: SIM401
    x, y = CF.resize_batch(nhwc(case["x"]), case["y"], **case.args, offset=offset)
    case.expect("x_out", nchw(x))
    case.expect("y_out", y)


@cases("progressive_resizing", "schedule")
def test_sizes_without_buckets_equal_composer_s(case):
    args = dict(case.args)
    height, width, epoch = args.pop("height"), args.pop("width"), args.pop("batches_per_epoch")
    duration = args.pop("max_duration")
    timeline, method = Timeline(batches_per_epoch=epoch).lasting(duration), ProgressiveResizing(**args, buckets=None)
    # Composer's progress moves in whole epochs when the run is given in them.
    steps = [step - step % epoch * duration.endswith("ep") for step in range(timeline.total_steps)]
    scales = [method.scale(timeline.progress(step), width) for step in steps]
    case.expect("height", [int(height * scale) for scale in scales])
    case.expect("width", [int(width * scale) for scale in scales])


def test_no_pixel_is_lost_to_rounding_and_any_width_reaches_full_size():
    assert CF.resize_batch(np.zeros((1, 176, 176, 1)), None, 120 / 176)[0].shape == (1, 120, 120, 1)
    assert ProgressiveResizing(delay_fraction=0.8).scale(0.9, width=33) == 1


def test_imagenet_s_defaults_come_to_four_sizes_and_small_ones_cost_less():
    assert len({ProgressiveResizing().scale(step / 1000, 224) for step in range(1000)}) == 4
    step, _ = make_step(ConvNet(), Classification(), optax.sgd(0.1), [ProgressiveResizing()], max_duration="10ba")
    assert flops(step, images(8), 0) < 0.3 * flops(step, images(8), 9)


def test_bilinear_images_equal_pytorch_s_and_their_targets_stay_classes():
    rng = np.random.default_rng(0)
    x, masks = rng.random((2, 12, 20, 3), np.float32), rng.integers(5, size=(2, 12, 20))
    small, targets = CF.resize_batch(x, masks, 0.75, "bilinear", resize_targets=True)
    resize = functools.partial(torch.nn.functional.interpolate, size=(9, 15))
    assert_close(nchw(small), resize(torch.tensor(nchw(x)), mode="bilinear", antialias=True).numpy())
    np.testing.assert_array_equal(targets, resize(torch.tensor(masks).float()[None], mode="nearest-exact")[0])
    assert (CF.resize_batch(np.full((1, 8, 8, 1), 255, np.uint8), None, 0.7, "bilinear")[0] == 255).all()
