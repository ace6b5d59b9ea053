name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        versions: ["--constraint tested.txt"]
        include:
          - {os: ubuntu-latest, versions: "--resolution highest"}
          - {os: ubuntu-latest, versions: "--resolution lowest-direct"}
    runs-on: ${{ matrix.os }}
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - run: uv pip install --system ${{ matrix.versions }} -e ".[ui]"
      - run: uv pip install --system pytest pytest-xdist hypothesis peft playwright
      - run: pytest -n 2
      - run: dreamtune demo
