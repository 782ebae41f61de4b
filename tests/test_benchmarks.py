from pathlib import Path

import pytest

from tests.support import finish, python

pytestmark = pytest.mark.long

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.optimized  # only so that it starts early
@pytest.mark.parametrize(
    ("parts", "text", "count"),
    [
        (["tests", "gpt2", "llama", "resnet50"], "times as fast", 3),
        (["scanned", "packed", "fp8", "muon", "mixtral", "lora"], "MFU", 6),
        (["kernels"], "backward", 12),
        (["microbatching"], "they do not fit", 1),
    ],
    ids=["beside PyTorch", "alone", "kernels", "microbatching"],
)
def test_the_gpu_benchmark_runs_at_toy_sizes(monkeypatch, parts, text, count):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    out = finish(python(BENCHMARKS / "gpu.py", "--tiny", "--out", "profiles", *parts))
    jobs = set(parts) - {"tests", "kernels", "microbatching"}
    assert {path.name for path in Path("profiles").iterdir()} == {f"{job}.xplane.pb" for job in jobs}
    assert out.count(text) == count
