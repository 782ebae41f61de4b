import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jcomposer
from tests.support import assert_same_bits, finish, python, saved_steps

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["linen_loop", "make_step_loop", "nnx_loop", "own_method_and_callback"])
@pytest.mark.long
def test_an_example_learns_the_digits(name):
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["accuracy"] > 0.93


def test_the_linen_loop_changes_in_at_most_15_lines():
    assert (EXAMPLES / "linen_loop.py").read_text().count("  # +\n") <= 15


@pytest.mark.long
def test_a_model_of_one_s_own_learns_a_folder_of_images(monkeypatch):
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, colour in (("red", (99, 0, 0)), ("blue", (0, 0, 99))):
            (folder := Path("my photos", split, name)).mkdir(parents=True)
            for index in range(16):
                Image.fromarray(np.uint8(rng.integers(150, size=(40, 50, 3)) + colour)).save(folder / f"{index}.jpg")
    monkeypatch.setattr(sys, "argv", ["own_images.py", "my photos"])
    script = runpy.run_path(str(EXAMPLES / "own_images.py"))
    assert script["accuracy"] == 1
    loaded = jcomposer.load_model(script["result"].run_dir, model=script["Net"])
    assert_same_bits(loaded.head.kernel[...], script["result"].model.head.kernel[...])


@pytest.mark.slow
@pytest.mark.optimized
def test_a_lora_fine_tune_is_killed_goes_on_with_fewer_devices_and_answers_in_pytorch():
    script, online = EXAMPLES / "lora_to_pytorch.py", {"HF_HUB_OFFLINE": "0"}
    first = python(script, devices=2, variables=online)
    while first.poll() is None and not list(Path().glob("runs/twice/checkpoints/10/manifest.json")):
        time.sleep(0.2)
    first.kill()
    errors = first.communicate()[1]
    assert saved_steps("runs/twice") in ([10], [10, 20]), errors
    assert finish(python(script, variables=online)).splitlines()[-1] == "Say water twice: water water!"
