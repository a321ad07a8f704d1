"""mmdet's assigner `AssignKit`. Importing this module, as `custom_imports` does, registers it."""

from contextlib import suppress
from typing import Any, Literal, get_args

import torch
from mmdet.models.task_modules import AssignResult, BaseAssigner
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from mmengine.logging import MessageHub
from torch import Tensor

from assignkit import ops
from assignkit.adapters.attachment import Attachment
from assignkit.adapters.compatibility import AttachOptions, HeadSpec, create_stage
from assignkit.adapters.convert import GridCache, add_predictions, convert_to_logits
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.ops.grid_recovery import recover_grid
from assignkit.structures import Assignment, Grid, Objects, Proposals, Scene

ScoreFormat = Literal["logits", "softmax", "probabilities", "roots"]

ARGUMENT_NAMES = ("pred_instances", "gt_instances", "gt_instances_ignore", "alpha", "beta")


@TASK_UTILS.register_module()
class AssignKit(BaseAssigner):
    """A method for any head that calls an assigner: `dict(type="AssignKit", method="atss", topk=9)`.

    Args:
        method: A hard method's name. `options` are its options.
        scores: What the head passes: sigmoid "logits", "softmax" logits, "probabilities", or their square "roots".
            The formats of YOLOX, RTMDet and TOOD are inferred from their calling conventions.

    Attributes:
        handle: The last image's scene and assignment, and the counts.
    """

    def __init__(self, method: str, scores: ScoreFormat | None = None, **options: Any) -> None:
        if scores not in (None, *get_args(ScoreFormat)):
            raise create_unknown_name_error("score format", scores, get_args(ScoreFormat))
        reason = "an mmdet assigner only selects positives for the head's loss"
        head = HeadSpec(title="an mmdet head", num_classes=1, fixed_loss_reason=reason)
        self._stage = create_stage(head, AttachOptions(method, options))
        self._score_format, self._grids = scores, GridCache()
        self.handle = Attachment({"head": self._stage})

    def assign(self, *args: Any, **kwargs: Any) -> AssignResult:
        """Assign one image. It accepts the argument order of every head."""
        has_level_sizes = len(args) > 1 and isinstance(args[1], list | tuple)  # as in ATSSHead
        inputs = dict(zip(ARGUMENT_NAMES, args[:1] + args[1 + has_level_sizes :], strict=False)) | kwargs
        for name in sorted(inputs.keys() & {"alpha", "beta"}):
            if (value := getattr(self._stage.loss.method, name, None)) not in (None, inputs[name]):
                raise InputError(f"train_cfg has {name}={inputs[name]}, but the method has {value}.")
        hub = MessageHub.get_current_instance()
        if hub.get_info("max_iters") and hub.get_info("iter") is not None:
            self.handle.progress = min(1.0, hub.get_info("iter") / hub.get_info("max_iters"))
        inferred_format = "probabilities" if "alpha" in inputs else "logits" if args else "roots"
        scene = self._create_scene(inputs, self._score_format or inferred_format)
        try:
            assignment = self._stage.assign(scene, False)
        except InputError as error:
            raise InputError(f"{self._stage.name} cannot use this head's inputs. {error}") from None
        assignment = _ignore_outside_positives(assignment) if has_level_sizes else assignment
        return _convert_assignment(self._stage.record_result(assignment, True), len(inputs["gt_instances"]))

    def _create_scene(self, inputs: dict[str, Any], score_format: str) -> Scene:
        predicted, meta = inputs["pred_instances"], inputs.get("img_meta")
        has_queries, size = "priors" not in predicted, meta and tuple(meta["img_shape"][:2])
        if has_queries and self._score_format is None:
            raise InputError("For a DETR head, pass scores='softmax', or 'logits' for a sigmoid class loss.")
        priors = Proposals(predicted.bboxes[None]) if has_queries else self._get_priors(predicted.priors)
        objects = _create_objects(inputs["gt_instances"], inputs.get("gt_instances_ignore"))
        scene = Scene(objects, priors, None, size, progress=self.handle.progress)
        if "bboxes" not in predicted or "scores" not in predicted:
            return scene
        scores, boxes = predicted.scores.detach()[None], get_box_tensor(predicted.bboxes).detach()[None]

        def compute_logits() -> Tensor:
            if score_format in ("logits", "softmax"):
                return scores
            return convert_to_logits(scores.float().square() if score_format == "roots" else scores)

        scene, softmax = scene.replace(priors=None) if has_queries else scene, score_format == "softmax"
        return add_predictions(scene, scores.shape[2] - softmax, compute_logits, boxes, softmax=softmax)

    def _get_priors(self, priors: Tensor) -> Grid | Proposals:
        """Heads omit the priors in an image's padding, so the grid is recovered for each image size."""
        priors = get_box_tensor(priors)
        if priors.dim() == 2 and priors.shape[1] == 4 and (count := priors.shape[0]) > 1:
            samples = torch.cat([priors[row] for row in (0, 1, count // 2, -1)]).tolist()
            if abs(samples[1] + samples[3] - samples[5] - samples[7]) < 0.1:  # The first two share a row.
                with suppress(InputError):
                    return self._grids.get((count, priors.device, *samples), lambda: recover_grid(priors))
        return Proposals(priors[None])


def _create_objects(instances: Any, regions: Any) -> Objects:
    """Return the objects of one image, followed by its ignore regions."""
    boxes, labels, ignore = get_box_tensor(instances.bboxes), instances.labels, None
    if regions:
        boxes = torch.cat([boxes, get_box_tensor(regions.bboxes)])
        labels = torch.cat([labels, labels.new_zeros(len(regions))])
        ignore = torch.arange(len(boxes), device=boxes.device) >= len(instances)
    return Objects(boxes, labels, torch.zeros_like(labels), 1, ignore)


def _convert_assignment(assignment: Assignment, object_count: int) -> AssignResult:
    scene, overlaps = assignment.scene, assignment.quality[0]
    labels = torch.cat([scene.objects.labels, scene.objects.labels.new_full((2,), -1)])[assignment.matched[0]]
    if isinstance(scene.priors, Proposals) and object_count:  # Samplers read the negatives' highest IoU too.
        overlaps = ops.iou(scene.reference_boxes[0], scene.objects.boxes[:object_count, None]).amax(0)
    result = AssignResult(object_count, assignment.matched[0] + 1, overlaps, labels)
    result.assign_metrics = assignment.quality[0]
    return result


def _is_inside_object(pair: ops.PairView) -> Tensor:
    return ops.is_inside_box(ops.compute_centers(pair.prior_box), pair.object_box)


def _ignore_outside_positives(assignment: Assignment) -> Assignment:
    """Ignore the positives whose center is outside their box, because the head's centerness is NaN there."""
    pairs, mask = assignment.padded_pairs, assignment.ignored_mask
    is_inside = ops.evaluate_pairs(assignment.scene, pairs, _is_inside_object).bool()
    ignored = assignment.matched >= 0 if mask is None else mask | (assignment.matched >= 0)
    return assignment.replace(pairs=pairs.restrict(is_inside), ignored=ignored)
