#!/usr/bin/env bash
# Everything that needs an NVIDIA card: its tests, the benchmark, then a profile. Runs from a checkout, offline.
# Arguments choose the benchmark's cases.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
status=0
python -m pytest -m gpu -n 4 tests/test_gpu.py || status=1
python -m benchmarks "${@:-sd15-lora}" || status=1
python -m benchmarks "${1:-sd15-lora}" --profile || status=1
exit "$status"
