"""The measurements of docs/detr.md.

    python benchmarks/detr.py loss                 the losses against transformers', with backward
    python benchmarks/detr.py pretrained DATA      facebook/detr-resnet-50 through both pipelines; DATA is COCO
    python benchmarks/detr.py initialization DATA  dense initialization against learned queries

`loss` takes its workloads from the baselines' harness, as speed.py does.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import assignkit as ak  # noqa: E402
from assignkit.runs.settings import parse_overrides  # noqa: E402
from tests.models.detr.transformers_baseline import (  # noqa: E402
    LossComparison,
    create_pretrained_run,
    predict_with_transformers,
)

INITIALIZATIONS = {
    "dense": {},
    "learned": {"detr.query_source": "learned", "detr.reference_source": "learned"},
}


def create_decoder_outputs(spec, seed, *, softmax):
    """Return a workload's objects, image sizes, and the logits and boxes of all its decoder layers."""
    import workloads

    columns = workloads.make_objects(spec, seed)
    layers = [
        workloads.Batch(spec.batch, spec.classes, spec.image_size, None, *columns) for _ in range(spec.layers)
    ]
    for index, layer in enumerate(layers):
        workloads.add_predictions(layer, "mid", 1000 * seed + index, spec.queries)
    logits = torch.stack([layer.logits for layer in layers])
    logits = torch.nn.functional.pad(logits, (0, int(softmax)))
    sizes = torch.tensor([spec.image_size] * spec.batch)
    return (
        ak.Objects(*columns, spec.batch),
        sizes,
        logits,
        torch.stack([layer.pred_boxes for layer in layers]),
    )


def time_losses(args):
    from benchmarks.speed import MALLOC, measure_call  # and puts the harness on the path
    from workloads import WORKLOADS  # isort: skip

    if not MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC)
    torch.set_num_threads(1)
    print("| loss | workload | ms | transformers ms | speed-up | difference |")
    print("|---|---|" + "--:|" * 4)
    for workload in args.workloads:
        for name, softmax in [("DETR", True), ("Deformable DETR", False)]:
            pair = LossComparison(
                *create_decoder_outputs(WORKLOADS[workload], args.seed, softmax=softmax), softmax=softmax
            )
            run_step, run_baseline_step = (
                partial(pair.compute_gradients, x) for x in (pair.compute_total, pair.compute_baseline_total)
            )
            difference = abs(run_step()[0] / run_baseline_step()[0] - 1)
            times = [
                (measure_call(run_step, "cpu"), measure_call(run_baseline_step, "cpu"))
                for _ in range(args.repeats)
            ]
            ms, baseline_ms = map(statistics.median, zip(*times, strict=True))
            cells = f"{ms:.1f} | {baseline_ms:.0f} | {baseline_ms / ms:.1f}x | {difference:.0e}"
            print(f"| {name} | {workload} | {cells} |", flush=True)


def evaluate_pretrained(args):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    dataset = ak.read_dataset(args.data)
    if "assignkit" in args.pipelines:
        scores = ak.evaluate(create_pretrained_run(dataset), dataset, quiet=True)
        print(f"assignkit: AP {scores.ap:.4f}, AP50 {scores.ap50:.4f}", flush=True)
    if "transformers" in args.pipelines:
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO(next(Path(args.data).rglob("instances_val*.json")))
            directory = dataset.split("val").get_path(0).parent
            files = {
                image_id: directory / image["file_name"] for image_id, image in ground_truth.imgs.items()
            }
            evaluator = COCOeval(ground_truth, ground_truth.loadRes(predict_with_transformers(files)), "bbox")
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        print(f"transformers and pycocotools: AP {evaluator.stats[0]:.4f}, AP50 {evaluator.stats[1]:.4f}")


def compare_initializations(args):
    shared = {"model": "efficient-detr", "size": 320, "epochs": args.epochs} | parse_overrides(args.set)
    dataset = ak.read_dataset(args.data)
    print("| initialization | seed | steps | AP | AP50 |\n|---|--:|--:|--:|--:|")
    for seed in args.seeds:
        for name, settings in INITIALIZATIONS.items():
            with tempfile.TemporaryDirectory() as out:
                run = ak.train(dataset, out, quiet=True, seed=seed, **shared | settings)
            print(f"| {name} | {seed} | {run.steps} | {run.ap:.3f} | {run.ap50:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(metadata=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = parser.add_subparsers(required=True)
    functions = {
        "loss": time_losses,
        "pretrained": evaluate_pretrained,
        "initialization": compare_initializations,
    }
    parsers = {name: jobs.add_parser(name) for name in functions}
    parsers["loss"].add_argument("--workloads", nargs="+", default=["detr", "detr-crowd"])
    parsers["loss"].add_argument("--seed", type=int, default=0)
    parsers["loss"].add_argument("--repeats", type=int, default=7)
    parsers["pretrained"].add_argument("data")
    parsers["pretrained"].add_argument(
        "--pipelines", nargs="+", default=["assignkit", "transformers"], choices=["assignkit", "transformers"]
    )
    parsers["initialization"].add_argument("data")
    parsers["initialization"].add_argument("--epochs", type=int, default=8)
    parsers["initialization"].add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parsers["initialization"].add_argument(
        "--set", action="append", default=[], help="key=value, for both initializations"
    )
    for name, options in parsers.items():
        options.set_defaults(job=functions[name])
    args = parser.parse_args()
    args.job(args)


if __name__ == "__main__":
    main()
