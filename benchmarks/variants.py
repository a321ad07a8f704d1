"""Train variants of the dense model for equal steps, and report their validation AP and their latency in onnxruntime.

    python benchmarks/variants.py DATA OUT "" nms_free=true --set size=320 --set epochs=5

A variant is a list of settings, separated by spaces. A run that is already in OUT is reused. Latency is the median CPU
time of the whole graph on one validation image, on one thread, with the variants taking turns.
"""

import argparse
from pathlib import Path
from time import process_time

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

import assignkit as ak
from assignkit.runs.settings import parse_overrides

IMAGE_COUNT = 40

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("out", type=Path)
parser.add_argument("variants", nargs="+")
parser.add_argument("--set", action="append", default=[])
arguments = parser.parse_args()

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
split, results, sessions = ak.read_dataset(arguments.data).split("val"), {}, {}
for variant in arguments.variants:
    directory = arguments.out / (variant.replace(" ", ",") or "default")
    settings = {"eval_every": 0} | parse_overrides([*arguments.set, *variant.split()])
    results[variant] = ak.train(arguments.data, directory, resume=directory.exists(), quiet=True, **settings)
    if not (directory / "model.onnx").exists():
        ak.export(directory)
    sessions[variant] = onnxruntime.InferenceSession(directory / "model.onnx", options)

size, seconds = ak.load(directory).config.inference_size, {variant: [] for variant in sessions}
for index in range(min(IMAGE_COUNT, len(split))):
    image = ImageOps.contain(Image.open(split.get_path(index)).convert("RGB"), (size, size))
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None]
    for variant, session in sessions.items():
        start_time = process_time()
        session.run(None, {"images": pixels})
        seconds[variant].append(process_time() - start_time)

for variant, result in results.items():
    parameter_count = sum(parameter.numel() for parameter in ak.load(result.run).model.parameters())
    print(
        f"{variant or 'default'}: {result.steps} steps, AP {result.ap:.3f}, AP50 {result.ap50:.3f}, "
        f"{parameter_count / 1e6:.1f} M parameters, {1000 * np.median(seconds[variant]):.1f} ms"
    )
