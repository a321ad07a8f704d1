"""Draws assignment.jpg, the README's picture, from a directory that `assignkit demo` wrote.

python docs/picture.py runs/demo-1
"""

import io
import sys
from pathlib import Path

from PIL import Image

import assignkit as ak
from assignkit.analysis.model_inputs import compute_scenes, read_batch

TITLES = {"fcos": "FCOS", "atss": "ATSS", "simota": "SimOTA"}

run, val = ak.load(Path(sys.argv[1], "run"), "cpu"), ak.read_dataset(Path(sys.argv[1], "data")).split("val")
batch = read_batch(run, val, range(len(val)))
scene = compute_scenes(run, batch)["dense"]
assignments = {f"{title}, as published": ak.create_assigner(name)(scene) for name, title in TITLES.items()}
assignments["AutoAssign, min_positives=1"] = run.loss.assign(scene)

# Of the images in which FCOS leaves an object unassigned, the one with the most classes.
objects, is_unassigned = scene.objects, assignments["FCOS, as published"].unassigned
rows = [objects.image == image for image in range(len(val))]
index = max(
    range(len(val)), key=lambda i: (is_unassigned[rows[i]].any(), len(objects.labels[rows[i]].unique()))
)
figure = ak.plot(assignments, scene, batch.images, index=index)
figure.set_size_inches(12.4, 3.95)
figure.suptitle("Which points learn from which object. A red ring marks an object that none learns.")
figure.savefig(buffer := io.BytesIO(), dpi=120)
Image.open(buffer).convert("RGB").save(Path(__file__).with_name("assignment.jpg"), quality=80, subsampling=0)
