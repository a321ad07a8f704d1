"""The second stage of an R-CNN. Its labels count from 1, and its first logit is the background's."""

from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.roi_heads import RoIHeads

from assignkit.adapters.compatibility import AttachOptions, HeadSpec, create_stage
from assignkit.adapters.convert import compute_local_matches, convert_local_matches
from assignkit.adapters.patching import Adapter
from assignkit.adapters.stage import Stage
from assignkit.adapters.torchvision.pyramid import create_objects, get_matcher_options
from assignkit.adapters.verification import create_probe_objects, find_hook_change
from assignkit.errors import InputError
from assignkit.methods.weightings import WEIGHTINGS, SamplerConfig, StageSpec
from assignkit.models.rcnn.losses import ROI_STDS, RoIAssigner
from assignkit.ops.boxes import decode_boxes
from assignkit.structures import Assignment, Objects, Predictions, Proposals, Scene
from assignkit.structures.compile_utils import run_eagerly

SMOOTH_L1_BETA = 1 / 9
TERM_NAMES = {"cls": "loss_classifier", "bbox": "loss_box_reg"}
ROI_HEAD = HeadSpec("the RoI head", 1, has_grid=False, has_predictions=False)


def find_roi_change(heads: Any, weighting_name: str | None) -> str | None:
    """Return how a method of `heads` that the adapter replaces or relies on has changed, or None."""
    hooks = {"assign_targets_to_proposals": "proposals gt_boxes gt_labels"}
    if weighting_name is not None:
        hooks |= {"forward": "features proposals image_shapes targets", "subsample": "labels"}
        hooks["select_training_samples"] = "proposals targets"
    return next(filter(None, (find_hook_change(heads, *hook, RoIHeads) for hook in hooks.items())), None)


def create_roi_stage(heads: Any, requested: AttachOptions, weighting_name: str | None) -> Stage:
    """Return the stage of `heads`, a `RoIHeads`, with either a method or a weighting."""
    options = get_matcher_options(heads.proposal_matcher)
    if weighting_name is None:
        reason = "the RoI head keeps its loss unless a weighting is named"
        return create_stage(replace(ROI_HEAD, native_options=options, fixed_loss_reason=reason), requested)
    weighting, sampler = WEIGHTINGS.create(weighting_name, {}), heads.fg_bg_sampler
    if requested.method is not None:
        raise InputError("A weighting uses the RoI head's native assigner. Set its thresholds in the model.")
    if not weighting.supports_softmax or weighting.requires_variances:
        missing = "variances" if weighting.requires_variances else "sigmoid scores"
        raise InputError(f"The weighting {weighting_name} requires {missing}, which the RoI head lacks.")
    assigner = RoIAssigner(**options, beta=SMOOTH_L1_BETA)
    config = SamplerConfig(sampler.batch_size_per_image, sampler.positive_fraction)
    spec = StageSpec(assigner.compute_loss_terms, config)
    loss = weighting.create_loss(assigner, heads.box_predictor.cls_score.out_features - 1, spec)
    return Stage(weighting_name, loss, replaces_loss=True, spec=weighting_name)


