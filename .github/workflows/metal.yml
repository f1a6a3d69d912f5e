# Runs the Metal kernels through Apple's compiler, on a hosted Mac's virtual GPU.
# That shows whether they are right. It says nothing about their speed.
name: Metal

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: metal-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # Each release of macOS compiles a different version of the Metal language.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Run the Metal tests
        run: scripts/test -m metal
      # Without a GPU the tests above skip, which must not count as a pass.
      - name: Check that they ran on a GPU
        run: |
          .venv/bin/python -c "import mlx.core as mx; assert mx.metal.is_available(); print(mx.device_info())"
