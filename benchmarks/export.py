"""Train models briefly, export them, and compare onnxruntime's detections with those of predict.

From the repository's root: python -m benchmarks.export DATA PHOTOS MODEL... [--set KEY=VALUE]
"""

import argparse
import tempfile

import assignkit as ak
from assignkit.data.images import find_images
from assignkit.runs.settings import parse_overrides
from tests.inference.onnx_comparison import measure_differences

IMAGE_COUNT = 10  # of the validation split, and as many photos

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("photos")
parser.add_argument("models", nargs="+")
parser.add_argument("--min-score", type=float, default=0.02)
parser.add_argument("--set", action="append", default=[])
arguments = parser.parse_args()

dataset = ak.read_dataset(arguments.data)
paths = [
    *map(dataset.split("val").get_path, range(IMAGE_COUNT)),
    *find_images(arguments.photos)[:IMAGE_COUNT],
]
settings = {"size": 320, "steps": 50, "precision": "fp32"} | parse_overrides(arguments.set)
for model in arguments.models:
    with tempfile.TemporaryDirectory() as directory:
        ak.train(dataset, directory, model=model, quiet=True, **settings)
        file = ak.export(directory, min_score=arguments.min_score).path
        differences = measure_differences(ak.load(directory, "cpu"), file, paths, arguments.min_score)
    pixels, score = differences.max(0)
    print(
        f"{model}: {len(differences)} detections, differing by at most {pixels:.2g} px and {score:.1g} in score",
        flush=True,
    )
