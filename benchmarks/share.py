"""The fraction of a ResNet-50 training step that assignment and loss take, on the coco workload.

    python benchmarks/share.py [--methods atss autoassign] [--device cuda] [--images 16]

The model is each method's `paper` one, untrained. A step is forward, loss, backward and SGD's update. The loss is
timed again by itself, on the same predictions, with its backward pass.
"""

import argparse
import statistics
import sys
from dataclasses import fields, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.speed import measure_call  # isort: skip

import torch
import workloads as synthetic

import assignkit as ak
from assignkit.models import ModelSpec, create_model
from assignkit.runs.device import create_autocast, keep_freed_memory, select_dtype
from assignkit.training.defaults import resolve_config

SPEC = synthetic.WORKLOADS["coco"]


def detach_predictions(scene):
    """Return `scene` with its predictions as autograd leaves."""
    outputs = {field.name: getattr(scene.predictions, field.name) for field in fields(scene.predictions)}
    leaves = {name: x.detach().requires_grad_() for name, x in outputs.items() if torch.is_tensor(x)}
    return scene.replace(predictions=replace(scene.predictions, **leaves))


def measure_method(name, device, images, repeats):
    """Return the milliseconds of the step and of the loss alone."""
    config, method = resolve_config({"method": name, "preset": "paper"}), ak.create_method(name)
    spec = ModelSpec(method=method, num_classes=SPEC.classes, network=config.network, download=False)
    model, loss = create_model(config.model, spec).to(device), method.make_loss(SPEC.classes).to(device)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.0, 0.9)
    boxes, labels, image = synthetic.make_objects(SPEC, 0)
    objects = ak.Objects(*(x[image < images] for x in (boxes, labels, image)), images).to(device)
    pixels = torch.randint(255, (images, 3, *SPEC.image_size), dtype=torch.uint8, device=device)
    scenes = {}

    def run_step():
        with create_autocast(pixels.device, select_dtype("auto", pixels.device)):
            scenes.update(model(pixels, SPEC.image_size, objects, 0.5))
        sum(loss.compute_stage_terms(scenes).values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run_loss():
        sum(loss(detach_predictions(scenes["dense"])).values()).backward()

    run_step()
    return [
        statistics.median(measure_call(call, device) for _ in range(repeats)) for call in (run_step, run_loss)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", default=ak.list_methods())
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--images", type=int, default=SPEC.batch)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    keep_freed_memory()
    print("| method | step, ms | assignment and loss, ms | fraction |\n|---|--:|--:|--:|")
    for name in args.methods:
        step_ms, loss_ms = measure_method(name, args.device, args.images, args.repeats)
        print(f"| `{name}` | {step_ms:.0f} | {loss_ms:.1f} | {loss_ms / step_ms:.2%} |", flush=True)


if __name__ == "__main__":
    main()
