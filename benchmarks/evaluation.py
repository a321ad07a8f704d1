"""CPU time of `evaluate` on the validation images of DATA, repeated to 5,000. Run it on two checkouts to compare.

python benchmarks/evaluation.py RUN DATA [IMAGE_COUNT]
"""

import sys
from dataclasses import replace
from time import process_time

import numpy as np

import assignkit as ak

run, dataset = ak.load(sys.argv[1], "cpu"), ak.read_dataset(sys.argv[2])
image_count, val = int(sys.argv[3]) if len(sys.argv) > 3 else 5000, dataset.split("val")
repeated = replace(val.take(np.arange(image_count) % len(val)), ids=np.arange(image_count))
ak.evaluate(run, replace(dataset, splits={"val": val.take(np.arange(1))}), quiet=True)  # warm-up
started = process_time()
scores = ak.evaluate(run, replace(dataset, splits={"val": repeated}), quiet=True)
print(f"{process_time() - started:.2f} s for {image_count} images, AP {scores.ap:.3f}")
