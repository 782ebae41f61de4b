import numpy as np
import pytest

from jcomposer.methods.cutout import CutOut, cutout_batch
from jcomposer.utils.components import Registry
from jcomposer.utils.errors import ConfigError, JComposerWarning
from tests.methods.image_probes import PixelNet, checked, labelled, over_keys, pictures
from tests.reference import cases, nchw, nhwc


@cases("cutout")
def test_equals_composer(case):
    case.expect("out", nchw(cutout_batch(nhwc(case["x"]), **case.args, centers=case["centers"])))


def test_a_length_of_1_or_more_is_in_pixels():
    cut = cutout_batch(pictures()[0], length=4, centers=[(5, 6)])
    assert cut.dtype == np.uint8
    assert np.argwhere(cut[..., 0] == 0).tolist() == [[row, column] for row in range(3, 7) for column in range(4, 8)]


def test_uniform_sampling_reaches_the_corners_as_often_as_the_middle():
    def corner_to_middle(uniform):
        holes = over_keys(lambda key: cutout_batch(pictures(1)[0], 1, 0.6, uniform, key=key) == 0, 2000).mean(0)
        return holes[-1, -1, 0] / holes[5, 6, 0]

    assert corner_to_middle(False) < 0.4
    assert corner_to_middle(True) == pytest.approx(1, abs=0.2)


def test_the_old_preset_is_read_and_does_not_blank_small_images():
    method = Registry("method", {"cutout": CutOut}).build({"cutout": {"n_holes": 2, "length": 112}})
    assert method == CutOut(2, 112)
    checked(method, PixelNet(), labelled(pictures(1, 224, 224)))
    with pytest.raises(ConfigError, match="is 112 pixels, and the images are 10 by 12"):
        checked(method, PixelNet(), labelled(pictures()))


def test_it_warns_of_holes_without_a_pixel():
    with pytest.warns(JComposerWarning, match="Try length: 0.5"):
        checked(CutOut(length=1.0), PixelNet(), labelled(pictures()))
