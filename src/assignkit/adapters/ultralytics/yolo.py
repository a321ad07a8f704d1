"""The assigner and the detection loss of one YOLO head."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torchvision.ops import box_convert
from ultralytics.utils.loss import PoseLoss26, v8DetectionLoss, v8OBBLoss, v8PoseLoss, v8SegmentationLoss

from assignkit.adapters import convert
from assignkit.adapters.compatibility import HeadSpec
from assignkit.adapters.patching import PatchSet
from assignkit.adapters.stage import Stage
from assignkit.adapters.verification import find_hook_change
from assignkit.errors import InputError
from assignkit.losses.yolo import FusedYOLOLoss
from assignkit.structures import Assignment, Grid, Objects, Predictions, Scene
from assignkit.structures.assignment import IGNORED
from assignkit.structures.compile_utils import run_eagerly

# Other subclasses may read the dense targets, or pass further inputs to the assigner.
FUSABLE_CLASSES = v8DetectionLoss, v8OBBLoss, v8SegmentationLoss, v8PoseLoss, PoseLoss26
MIN_ORIENTED_SIDE = 2  # pixels; the framework's loss drops thinner oriented objects
NATIVE_PARTS = "assigner", "bce", "bbox_loss"
ASSIGNER_PARAMETERS = "pd_scores pd_bboxes anc_points gt_labels gt_bboxes mask_gt anc_strides extra"

LossResult = tuple[Any, Tensor, dict[str, Tensor]]  # the dense targets, the losses, and the terms to log


class YOLOBranch:
    """Replaces the assigner of `native`, the criterion of one head, and where possible its detection loss.

    Attributes:
        keeps_assigner: True for segmentation and pose, where no method equals the native assigner. Their losses also
            count positives whose soft target is 0, which `torch.topk` selects in an unspecified order.
        is_comparable: Whether anything is replaced without a method, and must therefore be verified.
    """

    topk = topk2 = alpha = beta = property()  # Setting these would have no effect, so it raises.

    def __init__(self, parent: Any, native: Any, name: str) -> None:
        self._parent, self._native, self._name = parent, native, name
        self._assigner, self._bce, _ = self._installed_parts = self._get_parts()
        self._grids, self._fused_loss = convert.GridCache(), FusedYOLOLoss()
        self._strides = parent.model.model[-1].stride.tolist()
        self._is_oriented = isinstance(native, v8OBBLoss)
        self._loss_hook = "loss" if self._is_oriented else "get_assigned_targets_and_loss"
        self.keeps_assigner = isinstance(native, v8SegmentationLoss | v8PoseLoss)
        self.is_comparable = not self.keeps_assigner or type(native) in FUSABLE_CLASSES

    @property
    def _stage(self) -> Stage:
        return self._parent.handle.stages[self._name]

    def get_head_spec(self, has_features: bool) -> HeadSpec:
        head, assigner, reason = self._parent.model.model[-1], self._assigner, None
        options = {key: getattr(assigner, key) for key in ("topk", "alpha", "beta") if hasattr(assigner, key)}
        if getattr(assigner, "topk2", None) != options.get("topk"):
            options["topk2"] = getattr(assigner, "topk2", None)
        if self.keeps_assigner:
            reason = "the mask loss and the keypoint loss require the framework's detection loss"
        elif getattr(self._native, "class_weights", None) is not None:
            reason = "only the framework's loss applies the class weights of cls_pw"
        spec = HeadSpec("Ultralytics' YOLO", head.nc, "tal", options | {"bins": head.reg_max})
        return replace(
            spec, has_features=has_features, is_oriented=self._is_oriented, fixed_loss_reason=reason
        )

    def find_hook_change(self) -> str | None:
        change = find_hook_change(self._assigner, "forward", ASSIGNER_PARAMETERS)
        if change is None and self.is_comparable:
            parameters = "preds batch" if self._is_oriented else "preds batch assign_kwargs"
            return find_hook_change(self._native, self._loss_hook, parameters)
        return change

    def install_hooks(self, patches: PatchSet, is_equal: bool) -> None:
        """Patch the native criterion. If `is_equal`, the fused loss equals the framework's loss and may replace it."""
        if self._stage.is_observer:
            patches.observe_calls(self._assigner, "forward", self._record_native)
        else:
            patches.set_attribute(self._native, "assigner", self)
            patches.set_attribute(self._native, "bce", self._compute_masked_bce)
        self._installed_parts = self._get_parts()
        if self._stage.replaces_loss or (is_equal and type(self._native) in FUSABLE_CLASSES):
            patches.set_attribute(self._native, self._loss_hook, self._compute_loss)

    def _get_parts(self) -> list[Any]:
        return [getattr(self._native, name, None) for name in NATIVE_PARTS]

    @run_eagerly
    @torch.no_grad()
    def __call__(self, *inputs: Tensor, **extra: Any) -> tuple[Tensor, ...]:
        """Return the native assigner's dense targets: labels, boxes, class scores, positives and object indices."""
        assignment = self._stage.assign(self._convert_inputs(*inputs), self._parent.model.training)
        objects, pairs = assignment.scene.objects, assignment.pairs
        columns = objects.labels, objects.boxes, inputs[5].nonzero()[:, 1]
        labels, boxes, index = (convert.scatter_to_priors(assignment, x[pairs.owner]) for x in columns)
        scores = torch.zeros_like(inputs[0], dtype=torch.float32)
        scores.scatter_(2, labels[..., None], assignment.quality[..., None])
        return labels, boxes, scores, assignment.matched >= 0, index

    def _record_native(self, targets: tuple[Tensor, ...], *inputs: Tensor) -> None:
        scene, (_, _, scores, is_positive, index) = self._convert_inputs(*inputs[:7]), targets[:5]
        matches = index.long().where(is_positive.bool(), -1)
        assignment = convert.convert_local_matches(scene, matches, scores.sum(2))
        self._stage.record_result(assignment, self._parent.model.training)

    def _convert_inputs(self, *inputs: Tensor) -> Scene:
        scores, boxes, points, labels, object_boxes, is_valid, prior_strides = inputs
        image, index = is_valid.nonzero()[:, :2].T
        objects = Objects(object_boxes[image, index], labels[image, index, 0].long(), image, len(scores))
        strides, sizes = prior_strides.unique_consecutive(return_counts=True)
        shapes = (points[sizes.cumsum(0) - 1].flip(1) / strides[:, None]).ceil().long().tolist()
        scene, logits = self._create_scene(objects, shapes), partial(convert.convert_to_logits, scores)
        return convert.add_predictions(scene, scores.shape[2], logits, boxes)

    def _create_scene(self, objects: Objects, shapes: list[Any], device: torch.device | None = None) -> Scene:
        device, key = device or objects.boxes.device, tuple(map(tuple, shapes))
        grid = self._grids.get((key, device), lambda: Grid(shapes, self._strides, device=device))
        height, width = (round(cells * self._strides[0]) for cells in shapes[0])
        return Scene(objects.to(device), grid, None, (height, width), progress=self._parent.handle.progress)

    def _compute_masked_bce(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses, assignment = self._bce(logits, targets), self._stage.assignment
        if assignment is None or assignment.ignored_mask is None:
            return losses
        return losses.masked_fill((assignment.matched == IGNORED)[..., None], 0)

    def _convert_batch(self, outputs: dict[str, Any], batch: dict[str, Any]) -> tuple[Scene, Objects]:
        """Return the scene without predictions, and its objects on the CPU, with one synchronization."""
        shapes, logits = [level.shape[2:] for level in outputs["feats"]], outputs["scores"]
        boxes = batch["bboxes"] if len(batch["bboxes"]) else batch["bboxes"].view(0, 4 + self._is_oriented)
        table = torch.column_stack([batch["batch_idx"], batch["cls"], boxes]).cpu()
        scale = torch.tensor([*shapes[0][::-1]] * 2) * self._strides[0]
        boxes = torch.cat([table[:, 2:6] * scale, table[:, 6:]], 1)
        if boxes.shape[1] != 4 + self._is_oriented:
            raise InputError(f"batch['bboxes'] needs {4 + self._is_oriented} columns, got {boxes.shape[1]}.")
        if not self._is_oriented:
            boxes = box_convert(boxes, "cxcywh", "xyxy")
        elif self._stage.name is None:
            # A dropped object keeps its row as a degenerate box, and is unassigned.
            boxes[:, 2:4] *= boxes[:, 2:4] >= MIN_ORIENTED_SIDE
        objects = Objects(boxes, table[:, 1].long(), table[:, 0].long(), len(logits))
        objects.check_labels(logits.shape[1])
        return self._create_scene(objects, shapes, logits.device), objects

    @run_eagerly
    def _compute_loss(self, outputs: dict[str, Any], batch: dict[str, Any], **extra: Any) -> Any:
        """Replace the native method `_loss_hook`."""
        if self._stage.replaces_loss:
            targets, losses, terms = self._compute_method_loss(outputs, batch)
        elif self._get_parts() == self._installed_parts:
            targets, losses, terms = self._compute_fused_loss(outputs, batch, **extra)
        else:  # The user replaced a part.
            return getattr(type(self._native), self._loss_hook)(self._native, outputs, batch, **extra)
        return (losses * len(outputs["scores"]), terms) if self._is_oriented else (targets, losses, terms)

    def _compute_fused_loss(self, outputs: dict[str, Any], batch: dict[str, Any], **extra: Any) -> LossResult:
        native, stage, training = self._native, self._stage, self._parent.model.training
        stage.assignment = None  # frees the previous step's predictions
        scene, objects = self._convert_batch(outputs, batch)
        is_static = training and stage.name is None and not stage.is_observer
        assign = (
            partial(self._assign_natively, **extra)
            if stage.is_observer
            else partial(stage.assign, training=False)
        )
        inputs = outputs["scores"], outputs["boxes"], native.class_weights, objects if is_static else None
        losses, assignment = self._fused_loss(
            assign, scene, *inputs, outputs["angle"] if self._is_oriented else None
        )
        stage.record_result(assignment, training and not stage.is_observer)
        names = ["box", "cls", "dfl", "angle"][: len(losses)]
        gains = torch.tensor([getattr(native.hyp, name) for name in names], dtype=torch.float32)
        losses, targets = losses * gains.to(losses.device, non_blocking=True), None
        if self.keeps_assigner:  # The mask loss and the keypoint loss read these.
            matches, boxes = convert.compute_local_matches(assignment), assignment.scene.objects.boxes
            boxes = convert.scatter_to_priors(assignment, boxes[assignment.pairs.owner])
            targets = matches >= 0, matches.clamp(min=0), boxes, None, None
        return targets, losses, dict(zip(native.loss_names, losses.detach(), strict=False))

    def _assign_natively(self, scene: Scene, **extra: Any) -> Assignment:
        """Run the native assigner on `scene`, and return the result that `_record_native` stores."""
        objects, grid, predictions = scene.objects, scene.grid, scene.predicted
        table = torch.column_stack([objects.image, objects.labels, objects.boxes])
        padded = self._native.preprocess(table, objects.batch_size, 1, xyxy=False)
        labels, boxes = padded.split((1, 4), 2)
        inputs = predictions.logits.sigmoid(), predictions.boxes, grid.points, labels, boxes
        self._assigner(*inputs, boxes.sum(2, keepdim=True).gt_(0), grid.prior_strides[:, 0], **extra)
        return cast(Assignment, self._stage.assignment)

    def _compute_method_loss(self, outputs: dict[str, Any], batch: dict[str, Any]) -> LossResult:
        native, stage, (scene, _) = self._native, self._stage, self._convert_batch(outputs, batch)
        if native.class_weights is not None:
            raise InputError(f"The loss of {stage.name} has no class weights. Set cls_pw=0.")
        logits, sides = outputs["scores"].mT.contiguous(), outputs["boxes"].mT.float().contiguous()
        with torch.autocast(logits.device.type, enabled=False):
            strides = scene.grid.prior_strides[:, :1]
            angles = [outputs["angle"].mT.float()] if self._is_oriented else []
            boxes = native.bbox_decode(scene.grid.points / strides, sides, *angles)
            boxes = torch.cat([boxes[..., :4] * strides, *angles], 2)
        distributions = sides.unflatten(2, (4, -1)) if native.use_dfl else None
        scene = scene.replace(predictions=Predictions(logits, boxes, distributions=distributions))
        terms = stage.compute_loss_terms(scene, self._parent.model)
        if stage.loss.method.scales_by_batch_size:  # The framework multiplies by it too.
            terms = {name: value / len(logits) for name, value in terms.items()}
        total = torch.nn.functional.pad(
            torch.stack(list(terms.values())).sum(0, keepdim=True), (0, 2 + self._is_oriented)
        )
        return None, total, {f"{name}_loss": value.detach() for name, value in terms.items()}
