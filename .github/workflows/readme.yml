# Runs the README's two commands, as they are written there, on each system. On Linux the tests run
# through .ci/run, which adds ruff, mypy and the wheel.
name: README

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install torch with no CUDA
        if: runner.os == 'Linux'
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -q torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu

      - name: Train
        if: runner.os != 'Windows'
        shell: bash
        run: bash -c "$(grep -m 1 '^python3 -m venv .* train ' README.md)" | grep Solved
      - name: Lint, types, the wheel and the tests
        if: runner.os == 'Linux'
        run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # for the wheel's own torch
      - name: Test
        if: runner.os == 'macOS'
        shell: bash
        run: bash -c "$(grep -m 1 '^python3 -m venv .*pytest' README.md || echo false)"

      # Windows PowerShell, not pwsh: it is the one that every student has.
      - name: Train in PowerShell
        if: runner.os == 'Windows'
        shell: powershell
        run: |
          $line = (Select-String -Path README.md -Pattern '^python -m venv .* train ').Line
          $printed = Invoke-Expression $line
          $printed
          if (-not ($printed -match '^Solved')) { exit 1 }
      - name: Test in PowerShell
        if: runner.os == 'Windows'
        shell: powershell
        run: Invoke-Expression (Select-String -Path README.md -Pattern '^python -m venv .*pytest').Line
