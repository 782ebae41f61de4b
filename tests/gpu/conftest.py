import functools

import jax
import pytest
from jax.experimental import pallas

from jcomposer.kernels.gpu import validation


@pytest.fixture
def interpreted(monkeypatch):
    """Simulated CPUs take a GPU's paths. JAX's interpreter runs the Pallas kernels, and XLA stands in for cuDNN."""
    monkeypatch.setattr(pallas, "pallas_call", functools.partial(pallas.pallas_call, interpret=True))
    stock = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, **kw: stock(*x, **kw | {"implementation": "xla"}))
    for module in ("model.fast_paths", "step.step"):
        monkeypatch.setattr(f"jcomposer.core.{module}.has_gpu_kernels", lambda device: True)
    monkeypatch.setattr(validation, "_problems", {})


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each test of a kernel runs in the interpreter, and on a GPU where there is one."""
    if request.param == "interpreted":
        request.getfixturevalue("interpreted")
    chosen = jax.devices("gpu" if request.param == "gpu" else "cpu")[0]
    with jax.default_device(chosen):
        yield chosen
