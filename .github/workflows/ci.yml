name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]  # which get JAX 0.10 and 0.12
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      WITHOUT_REAL_DATA: "true"  # those sets may not be passed on, so their tests skip here
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make lint test test-long test-compiled test-peers
