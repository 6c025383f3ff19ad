#!/usr/bin/env bash
# Runs the CUDA tests and the GPU benchmarks with the current Python, which must have the project's dependencies.
#
#   scripts/gpu.sh DIRECTORY [full|quick|tests|benchmarks]
#
# "full" takes under eight minutes. "quick" runs the kernel tests, the block timings and the tile-size sweep.
# The results are tests.log, benchmarks.log, benchmarks.json and tiles.log in DIRECTORY.
set -uo pipefail
mode=${2:-full}
if [ $# -lt 1 ] || [[ ! $mode =~ ^(full|quick|tests|benchmarks)$ ]]; then
    echo "Usage: $0 DIRECTORY [full|quick|tests|benchmarks]" >&2
    exit 2
fi
mkdir -p "$1" && output_directory=$(realpath "$1") && cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=${OMP_NUM_THREADS:-2}
export HF_HUB_OFFLINE=1 USE_HUB_KERNELS=0
python=${PYTHON:-python3} status=0
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "No CUDA device is available.")' || exit

# Compilation dominates the tests, so each selection (a path and a -k expression) gets its own process.
run_tests() {
    local logs pids=() selection
    logs=$(mktemp -d)
    for selection in "$@"; do
        timeout 100 "$python" -m pytest -q --tb=short -W ignore -p no:cacheprovider -m "not pretrained" \
            "${selection%%:*}" -k "${selection#*:}" >"$logs/${#pids[@]}" 2>&1 &
        pids+=($!)
    done
    for index in "${!pids[@]}"; do
        wait "${pids[index]}" || status=1
        { echo "== ${*:index+1:1}"; cat "$logs/$index"; } | tee -a "$output_directory/tests.log" | sed -n '1p;$p'
    done
    rm -r "$logs"
}

run_benchmarks() {
    local seconds=$1
    shift
    timeout "$seconds" "$python" scripts/benchmarks/run.py --output "$output_directory/benchmarks.json" "$@" 2>&1 |
        tee -a "$output_directory/benchmarks.log" | grep '^{' || status=1
    echo "== $* finished after $SECONDS s"
}

kernel_tests=()
for expression in "every_gradient and float32 and 70" "every_gradient and float32 and not 70" \
    "every_gradient and bfloat16 and 72" "every_gradient and bfloat16 and not 72" "every_gradient and not float32 and not bfloat16" \
    extreme "not every_gradient and not extreme and not interpreter"; do
    kernel_tests+=("tests/kuramoto/ops/test_cuda.py:$expression")
done
: >"$output_directory/tests.log"
: >"$output_directory/benchmarks.log"

case $mode in
quick)
    run_tests "${kernel_tests[@]}"
    timeout 70 "$python" scripts/benchmarks/tune_tiles.py 2>&1 | tee "$output_directory/tiles.log" || status=1
    run_benchmarks 45 fused_block
    ;;
full | tests)
    # Meanwhile, unrecorded runs of the suites that use torch.compile fill its cache in parallel.
    scratch_directory=$(mktemp -d)
    for suite in training_step finetuning; do
        for size in 135M 1B; do
            [ "$mode" = full ] && MODEL_SIZES=$size timeout 110 "$python" scripts/benchmarks/run.py $suite \
                --output "$scratch_directory/$suite-$size.json" >/dev/null 2>&1 &
        done
    done
    other_tests=("tests/linsys:cuda" "tests/kuramoto/modeling:cuda_graphs" "tests/kuramoto/modeling:cuda and not cuda_graphs")
    run_tests "${kernel_tests[@]}" "${other_tests[@]}" "tests/kuramoto/ops/test_step_graph.py:cuda" \
        "tests/kuramoto/inference/test_cuda.py:every_task" "tests/kuramoto/inference/test_cuda.py:not every_task"
    wait
    rm -r "$scratch_directory"
    ;;&
full | benchmarks)
    run_benchmarks $((470 - SECONDS)) generation coupled training_step finetuning linsys_basin linsys_training linsys_solving
    ;;
esac
exit $status
