"""The presets of each model by name, as overrides of the defaults of `Config`."""

from typing import Any

from assignkit.training.presets import dense, detr, rcnn

PRESETS = dense.PRESETS | rcnn.PRESETS | detr.PRESETS

# Overrides by (method, preset). MAL's schedule has the default milestones, at 90,000 and 120,000 steps.
METHOD_PRESETS: dict[tuple[str, str], dict[str, Any]] = {("mal", "paper"): {"epochs": None, "steps": 135_000}}

# Overrides of every preset for oriented boxes. Those of adjacent objects overlap less than upright boxes do, and an
# error in the angle lowers the IoU of duplicates.
ORIENTED_DEFAULTS: dict[str, Any] = {"detect.nms_iou": 0.4}
