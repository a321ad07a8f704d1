"""A replacement for the `compute_loss` of RetinaNet and FCOS."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.retinanet import RetinaNet

from assignkit.adapters import convert, verification
from assignkit.adapters.compatibility import AttachOptions, HeadSpec, create_stage
from assignkit.adapters.torchvision.pyramid import PyramidAdapter, Tensors, get_matcher_options
from assignkit.losses.distributed import disable_all_reduce
from assignkit.losses.positives import Positives, compute_pair_centerness
from assignkit.methods.fcos_torchvision import TorchvisionFCOS
from assignkit.ops import compute_giou_loss
from assignkit.structures import Predictions, Scene
from assignkit.structures.compile_utils import run_eagerly

PARAMETERS = "targets head_outputs anchors"


class DenseCriterion(PyramidAdapter):
    """A verified replacement for the `compute_loss` of a RetinaNet or FCOS. The arguments are those of `attach`.

    It requires `record_layout` as a forward pre-hook of `model.anchor_generator`.
    """

    def __init__(self, model: Any, method: str | None = None, **options: Any) -> None:
        super().__init__(model, model, has_points=isinstance(model, FCOS))
        head = HeadSpec(type(model).__name__, model.head.classification_head.num_classes, has_features=True)
        find_change = partial(verification.find_hook_change, name="compute_loss")
        if self._has_points:
            sides = tuple(float(x[0, 2] - x[0, 0]) for x in model.anchor_generator.cell_anchors)
            native = {"radius": model.center_sampling_radius, "closed": False}
            head = replace(head, native_method="fcos", native_options=native)
            head = replace(head, native_assigner=TorchvisionFCOS(anchor_sides=sides, **native))
            change = find_change(model, parameters=f"{PARAMETERS} num_anchors_per_level", base=FCOS)
            change = change or find_change(model.head, parameters=f"{PARAMETERS} matched_idxs", base=FCOSHead)
        else:
            head = replace(head, native_options=get_matcher_options(model.proposal_matcher))
            change = find_change(model, parameters=PARAMETERS, base=RetinaNet)
        stages = self.handle.stages = {"dense": create_stage(head, AttachOptions.parse(method, options))}
        if change := change or self._find_generator_change():
            verification.handle_change(self.handle, "torchvision", change, "dense")
            return
        with verification.isolate_probe():
            targets, anchors, levels = self._create_probe(head.num_classes)
            widths = {"cls_logits": head.num_classes, "bbox_regression": 4, "bbox_ctrness": 1}
            outputs = {key: torch.rand(2, len(anchors[0]), n).requires_grad_() for key, n in widths.items()}
            args: Any = targets, outputs, anchors, *[[x.shape[2:].numel() for x in levels]] * self._has_points
            losses = partial(model.compute_loss, *args), partial(self, *args)
            self.handle.stages = {"dense": create_stage(head)}
            change = None if method else verification.find_difference(*losses, *outputs.values())
            self.handle.stages = stages
            verification.handle_change(self.handle, "torchvision", change, "dense")
            if change is None:
                verification.try_stages(self.handle, "torchvision", losses[1], "dense")

    def install_hooks(self) -> None:
        super().install_hooks()
        if self.handle.first_stage.is_observer:
            self.patches.observe_calls(self.model.head, "compute_loss", self._record_native)
        else:
            self.patches.set_attribute(self.model, "compute_loss", self)

    @run_eagerly
    def __call__(self, targets: list[Tensors], head_outputs: Tensors, anchors: Any, *rest: Any) -> Tensors:
        """Take the arguments of the native `compute_loss`, and return the loss terms by name."""
        stage, model, terms = self.handle.first_stage, self.model, {}
        if stage.is_observer:
            return type(model).compute_loss(model, targets, head_outputs, anchors, *rest)
        scene = self._create_scene(targets)
        if stage.replaces_loss:
            terms = stage.compute_loss_terms(self._add_outputs(scene, head_outputs, True), model)
            if not self._has_points or stage.loss.method.head.branch is not None:
                return terms
        else:
            assignment = stage.assign(self._add_outputs(scene, head_outputs), model.training)
            if not self._has_points:
                matches = list(convert.compute_local_matches(assignment))
                return model.head.compute_loss(targets, head_outputs, anchors, matches)
        # FCOS's own code gives NaN for a point outside its box, and trains ignored priors as background.
        scene = self._add_outputs(scene, head_outputs, True)
        positives = Positives(self.handle.assignment.replace(scene=scene))
        with disable_all_reduce():
            if not terms:
                terms["classification"] = positives.create_class_term().compute_total()
                terms["bbox_regression"] = positives.compute_mean(positives.evaluate(compute_giou_loss))
            centerness = positives.clamp_fallback_targets(positives.evaluate(compute_pair_centerness))
            return terms | {"bbox_ctrness": positives.compute_branch_loss(centerness)}

    def _record_native(self, _: Tensors, targets: list[Tensors], outputs: Tensors, *args: Any) -> None:
        scene = self._add_outputs(self._create_scene(targets), outputs)
        assignment = convert.convert_local_matches(scene, torch.stack(args[1]))
        self.handle.first_stage.record_result(assignment, self.model.training)

    def _add_outputs(self, scene: Scene, outputs: Tensors, with_gradient: bool = False) -> Scene:
        """Return `scene` with predictions. Without gradient, the boxes are decoded only if they are read."""
        stage = self.handle.first_stage
        outputs = outputs if with_gradient else {name: x.detach() for name, x in outputs.items()}
        name = (stage.replaces_loss and stage.loss.method.head.branch) or "quality"
        branch: Any = {name: outputs["bbox_ctrness"].squeeze(2)} if self._has_points else {}
        logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
        decode = partial(self._decode_boxes, deltas, scene.grid)
        if with_gradient:
            return replace(scene, predictions=Predictions(logits, decode(), **branch))
        return convert.add_predictions(scene, logits.shape[2], logits, decode, **branch)
