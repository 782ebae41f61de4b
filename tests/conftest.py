import gc
import importlib.util
import os
import sys
from pathlib import Path

import hypothesis
import jax
import pytest

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
HAS_GPU = Path("/dev/nvidiactl").exists() and importlib.util.find_spec("jax_plugins") is not None

# Tests run on simulated devices, also beside a GPU. Those marked `gpu` ask for it by name.
jax.config.update("jax_platforms", "cpu,cuda" if HAS_GPU else "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_disable_most_optimizations", True)  # also for the models that are built during collection
os.environ.update(
    XDG_CACHE_HOME=str(ROOT / ".pytest_cache" / "home"),
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
)
QUICK_COMPILES = ["--xla_cpu_parallel_codegen_split_count=1"]  # the workers have taken the other cores
if jax.__version_info__[:2] == (0, 10):  # these older emitters compile in half the time; later releases lack them
    QUICK_COMPILES.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*QUICK_COMPILES, os.environ.get("XLA_FLAGS", "")]).strip()

gc.set_threshold(50_000, 20, 20)  # imports and tracing make many small objects

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("optimized"))


def pytest_collection_finish():
    """Each full collection of garbage would walk all that was imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU and JAX's CUDA build")
    # Most tests compile for longer than they run. Set before any fixture, so that shared ones round as their tests do.
    quick = not any(map(item.get_closest_marker, ("optimized", "gpu", "compiled")))
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)
    if torch := sys.modules.get("torch"):  # its generator starts from another seed in each process
        torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _tuned_process():
    """As under `train`. Many tests compile the same programs, which the cache then shares."""
    from jcomposer.trainer.process import use_compile_cache

    use_compile_cache()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets beside the checkout."""
    if SHARED_DATA.is_dir():
        return SHARED_DATA
    reason = "needs the real data sets in ../shared/data"
    is_required = os.environ.get("CI") and not os.environ.get("WITHOUT_REAL_DATA")
    return pytest.fail(reason) if is_required else pytest.skip(reason)
