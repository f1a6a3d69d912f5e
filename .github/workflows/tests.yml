name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The linters and every test, with Metal simulated and CUDA emulated.
  linux:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      # Tests kill processes, and need an init that reaps their children.
      options: --init
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Let root read the checkout with git
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  # Apple's compiler and a virtual GPU show whether the kernels are right, but not how fast.
  mac:
    strategy:
      fail-fast: false
      matrix:
        # Each release of macOS compiles a different version of the Metal language.
        # A replay's guards take one path up to Python 3.12, and another after it.
        include:
          - { os: macos-15, python: "3.12" }
          - { os: macos-26, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Without a GPU the Metal tests skip, which must not count as a pass.
      - name: Install, and check that there is a GPU
        run: |
          source scripts/environment.sh
          develop
          python -c "import mlx.core as mx; assert mx.metal.is_available(); print(mx.device_info())"
      - name: Every family and a replayed step, as a user checks them
        run: .venv/bin/mlx-autotune selfcheck
      - name: The Metal kernels, alone and in fused steps
        if: ${{ !cancelled() }}
        run: scripts/test --all -m metal
      - name: Replay and fusion over stock's own Metal kernels
        if: ${{ !cancelled() }}
        run: scripts/test -m "not metal" tests/lm tests/compiler
