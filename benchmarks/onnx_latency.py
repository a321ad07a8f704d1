"""The latency of exported models in onnxruntime, on one CPU thread, alternating between the models.

python benchmarks/onnx_latency.py IMAGES MODEL.onnx... [--size 320]
"""

import argparse
from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from assignkit.data.images import find_images

IMAGE_COUNT = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--size", type=int, default=320, help="the long side of the input, in pixels")
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {path: onnxruntime.InferenceSession(path, options) for path in arguments.models}
    durations = {path: [] for path in sessions}
    for image_path in find_images(arguments.images)[:IMAGE_COUNT]:
        image = ImageOps.contain(Image.open(image_path).convert("RGB"), (arguments.size, arguments.size))
        inputs = {"images": np.asarray(image, np.float32).transpose(2, 0, 1)[None].copy()}
        for path, session in sessions.items():
            start = perf_counter()
            session.run(None, inputs)
            durations[path].append(perf_counter() - start)
    for path, samples in durations.items():
        print(f"{path}: median {1000 * median(samples):.1f} ms, maximum {1000 * max(samples):.1f} ms")


if __name__ == "__main__":
    main()