class RoIMatcher:
    """Assigns the proposals for `parent`. With a weighting, it also samples them and replaces two loss terms."""

    def __init__(self, parent: Adapter) -> None:
        self._parent, self._heads = parent, parent.model.roi_heads
        self._step: dict[str, Any] = {}  # what the hooks collect during one forward pass

    @property
    def _stage(self) -> Stage:
        return self._parent.handle.stages["roi"]

    def run_probe(self, matcher: Any = None) -> dict[str, Tensor]:
        """Return the targets that `matcher`, or this object, assigns to shifted copies of the test objects."""
        boxes = create_probe_objects(1).boxes
        shifts = torch.linspace(0, 0.6, 20)[:, None, None] * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        args = [(boxes + shifts).flatten(0, 1)], [boxes], [torch.arange(len(boxes)) + 1]
        (index,), (labels,) = (matcher or self).assign_targets_to_proposals(*args)
        return {"the RoIs' labels": labels, "the RoIs' objects": index * (labels > 0)}

    def install_hooks(self) -> None:
        patches = self._parent.patches
        if self._stage.is_observer:
            return patches.observe_calls(self._heads, "assign_targets_to_proposals", self._record_native)
        patches.set_attribute(self._heads, "assign_targets_to_proposals", self.assign_targets_to_proposals)
        if self._stage.replaces_loss:
            patches.set_attribute(self._heads, "subsample", self._subsample)
            patches.set_attribute(self._heads, "forward", self._forward)

    @run_eagerly
    def assign_targets_to_proposals(
        self, proposals: list[Tensor], boxes: list[Tensor], labels: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return for each image the proposals' object indices, and their labels: 0 for background, -1 if ignored."""
        if self._stage.replaces_loss:
            assignment = self._sample_rois(create_objects(boxes, [image - 1 for image in labels]), proposals)
        else:
            scene = self._create_scene(create_objects(boxes, labels), proposals)
            assignment = self._stage.assign(scene, self._heads.training)
        # Rows -2 and -1 of this table are the labels of ignored and background priors.
        table = torch.cat([*labels, torch.tensor([-1, 0], device=proposals[0].device)]).long()
        rows = [slice(len(image)) for image in proposals]
        index, classes = compute_local_matches(assignment).clamp(min=0), table.take(assignment.matched)
        return list(map(getitem, index, rows)), list(map(getitem, classes, rows))

    def _record_native(self, result: Any, proposals: list[Tensor], *targets: Any) -> None:
        matches = [index.where(classes > 0, classes - 1) for index, classes in zip(*result, strict=True)]
        scene = self._create_scene(create_objects(*targets[:2]), proposals)
        assignment = convert_local_matches(scene, pad_sequence(matches, True, -2))
        self._stage.record_result(assignment, self._heads.training)

    def _subsample(self, labels: list[Tensor]) -> list[Tensor]:
        return [(image >= 0).nonzero().squeeze(1) for image in labels]

    def _sample_rois(self, objects: Objects, proposals: list[Tensor]) -> Assignment:
        """Return the assignment in which the proposals that the weighting does not sample are ignored."""
        loss: Any = self._stage.loss
        self._step["objects"], heads, scene = objects, self._heads, self._create_scene(objects, proposals)
        if loss.weighting.samples_by_loss:
            with torch.no_grad():
                pooled = heads.box_roi_pool(self._step["features"], proposals, self._step["sizes"])
                scene = self._add_outputs(scene, proposals, *heads.box_predictor(heads.box_head(pooled)))
        return loss.sample_priors(scene)

    @run_eagerly
    def _forward(self, features: Any, proposals: list[Tensor], image_shapes: Any, targets: Any = None) -> Any:
        heads = self._heads
        if not heads.training:
            return type(heads).forward(heads, features, proposals, image_shapes, targets)
        step = self._step = {"features": features, "sizes": image_shapes}
        try:
            with (
                heads.box_roi_pool.register_forward_pre_hook(lambda _, args: step.update(sampled=args[1])),
                heads.box_predictor.register_forward_hook(lambda *call: step.update(outputs=call[2])),
            ):
                result, losses = type(heads).forward(heads, features, proposals, image_shapes, targets)
        finally:
            self._step = {}
        scene = self._create_scene(step["objects"], step["sampled"])
        scene = self._add_outputs(scene, step["sampled"], *step["outputs"])
        terms = self._stage.compute_loss_terms(scene, self._parent.model)
        return result, losses | {TERM_NAMES.get(name, f"loss_{name}"): value for name, value in terms.items()}

    def _create_scene(self, objects: Objects, proposals: list[Tensor]) -> Scene:
        sizes = list(map(len, proposals))
        valid = None if min(sizes) == max(sizes) else torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
        boxes = pad_sequence(proposals, batch_first=True)
        return Scene(objects, Proposals(boxes), valid=valid, progress=self._parent.handle.progress)

    def _add_outputs(self, scene: Scene, proposals: list[Tensor], logits: Tensor, deltas: Tensor) -> Scene:
        """Add the head's flat outputs, with the background last and with the box of each proposal's own class."""
        sizes, matched = list(map(len, proposals)), self._stage.loss.method(scene).matched
        logits, deltas = (pad_sequence(list(x.split(sizes)), batch_first=True) for x in (logits, deltas))
        labels = nn.functional.pad(scene.objects.labels + 1, (0, 2))[matched]
        deltas = deltas.gather(2, 4 * labels[..., None] + torch.arange(4, device=scene.device)).float()
        deltas = deltas / (deltas.new_tensor(self._heads.box_coder.weights) * deltas.new_tensor(ROI_STDS))
        boxes = decode_boxes(scene.reference_boxes.float(), deltas, ROI_STDS)
        return replace(scene, predictions=Predictions(logits.roll(-1, 2), boxes, deltas=deltas, softmax=True))
