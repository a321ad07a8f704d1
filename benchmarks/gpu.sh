#!/usr/bin/env bash
# Every CUDA test and GPU figure, most important first:  benchmarks/gpu.sh [PART...]
# The default parts are limited to 570 seconds in total. The parts loader, methods, share and stages are optional.
# Logs go to $OUT (default: runs/gpu), and the tables are printed at the end. A part that fails does not stop the others.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 YOLO_OFFLINE=true
export ASSIGNKIT_SHARED="${ASSIGNKIT_SHARED:-../shared}"
output_directory="${OUT:-runs/gpu}"
data="${AQUARIUM:-$ASSIGNKIT_SHARED/data/aquarium}"

run_tests() {
    OMP_NUM_THREADS=1 ASSIGNKIT_SEEDS=4 timeout 150 python -m pytest --numprocesses auto --tb=short \
        tests/kernels tests/methods tests/models tests/data tests/training tests/engine tests/inference tests/runs \
        -k "(cuda or kernels or triton or test_graph_runner) and not cpu and not compile"
}
run_kernels() { timeout 180 python benchmarks/gpu_kernels.py; }
run_training() {  # The baseline is the last commit without CUDA graphs.
    local baseline="${BASELINE_SRC:-$output_directory/baseline/src}"
    [ -d "$baseline" ] || { mkdir -p "$baseline" && git archive 09ac435:src | tar -x -C "$baseline"; } || return
    timeout 240 python benchmarks/gpu_training.py "$data" --baseline-src "$baseline"
}
run_loader() { python benchmarks/loader.py "$data" --device cuda --workers 8; }
run_methods() { python benchmarks/speed.py --device cuda --workloads coco yolo crowd lvis detr detr-crowd extremes; }
run_share() { python benchmarks/share.py --device cuda; }
run_stages() {
    python benchmarks/two_stage.py sampling --device cuda && python benchmarks/two_stage.py swn --device cuda --images 16
}

mkdir -p "$output_directory"
python -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || exit 1
[ $# -gt 0 ] || set -- tests kernels training
status=0
for part in "$@"; do
    echo "Running $part" >&2
    "run_$part" >"$output_directory/$part.txt" 2>&1 || { status=1 && echo "$part failed: see $output_directory/$part.txt"; }
done
for part in "$@"; do
    echo
    grep -E '^\||^FAILED|^ERROR|[0-9]+ (passed|failed)| ms$' "$output_directory/$part.txt" | cut -c1-160
done
exit $status
