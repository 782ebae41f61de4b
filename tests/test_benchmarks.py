from pathlib import Path

import pytest

from tests.support import finish, python

pytestmark = pytest.mark.long

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.optimized  # only so that it starts early
def test_the_gpu_benchmark_runs_at_toy_sizes(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    lines = finish(python(BENCHMARKS / "gpu.py", "--tiny")).splitlines()
    assert [line.partition(",")[0] for line in lines[2:5]] == ["| gpt2", "| llama", "| resnet50"]
    assert lines[-1].endswith("they do not fit.")
