import os
from pathlib import Path

import hypothesis
import jax
import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets beside the checkout."""
    if SHARED_DATA.is_dir():
        return SHARED_DATA
    reason = "needs the real data sets in ../shared/data"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
