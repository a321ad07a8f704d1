"""Whole training on one GPU, data loading included: against an older checkout, YOLO11n and eager execution.

python benchmarks/gpu_training.py DATA [--baseline-src OLD_CHECKOUT/src] [--parts speed accuracy]

Every run is a new process, at 640 px and batch 16. Speed runs go one at a time and do not validate. Their rate
is measured from the end of the third epoch, when the image caches are full, to the end of the last one.
Accuracy runs share the GPU, and validate at their end.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SIZE, BATCH_SIZE, WARMUP_EPOCHS = 640, 16, 3
TIMEOUT_SECONDS = 100


class MeasurementDoneError(Exception):
    """Ends a training before its final validation."""


def compute_rate(epoch_ends, steps_per_epoch):
    """Return the images per second after the warm-up epochs."""
    measured = epoch_ends[WARMUP_EPOCHS - 1 :]
    return (len(measured) - 1) * steps_per_epoch * BATCH_SIZE / (measured[-1] - measured[0])


def train_assignkit(data, output_directory, settings):
    """Train with whichever assignkit is on the path, through the API that commit 09ac435 has too."""
    import torch

    import assignkit as ak

    dataset, epoch_ends, result = ak.read_dataset(data), [], {}
    steps_per_epoch = len(dataset.split("train")) // BATCH_SIZE

    def record_time(step):
        if step == 1 or step % steps_per_epoch == 0:
            torch.cuda.synchronize()
            result.setdefault("first_step_time", time.time())
            epoch_ends.extend([time.perf_counter()] if step % steps_per_epoch == 0 else [])

    trained = ak.train(
        dataset, output_directory, size=SIZE, batch_size=BATCH_SIZE, on_step=record_time, **settings
    )
    return result | {"rate": compute_rate(epoch_ends, steps_per_epoch), "ap": trained.ap}


def train_yolo(data, output_directory, settings):
    """Train YOLO11n with its default recipe, images in memory, and as many loader processes as assignkit."""
    import torch
    from ultralytics import YOLO

    import assignkit as ak
    from assignkit.analysis.compare.yolo_training import write_yolo_dataset
    from assignkit.runs.device import select_worker_count

    dataset, model, epoch_ends = ak.read_dataset(data), YOLO("yolo11n.yaml"), []

    def record_time(_):
        torch.cuda.synchronize()
        epoch_ends.append(time.perf_counter())
        if len(epoch_ends) == settings["epochs"]:
            raise MeasurementDoneError

    model.add_callback("on_train_epoch_end", record_time)
    try:
        model.train(
            data=write_yolo_dataset(dataset, Path(output_directory)),
            project=output_directory,
            imgsz=SIZE,
            batch=BATCH_SIZE,
            workers=select_worker_count(None, torch.device("cuda")),
            **{"cache": "ram", "val": False, "save": False, "plots": False, "warmup_epochs": 0},
        )
    except MeasurementDoneError:
        return {"rate": compute_rate(epoch_ends, len(dataset.split("train")) / BATCH_SIZE)}


def run_worker(trainer, data, environment=None, **settings):
    """Run `trainer` in a new process. Return its result, or None after printing why it failed."""
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            __file__,
            data,
            "--worker",
            trainer.__name__,
            directory,
            json.dumps(settings),
        ]
        start_time, log_path = time.time(), Path(directory, "log")
        with log_path.open("w") as log:
            options = {"env": os.environ | (environment or {}), "stdout": log, "stderr": log}
            try:
                subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS, **options)
            except subprocess.SubprocessError:
                print(
                    f"{trainer.__name__} {settings} failed:\n{log_path.read_text()[-1500:]}", file=sys.stderr
                )
                return None
        for line in log_path.read_text().splitlines():
            # A fallback must not pass as a graph run.
            if trainer is train_assignkit and ("disabled" in line or "failed their check" in line):
                print(line, file=sys.stderr)
                return None
        result = json.loads(Path(directory, "result.json").read_text())
        return result | {"seconds": time.time() - start_time, "start_time": start_time}


def print_row(name, result, target="", template=""):
    """Print a table row. `template` is formatted with the fields of `result`, which is None for a failed run."""
    print(f"| {name} | {'failed' if result is None else template.format(**result)} | {target} |", flush=True)


def measure_speed(data, baseline_src):
    with tempfile.TemporaryDirectory() as cache:
        result = run_worker(train_assignkit, data, {"TRITON_CACHE_DIR": cache}, epochs=30, eval_every=0)
    startup = result and {"seconds": result["first_step_time"] - result["start_time"]}
    print_row("first step, cold Triton cache", startup, "20 s", "{seconds:.1f} s")
    print_row("training", result, "", "{rate:.0f} images/s")
    baselines = [("YOLO11n", "2x", train_yolo, {}, {"epochs": 8})]
    if baseline_src:
        path = os.pathsep.join([str(Path(baseline_src).resolve()), os.environ.get("PYTHONPATH", "")])
        settings = {"epochs": 10, "eval_every": 0}
        baselines.insert(0, ("the baseline checkout", "4x", train_assignkit, {"PYTHONPATH": path}, settings))
    for name, target, trainer, environment, settings in baselines:
        baseline = run_worker(trainer, data, environment, **settings)
        ratio = result and baseline and baseline | {"ratio": result["rate"] / baseline["rate"]}
        print_row(f"against {name}", ratio, target, "{ratio:.1f}x its {rate:.0f} images/s")


def measure_default_run(data):
    template = "{rate:.0f} images/s, {seconds:.0f} s in all, AP {ap:.3f}"
    print_row("50 epochs, each validated", run_worker(train_assignkit, data), "", template)


def measure_accuracy(data, seed_count=3, epochs=15):
    def train_seed(cuda_graph, seed):
        settings = {"epochs": epochs, "eval_every": 0, "workers": 1, "cuda_graph": cuda_graph, "seed": seed}
        return run_worker(train_assignkit, data, {"OMP_NUM_THREADS": "1"}, **settings)

    with ThreadPoolExecutor(2 * seed_count) as pool:
        runs = {mode: pool.map(train_seed, [mode] * seed_count, range(seed_count)) for mode in (True, False)}
        for cuda_graph, results in runs.items():
            scores = [result["ap"] for result in results if result]
            summary = None
            if len(scores) == seed_count:
                summary = {"mean": statistics.mean(scores), "deviation": statistics.stdev(scores)}
            name = f"AP after {epochs} epochs, {'graph' if cuda_graph else 'eager'}, {seed_count} seeds"
            print_row(name, summary, "equal within noise", "{mean:.3f} ± {deviation:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--baseline-src", help="the src directory of the checkout to compare with")
    parts = ["speed", "accuracy", "default"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        name, directory, settings = args.worker
        result = globals()[name](args.data, Path(directory, "run"), json.loads(settings))
        Path(directory, "result.json").write_text(json.dumps(result))
        return
    print(f"| {SIZE} px, batch {BATCH_SIZE} | Measured | Target |\n|---|--:|--:|", flush=True)
    if "speed" in args.parts:
        measure_speed(args.data, args.baseline_src)
    if "accuracy" in args.parts:
        measure_accuracy(args.data)
    if "default" in args.parts:
        measure_default_run(args.data)


if __name__ == "__main__":
    main()
