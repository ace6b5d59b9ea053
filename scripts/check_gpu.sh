#!/usr/bin/env bash
# Everything that needs an NVIDIA card, from a checkout and offline, in parts. It changes nothing in the machine's Python.
#
#     scripts/check_gpu.sh [--wheels FOLDER] [--without-card] [PART]...
#     scripts/check_gpu.sh --make-wheels FOLDER [option of pip download]...     on a connected machine
#
# Parts: doctor tests step profile (the default), sdxl breadth compiled recipes, and job, which needs DIFFUSERS_EXAMPLES.
# For the flow families: krea capped krea-small, which are the figures to take first, and flow, which takes an hour.
# PYTHON names the interpreter. The default is the first of python and python3 that has torch.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

stop() {
    echo "$*" >&2
    exit 2
}

# Prints the first interpreter that is new enough and has this module.
python_with() {
    local probe="import sys, importlib.util as u; sys.exit(sys.version_info < (3, 11) or not u.find_spec('$1'))"
    for name in "${PYTHON:-python}" "${PYTHON:-python3}"; do
        "$name" -c "$probe" 2>/dev/null && "$name" -c "import sys; print(sys.executable)" && return
    done
    stop "Found no Python 3.11 or later that has $1. Name one: PYTHON=/path/to/python $0"
}

# A model at full depth takes up to 41 GB of disk, so none is kept.
flow_benchmark() {
    "$python" -m benchmarks --steps 10 --models "$work/models" --discard "$@"
}

run_part() {
    case $1 in
        doctor) "$python" -c "import sys, dreamtune; sys.exit(bool(dreamtune.doctor(test=True)))" ;;
        tests)
            # The machine's own pytest plugins stay out.
            local options=(-m gpu -ra -p no:cacheprovider)
            "$python" -c "import xdist" 2>/dev/null && options+=(-p xdist.plugin -n auto --maxprocesses 4)
            PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest "${options[@]}" tests/training/test_gpu.py tests/training/test_eight_bit.py
            ;;
        step) "$python" -m benchmarks sd15-lora sd15-lora-batch16 ;;
        profile) "$python" -m benchmarks sd15-lora --profile ;;
        sdxl) "$python" -m benchmarks sdxl-lora ;;
        breadth) "$python" -m benchmarks sd15-full sd15-lora-text sd15-lora-fp16 sd15-lora-accumulate sd15-drawing ;;
        compiled) "$python" -m benchmarks sd15-lora --compiled ;;
        krea) flow_benchmark krea2 --only stock_checkpointed stock ours ours_int8 ours_int8_compiled ours_compiled ;;
        capped) flow_benchmark klein-4b --memory-gb 6.7 --only bnb_nf4_checkpointed ours ours_int8 ours_nf4 ;;
        krea-small) flow_benchmark krea2-small --only stock_checkpointed stock ours ours_compiled ;;
        flow) flow_benchmark flow --only stock_checkpointed stock bnb_nf4 sdnq_int8 ours ours_int8 ;;
        recipes) "$python" -m benchmarks.recipes --steps 20 ;;
        job) "$python" -m benchmarks.jobs "$examples" dreambooth-short ;;
    esac
}

parts=()
wheels=
needs_card=yes
while [ $# -gt 0 ]; do
    case $1 in
        --make-wheels)
            [ $# -gt 1 ] || stop "--make-wheels needs a folder."
            python=$(python_with pip) || exit
            exec "$python" "$root/scripts/gpu_wheels.py" "${@:2}"
            ;;
        --wheels)
            [ -d "${2:-}" ] || stop "--wheels needs a folder. To make one: $0 --make-wheels FOLDER"
            wheels=$(cd "$2" && pwd)
            shift
            ;;
        --without-card) needs_card= ;;
        doctor | tests | step | profile | sdxl | breadth | compiled | recipes | krea | capped | krea-small | flow) parts+=("$1") ;;
        job)
            [ -d "${DIFFUSERS_EXAMPLES:-}" ] || stop "job needs DIFFUSERS_EXAMPLES, the path of diffusers' examples."
            examples=$(cd "$DIFFUSERS_EXAMPLES" && pwd)
            parts+=(job)
            ;;
        -h | --help) exec sed -n '2,9s/^# \{0,1\}//p' "$0" ;;
        *) stop "There is no part or option named $1. See $0 --help" ;;
    esac
    shift
done
[ ${#parts[@]} -gt 0 ] || parts=(doctor tests step profile)

python=$(python_with torch) || exit
work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT
cd "$root" || exit
export PYTHONPATH="$root/src:$work/packages${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 DREAMTUNE_CACHE="$work/cache"

# Both are looked at before either stops the run, so that one try shows all that is wrong.
ready=yes
"$python" -m scripts.gpu_packages --target "$work/packages" ${wheels:+--wheels "$wheels"} "${parts[@]}" || ready=
if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
    echo "This PyTorch sees no NVIDIA card, so nothing can be shown about one." >&2
    [ -z "$needs_card" ] || stop "To run the parts on the CPU all the same, add --without-card."
fi
[ -n "$ready" ] || exit 2

status=0
summary=
for part in "${parts[@]}"; do
    printf '\n== %s\n' "$part"
    if run_part "$part"; then
        summary+="$part: passed"$'\n'
    else
        summary+="$part: FAILED"$'\n'
        status=1
    fi
done
printf '\n%s' "$summary"
exit "$status"
