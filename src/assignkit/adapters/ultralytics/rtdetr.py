"""The matcher of Ultralytics' RT-DETR."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from assignkit.adapters.compatibility import HeadSpec
from assignkit.adapters.patching import PatchSet
from assignkit.adapters.queries import QUERY_HEAD, convert_query_matches, create_query_scenes, match_layers
from assignkit.adapters.verification import find_hook_change
from assignkit.structures import Scene
from assignkit.structures.compile_utils import run_eagerly

MATCHER_PARAMETERS = "pred_bboxes pred_scores gt_bboxes gt_cls gt_groups"


class RTDETRBranch:
    """Replaces the `matcher` of `native`, the framework's criterion, for the `Criterion` `parent`."""

    is_comparable, keeps_assigner = True, False

    def __init__(self, parent: Any, native: Any) -> None:
        self._parent, self._native, self._matcher = parent, native, getattr(native, "matcher", None)

    def get_head_spec(self, has_features: bool) -> HeadSpec:
        gains = getattr(self._matcher, "cost_gain", {})
        names = {"class": "class_weight", "bbox": "l1_weight", "giou": "giou_weight"}
        options = {option: gains[key] for key, option in names.items() if key in gains}
        return replace(QUERY_HEAD, num_classes=self._parent.model.model[-1].nc, native_options=options)

    def find_hook_change(self) -> str | None:
        return find_hook_change(self._matcher, "forward", MATCHER_PARAMETERS)

    def install_hooks(self, patches: PatchSet, is_equal: bool) -> None:
        if self._parent.handle.first_stage.is_observer:
            patches.observe_calls(self._matcher, "forward", self._record_native)
        else:
            patches.set_attribute(self._native, "matcher", self)

    @run_eagerly
    def __call__(self, *inputs: Any) -> list[tuple[Tensor, Tensor]]:
        """Return the matches of each layer and image, with object indices that count through the batch."""
        scenes, parent = self._create_scenes(*inputs), self._parent
        pairs = match_layers(parent.handle.first_stage, scenes, -1, parent.model.training)
        (batch_size, query_count), (slot, order) = scenes[0].shape, pairs.slot.cpu().sort()
        sizes = torch.bincount(slot // query_count, minlength=len(scenes) * batch_size).tolist()
        queries, objects = slot % query_count, pairs.owner.cpu()[order]
        return list(zip(queries.split(sizes), objects.split(sizes), strict=True))

    def _record_native(self, matches: Any, *inputs: Any) -> None:
        scene, counts = self._create_scenes(*inputs[:5])[-1], inputs[4]
        local = [(query, row - sum(counts[:i])) for i, (query, row) in enumerate(matches[-len(counts) :])]
        stage, training = self._parent.handle.first_stage, self._parent.model.training
        stage.record_result(convert_query_matches(scene, local), training)

    def _create_scenes(self, boxes: Tensor, logits: Tensor, *targets: Any) -> list[Scene]:
        parent, outputs = self._parent, [x.reshape(-1, *x.shape[-3:]) for x in (logits, boxes)]
        return create_query_scenes(outputs[0], outputs[1], targets, parent.image_size, parent.handle.progress)
