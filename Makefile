PYTHON ?= python3
# The installs leave bytecode to the first import. Without any, each process that a test starts would compile JAX's source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-compiled test-peers test-slow test-kills test-installs lint names docs

demo: .venv-demo/installed
	.venv-demo/bin/jcomposer train digits run_name=demo --restart

test: .venv/installed
	.venv/bin/pytest -q -n 2 --dist loadgroup

test-long: .venv/installed
	.venv/bin/pytest -q -n 2 --dist loadgroup -m 'long and not slow' $(TESTS)

test-compiled: .venv-cuda/installed
	.venv-cuda/bin/pytest -q -n 2 -m compiled tests/gpu/test_compiled.py

test-peers: .venv-peers/installed
	.venv-peers/bin/pytest -q -n 2 -m peers tests/interop/test_peers.py

test-kills: .venv/installed
	JCOMPOSER_KILLS=100 .venv/bin/pytest -q -m long tests/checkpoint/test_kills.py

test-installs: .venv/installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" python tests/installs.py
	PATH="$(CURDIR)/.venv/bin:$$PATH" python tests/installs.py --lowest --python 3.11

test-slow: .venv-slow/installed
	.venv-slow/bin/pytest -q -m 'slow and not peers'

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy jcomposer

names: .venv/installed
	.venv/bin/python -m tests.methods.stubs
	.venv/bin/python -m tests.surface

docs: .venv-docs/installed
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning docs build/docs

.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet --editable ".[docs]"
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# Apart, since the trackers' clients hold other packages back.
.venv-slow/installed: pyproject.toml
	$(PYTHON) -m venv .venv-slow
	.venv-slow/bin/pip install --quiet --no-compile --editable ".[dev,trackers-dev$$(nvidia-smi -L >/dev/null 2>&1 && echo ,cuda13)]"
	touch $@

# Apart, since without a GPU the CUDA build slows every start of JAX.
.venv-cuda/installed: pyproject.toml | .venv/installed
	$(PYTHON) -m venv .venv-cuda
	.venv/bin/uv pip install --quiet --python .venv-cuda --editable ".[cuda13]" pytest pytest-xdist hypothesis
	touch $@

# Apart, since Composer needs an older PyTorch, and timm a torchvision that fits it.
.venv-peers/installed: pyproject.toml | .venv/installed
	$(PYTHON) -m venv .venv-peers
	.venv/bin/uv pip install --quiet --python .venv-peers --editable ".[text]" mosaicml timm sentence-transformers pytest pytest-xdist hypothesis
	touch $@

# Where there is an NVIDIA GPU, JAX gets its CUDA build, so that the GPU tests run too.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --editable ".[dev$$(nvidia-smi -L >/dev/null 2>&1 && echo ,cuda13)]"
	touch $@
