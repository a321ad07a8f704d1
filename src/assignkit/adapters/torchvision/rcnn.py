"""Faster and Mask R-CNN. The method assigns the RPN's anchors, and a weighting applies to the RoI head."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers

from assignkit.adapters import convert, verification
from assignkit.adapters.compatibility import NATIVE, AttachOptions, HeadSpec, create_stage
from assignkit.adapters.torchvision.pyramid import PyramidAdapter, Tensors, get_matcher_options
from assignkit.adapters.torchvision.roi_heads import RoIMatcher, create_roi_stage, find_roi_change
from assignkit.errors import InputError
from assignkit.structures import Scene
from assignkit.structures.compile_utils import run_eagerly

RPN_HEAD = HeadSpec("the RPN", 1, has_features=True, is_rpn=True, fixed_loss_reason="the RPN's is fixed")


class RCNNMatcher(PyramidAdapter):
    """Verified matchers for an R-CNN's two stages, set by `install_hooks`. The arguments are those of `attach`."""

    def __init__(self, model: Any, method: str | None = None, **options: Any) -> None:
        super().__init__(model, model.rpn)
        weighting = options.pop("weighting", None)
        if weighting is not None and options.get("loss") == "host":
            raise InputError("A weighting replaces the loss of the RoI head, but loss='host' keeps it.")
        rpn, heads, find_change = model.rpn, model.roi_heads, verification.find_hook_change
        first, second = AttachOptions.parse(method, options).split("roi")
        head = replace(RPN_HEAD, native_options=get_matcher_options(rpn.proposal_matcher))
        stages = {"rpn": create_stage(head, first), "roi": create_roi_stage(heads, second, weighting)}
        self.roi_matcher, self._outputs = RoIMatcher(self), list[Any]()
        change = find_change(rpn, "assign_targets_to_anchors", "anchors targets", RegionProposalNetwork)
        changes = {"rpn": change or self._find_generator_change(), "roi": find_roi_change(heads, weighting)}
        with verification.isolate_probe():
            for name, requested, native in [("rpn", first, rpn), ("roi", second, heads)]:
                probe = self._probe_rpn if name == "rpn" else self.roi_matcher.run_probe
                self.handle.stages = {"rpn": create_stage(head), "roi": create_roi_stage(heads, NATIVE, None)}
                if changes[name] is None and requested.method is None:
                    changes[name] = verification.find_difference(partial(probe, native), probe)
                self.handle.stages = stages
                verification.handle_change(self.handle, "torchvision", changes[name], name)
                if changes[name] is None and not stages[name].replaces_loss:
                    verification.try_stages(self.handle, "torchvision", probe, name)

    def _probe_rpn(self, matcher: Any = None) -> Tensors:
        """Return the targets that `matcher`, or this object, assigns on a test batch."""
        targets, anchors, levels = self._create_probe(1)
        per_cell = self._module.anchor_generator.num_anchors_per_location()[0]
        self._outputs = [[torch.zeros(2, per_cell * n, *x.shape[2:]) for x in levels] for n in (1, 4)]
        labels, boxes = map(torch.stack, (matcher or self).assign_targets_to_anchors(anchors, targets))
        return {"the RPN's labels": labels, "the RPN's boxes": boxes * (labels > 0)[..., None]}

    def install_hooks(self) -> None:
        super().install_hooks()
        rpn, hook = self._module, "assign_targets_to_anchors"
        self.patches.add_hook(rpn.head.register_forward_hook, self._record_outputs)
        if self.handle.first_stage.is_observer:
            self.patches.observe_calls(rpn, hook, self._record_native)
        else:
            self.patches.set_attribute(rpn, hook, self.assign_targets_to_anchors)
        self.roi_matcher.install_hooks()

    def _record_outputs(self, head: nn.Module, args: Any, outputs: Any) -> None:
        self._outputs = [[x.detach() for x in levels] for levels in outputs] if self._module.training else []

    @run_eagerly
    def assign_targets_to_anchors(self, anchors: Any, targets: list[Tensors]) -> tuple[list[Tensor], ...]:
        """Return for each image the anchors' labels (1, 0, or -1 if ignored), and the positives' target boxes."""
        scene = self._create_rpn_scene(targets)
        assignment = self.handle.first_stage.assign(scene, self._module.training)
        boxes = convert.scatter_to_priors(assignment, scene.objects.boxes[assignment.pairs.owner])
        return list(assignment.matched.clamp(max=0).float().add_(1)), list(boxes)

    def _record_native(self, result: Any, anchors: list[Tensor], targets: list[Tensors], *_: Any) -> None:
        scene, matches = self._create_rpn_scene(targets), torch.stack(result[0]).long() - 1
        for row, boxes, image in zip(matches, result[1], targets, strict=True):
            if len(image["boxes"]):
                row[row == 0] = (boxes[row == 0, None] - image["boxes"]).abs().sum(2).argmin(1)
        assignment = convert.convert_local_matches(scene, matches)
        self.handle.first_stage.record_result(assignment, self._module.training)

    def _create_rpn_scene(self, targets: list[Tensors]) -> Scene:
        outputs, self._outputs, scene = self._outputs, [], self._create_scene(targets)

        def get_output(index: int) -> Tensor:
            return concat_box_prediction_layers(*outputs)[index].unflatten(0, (len(targets), -1))

        sources = partial(get_output, 0), lambda: self._decode_boxes(get_output(1), scene.grid)
        return convert.add_predictions(scene.replace(objects=scene.objects.to_class_agnostic()), 1, *sources)
