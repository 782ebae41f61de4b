import jax
import numpy as np
import pytest

from jcomposer.methods.image_operations import OPERATIONS, SAFE_OPERATIONS, amounts, operate
from tests.methods.image_probes import pictures
from tests.reference import cases

WITH_AN_AMOUNT = OPERATIONS[2:]
compiled = jax.jit(operate)


def after(name, image, amount=0):
    return np.asarray(compiled(image, OPERATIONS.index(name), np.float32(amount)))


@cases("augmentations")
def test_equals_pillow(case):
    name = case.id.removesuffix("_original")
    parameters = case["parameter"] if name in WITH_AN_AMOUNT else [0]
    case.expect("out", np.stack([after(name, case["image"], amount) for amount in parameters]).astype(int))
    assert (name in SAFE_OPERATIONS) == ("safe" in case.args["augmentation_sets"])


@cases("augmentations", *WITH_AN_AMOUNT)
def test_amounts_equal_composers(case):
    name, found = case.id.removesuffix("_original"), []
    for severity, draws in zip(case.args["levels"], case["draws"], strict=True):
        if case.args["augmentation_sets"] == ["all"]:  # a coin, and then the factor itself
            coin, drawn = draws
            low, high = (1, severity) if coin > 0.5 else (1 - 0.09 * severity, 1)
        else:
            (drawn, coin), low, high = (*draws, 0)[:2], 0.1, severity
        strength = (drawn - low) / (high - low or 1)
        found.append(amounts(strength, coin > 0.5, severity, case["image"].shape, name != case.id)[name])
    np.testing.assert_allclose(found, case["parameter"], rtol=1e-5)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_grey_image_is_treated_as_three_equal_channels(name):
    grey, amount = pictures(1, 20, 24, 1)[0], {"posterize": 3, "solarize": 100}.get(name, 1.5)
    np.testing.assert_array_equal(after(name, grey, amount), after(name, grey.repeat(3, -1), amount)[..., :1])


@pytest.mark.parametrize("name", ["autocontrast", "equalize"])
def test_a_constant_channel_stays(name):
    assert (after(name, np.full((20, 24, 3), 77, np.uint8)) == 77).all()
