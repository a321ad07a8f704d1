"""The R-CNNs' assignment and sampling against torchvision's, and SWN's cost in a step, on the coco workload.

python benchmarks/two_stage.py sampling
python benchmarks/two_stage.py swn
"""

import argparse
import os
import statistics
import sys
import tracemalloc
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.speed import MALLOC, count_resources, measure_call  # isort: skip

import torch
import workloads
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.models.detection.image_list import ImageList

import assignkit as ak
from assignkit.models import ModelSpec, create_model
from assignkit.models.rcnn.losses import RoIAssigner
from assignkit.training.defaults import resolve_config

WORKLOAD = workloads.WORKLOADS["coco"]


def measure_medians(calls, device, repeat_count):
    """Return the median milliseconds of each of `calls`, which run interleaved."""
    rounds = [[measure_call(call, device) for call in calls] for _ in range(repeat_count)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure_peak_megabytes(call):
    """Return the peak memory of tensors plus that of NumPy arrays, after a warm-up call."""
    call()
    tracemalloc.start()
    megabytes = count_resources(call)[0] + tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return megabytes


def create_proposals(boxes, anchors):
    """Return 2,000 proposals: the ground-truth `boxes`, 200 jittered copies of them, and random `anchors`."""
    sources = boxes[torch.randint(len(boxes), (200,))] if len(boxes) else anchors[:200]
    background = anchors[torch.randint(len(anchors), (1800 - len(boxes),))]
    return torch.cat([boxes, ak.ops.decode_boxes(sources, torch.randn_like(sources), [0.15] * 4), background])


def benchmark_sampling(device):
    """Time each stage from boxes, anchors and proposals to matches and samples."""
    boxes, labels, image = (x.to(device) for x in workloads.make_objects(WORKLOAD, 0))
    baseline, batch_size = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None), WORKLOAD.batch
    shapes = workloads.level_shapes(WORKLOAD.image_size, (4, 8, 16, 32, 64))
    images = ImageList(torch.empty(batch_size, 0, *WORKLOAD.image_size), [WORKLOAD.image_size] * batch_size)
    anchors = baseline.rpn.anchor_generator(images, [torch.empty(1, 0, *x, device=device) for x in shapes])
    targets = [{"boxes": boxes[image == i], "labels": labels[image == i] + 1} for i in range(batch_size)]
    proposals = [create_proposals(target["boxes"], anchors[0]) for target in targets]

    def run_baseline_rpn():
        return baseline.rpn.fg_bg_sampler(baseline.rpn.assign_targets_to_anchors(anchors, targets)[0])

    def run_baseline_roi():
        columns = ([target[key] for target in targets] for key in ("boxes", "labels"))
        return baseline.roi_heads.subsample(
            baseline.roi_heads.assign_targets_to_proposals(proposals, *columns)[1]
        )

    objects, grid = ak.Objects(boxes, labels, image, batch_size), ak.Grid.from_anchors(anchors[0], shapes)
    rpn_assigner = ak.create_assigner("maxiou", high=0.7, low=0.3, low_quality="torchvision")
    roi_assigner, rois = RoIAssigner.from_threshold(0.5), torch.stack(proposals)

    def run_rpn():
        return ak.ops.sample_priors(rpn_assigner(ak.Scene(objects, grid)), 256, 0.5)

    def run_roi():
        return ak.ops.sample_priors(roi_assigner(ak.Scene(objects, ak.Proposals(rois))), 512, 0.25)

    assert len(run_rpn().pairs) == sum(mask.sum() for mask in run_baseline_rpn()[0])
    assert run_roi().scene.valid.sum() == sum(map(len, run_baseline_roi()))
    print("| stage | ms | torchvision ms | speed-up | MB | torchvision MB |\n|---|" + "--:|" * 5)
    for name, call, baseline_call in [
        ("rpn", run_rpn, run_baseline_rpn),
        ("roi", run_roi, run_baseline_roi),
        ("both", lambda: (run_rpn(), run_roi()), lambda: (run_baseline_rpn(), run_baseline_roi())),
    ]:
        time, baseline_time = measure_medians([call, baseline_call], device, 7)
        memory = f"{measure_peak_megabytes(call):.0f} | {count_resources(baseline_call)[0]:.0f}"
        print(f"| {name} | {time:.1f} | {baseline_time:.1f} | {baseline_time / time:.1f}x | {memory} |")


def benchmark_swn(device, image_count):
    """Time the loss with backward, with and without SWN, and the `paper` RetinaNet on `image_count` images."""
    config, method = resolve_config({"method": "maxiou", "preset": "paper"}), ak.create_method("maxiou")
    strides, batch_size, image_size = config.network.strides, WORKLOAD.batch, WORKLOAD.image_size
    grid = ak.Grid(
        workloads.level_shapes(image_size, strides), strides, 0.0, method.head.anchors.boxes(strides)
    )
    boxes, labels, image = (x.to(device) for x in workloads.make_objects(WORKLOAD, 0))
    logits = torch.randn(batch_size, len(grid), WORKLOAD.classes, device=device).sub_(5.5).requires_grad_()
    deltas = torch.randn(batch_size, len(grid), 4, device=device).mul_(0.2).requires_grad_()
    predicted_boxes = ak.ops.decode_boxes(grid.boxes.to(device), deltas.detach(), [1] * 4)
    predictions = ak.Predictions(logits, predicted_boxes, deltas=deltas)
    scene = ak.Scene(ak.Objects(boxes, labels, image, batch_size), grid, predictions)
    plain_loss, swn_loss = (
        ak.create_loss("maxiou", WORKLOAD.classes, weighting=x).to(device) for x in (None, "swn")
    )
    optimizer = swn_loss.create_optimizer()
    for parameter in swn_loss.parameters():  # As in a trained network, many ReLUs change sign.
        parameter.data.normal_(std=0.1)

    def run_loss(loss):
        sum(loss(scene).values()).backward()
        logits.grad = deltas.grad = None

    calls = [
        lambda: run_loss(plain_loss),
        lambda: (run_loss(swn_loss), optimizer.step(), optimizer.zero_grad()),
    ]
    plain_memory, swn_memory = map(measure_peak_megabytes, calls)
    plain_time, swn_time = measure_medians(calls, device, 3)

    spec = ModelSpec(method=method, num_classes=WORKLOAD.classes, network=config.network, download=False)
    model, is_included = create_model("retinanet", spec).to(device), image < image_count
    images = torch.randint(255, (image_count, 3, *image_size), dtype=torch.uint8, device=device)
    objects = ak.Objects(boxes[is_included], labels[is_included], image[is_included], image_count)

    def run_step():
        sum(plain_loss.compute_stage_terms(model(images, image_size, objects)).values()).backward()

    step_time = min(measure_call(run_step, device) for _ in range(2)) * batch_size / image_count
    print(f"Loss without SWN: {plain_time:.0f} ms, {plain_memory:.0f} MB.")
    print(f"Loss with SWN: {swn_time:.0f} ms, {swn_memory:.0f} MB.")
    print(f"Step, extrapolated from {image_count} of {batch_size} images: {step_time:.0f} ms.")
    print(f"SWN adds {(swn_time - plain_time) / step_time:.2%} and {swn_memory - plain_memory:.0f} MB.")


if __name__ == "__main__":
    if not MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["sampling", "swn"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--images", type=int, default=1, help="the number of images in the timed model step")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if args.part == "sampling":
        benchmark_sampling(args.device)
    else:
        benchmark_swn(args.device, args.images)
