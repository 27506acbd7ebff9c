# Runs the README's commands on each system, with the oldest and the newest Python and PyTorch.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  readme:
    name: ${{ matrix.os }}, ${{ matrix.source }} Python ${{ matrix.versions.python }}, ${{ matrix.versions.torch }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        source: [plain]
        versions:
          - { python: "3.11", torch: "torch==2.9.*" }
          - { python: "3.15", torch: "torch" }
        include:
          - { os: ubuntu-24.04, source: conda, versions: { python: "3.12", torch: "torch" } }
    defaults:
      run:
        # Windows PowerShell is the one that Windows comes with. Only a login shell activates conda.
        shell: ${{ startsWith(matrix.os, 'windows') && 'powershell' || matrix.source == 'conda' && 'bash -el {0}' || 'bash' }}
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch's wheels for Linux take gigabytes.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: matrix.source == 'plain'
        uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - if: matrix.source == 'conda'
        uses: conda-incubator/setup-miniconda@v3
        with:
          miniforge-version: latest
          python-version: ${{ matrix.versions.python }}
      # A step each, because PowerShell goes on after a command that fails.
      - run: pip install .
      - run: python examples/gallery.py
      - run: pip install "${{ matrix.versions.torch }}"
      - run: pip install ".[test]"
      - run: python -m pytest -n auto
