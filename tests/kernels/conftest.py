import pytest

from jcomposer.kernels import choices, fusing, processor


@pytest.fixture(autouse=True)
def _every_shape_with_bounds_checked(monkeypatch):
    monkeypatch.setattr(choices, "SMALLEST", 1)
    monkeypatch.setenv("JCOMPOSER_CHECK_BOUNDS", "1")


@pytest.fixture
def on_each_processor(request, monkeypatch):
    """By the test's seed: this one, one with AVX2 and no more, or one with registers as short as Arm's."""
    host = processor.host()
    without = [
        (),
        ("512", "avx10", "amx"),
        ("512", "avx10", "amx", "avx2", "avxvnni", "avxifma", "avxneconvert", "vaes", "sm4"),
    ]
    lacking = without[request.getfixturevalue("seed") % 3]
    features = frozenset(name for name in host.features if not any(part in name for part in lacking))
    monkeypatch.setattr(
        processor,
        "host",
        lambda: processor.Processor("x86-64" if lacking and "avx" in features else host.name, features),
    )
    fusing._traced.cache_clear()
    yield
    fusing._traced.cache_clear()
