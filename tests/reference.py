"""Reads the outputs of published implementations into scenes."""

import json

import numpy as np
import torch

import assignkit as ak


class Reference(dict):
    """One file's tensors by key, with its `params` and the `scene` that they describe."""

    def __init__(self, shared, name):
        with np.load(shared / "reference" / f"{name}.npz") as file:
            super().__init__({key: torch.from_numpy(file[key]) for key in file if key != "params"})
            self.params = json.loads(str(file["params"]))
        shapes, strides = self["level_shapes"].tolist(), self["strides"].tolist()
        if not shapes:
            priors = None
        elif "point_offset" in self.params:
            priors = ak.Grid(shapes, strides, self.params["point_offset"])
        else:
            priors = ak.Grid.from_anchors(self["anchors"], shapes)
        inputs = [self[key].requires_grad_() for key in ("logits", "pred_boxes", "objectness") if key in self]
        objects = ak.Objects(self["gt_boxes"], self["gt_labels"], self["gt_image"], self.params["batch_size"])
        predictions = ak.Predictions(*inputs) if inputs else None
        self.scene = ak.Scene(objects, priors, predictions, image_size=tuple(self["image_size"].tolist()))

    @property
    def matched(self):
        """(B, N) with object indices within the batch. The file has them within each image."""
        matched = self["matched"].long()
        offsets = torch.searchsorted(self["gt_image"].long(), torch.arange(len(matched)))
        return torch.where(matched >= 0, matched + offsets[:, None], matched)


def assert_relative(actual, expected, tolerance=1e-4):
    """Assert that the maximum error and the error's norm are within `tolerance`, relative to those of `expected`."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max() + 1e-12
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-12
