#!/usr/bin/env bash
# Everything that needs an NVIDIA card, from a checkout and offline, in parts.
#
#     scripts/check_gpu.sh [tests|step|profile|sdxl|breadth|compiled|recipes]...     default: tests step profile
#     DIFFUSERS_EXAMPLES=path scripts/check_gpu.sh job
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
[ $# -gt 0 ] || set -- tests step profile
status=0
for part in "$@"; do
    case $part in
        tests) python -m pytest -n 4 tests/test_gpu.py ;;
        step) python -m benchmarks sd15-lora sd15-lora-batch16 ;;
        profile) python -m benchmarks sd15-lora --profile ;;
        sdxl) python -m benchmarks sdxl-lora ;;
        breadth) python -m benchmarks sd15-full sd15-lora-text sd15-lora-fp16 sd15-lora-accumulate sd15-drawing ;;
        compiled) python -m benchmarks sd15-lora --compiled ;;
        recipes) python -m benchmarks.recipes --steps 20 ;;
        job) python -m benchmarks.jobs "$DIFFUSERS_EXAMPLES" dreambooth-short ;;
        *) echo "There is no part named $part." >&2 && false ;;
    esac || status=1
done
exit "$status"
