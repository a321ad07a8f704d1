"""The Sample Weighting Network (Cai et al., 2020, arXiv 2006.06568): a small network predicts every weight."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from assignkit import ops
from assignkit.losses import Positives, Term, distributed
from assignkit.losses.terms import BoxTerm, ClassTerm, MaskTerm, reduce_terms
from assignkit.methods.base import Assigner
from assignkit.methods.weightings.base import WEIGHTINGS, StageSpec, WeightedLoss, Weighting, get_single_term
from assignkit.methods.weightings.piecewise_linear import find_segments
from assignkit.ops.primitives import find_indices
from assignkit.options import NonNegativeFloat, PositiveFloat
from assignkit.structures import Assignment, Scene

HIDDEN_SIZE = 64
INPUT_WIDTHS = {"iou": 1, "probability": 1, "class_loss": 1, "box_loss": 4, "mask_loss": 1}
POSITIVES_PER_OBJECT, MIN_CAPACITY = 256, 16384  # They give the static batch size on the Triton backend.


@WEIGHTINGS.register("swn")
class SWN(Weighting):
    """Each loss L becomes exp(-h) * L + penalty * h, where a network predicts h from the sample's detached losses.

    Args:
        clamp: The bound on |h|. 0 gives the unweighted loss.
        smoothing: Class weights use the mean h of "all" priors, of positives and negatives separately ("by_sign"),
            or each sample's own h ("none"). None: "by_sign" in an R-CNN, otherwise "all".
        weights: The losses to weight: "all", only the "class" loss, or only the "box" and mask losses.
        class_penalty, box_penalty: The factor on h (lambda / 2). Masks use `box_penalty`.
        iou, probability, class_loss, box_loss, mask_loss: False sets that input of the network to 0.
        lr, weight_decay: The learning rate and weight decay of the network's Adam optimizer.
    """

    clamp: NonNegativeFloat = 2.0
    smoothing: Literal["all", "by_sign", "none"] | None = None
    weights: Literal["all", "class", "box"] = "all"
    class_penalty: PositiveFloat = 0.5
    box_penalty: PositiveFloat = 0.5
    iou: bool = True
    probability: bool = True
    class_loss: bool = True
    box_loss: bool = True
    mask_loss: bool = True
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-4

    max_grad_norm = 35.0

    def create_loss(self, method: Assigner, num_classes: int, stage: StageSpec) -> "SWNLoss":
        return SWNLoss(method, num_classes, self, stage)


class WeightNetwork(nn.Module):
    """Two layers per input, and two joint layers that predict h of the class, the box and any mask loss."""

    def __init__(self, swn: SWN, has_masks: bool) -> None:
        super().__init__()
        self.swn, self.widths = swn, list(INPUT_WIDTHS.values())[: 4 + has_masks]
        self.first = nn.ModuleList(nn.Linear(width, HIDDEN_SIZE) for width in self.widths)
        self.second = nn.ModuleList(nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) for _ in self.widths)
        self.joint = nn.Linear(HIDDEN_SIZE * len(self.widths), HIDDEN_SIZE)
        self.output = nn.Linear(HIDDEN_SIZE, 2 + has_masks)
        # As in the released code, the mask branch (the fifth) keeps PyTorch's default initialization.
        for layer in (*self.first[:4], *self.second[:4], self.joint, self.output):
            nn.init.normal_(layer.weight, std=1e-4)
            nn.init.zeros_(layer.bias)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """For (P, 7 or 8) `inputs`, return the pre-activations of three ReLUs and the clamp, then (P, 2 or 3) h."""
        swn, parts = self.swn, inputs.to(self.output.weight.dtype).split(self.widths, 1)
        branches = zip(self.first, parts, INPUT_WIDTHS, strict=False)
        with nullcontext() if inputs.is_meta else torch.autocast(inputs.device.type, enabled=False):
            first = [layer(x * getattr(swn, name)) for layer, x, name in branches]
            second = torch.cat([layer(x.relu()) for layer, x in zip(self.second, first, strict=True)], 1)
            h = self.output((joint := self.joint(second.relu())).relu())
        h = torch.cat([h[:, :1] * (swn.weights != "box"), h[:, 1:] * (swn.weights != "class")], 1)
        outputs = torch.cat(first, 1), second, joint, torch.cat([h - swn.clamp, h + swn.clamp], 1)
        return [x.to(inputs.dtype) for x in (*outputs, h.clamp(-swn.clamp, swn.clamp))]

    def run_on_negatives(self, class_losses: Tensor) -> list[Tensor]:
        """Return `forward` for the (K,) `class_losses` of negatives, whose other inputs are 0."""
        return self(nn.functional.pad(class_losses[:, None], (2, sum(self.widths) - 3)))


class SWNLoss(WeightedLoss):
    """The stage's weighted terms, and "weights": the penalties on h. `report` has statistics of the weights."""

    def __init__(self, method: Assigner, num_classes: int, swn: SWN, stage: StageSpec) -> None:
        super().__init__(method, num_classes, swn, stage)
        self.swn, self.network = swn, WeightNetwork(swn, stage.has_masks)
        self.smoothing = swn.smoothing or ("all" if stage.sampler is None else "by_sign")

    def create_optimizer(self) -> torch.optim.Optimizer:
        parameters = self.network.parameters()
        return torch.optim.Adam(parameters, self.swn.lr, weight_decay=self.swn.weight_decay, foreach=True)

    def assign(self, scene: Scene) -> Assignment:
        with torch.no_grad(), distributed.disable_all_reduce():
            assignment = self.sample_priors(scene)
            return assignment.replace(terms=assignment.padded_terms | self._weight_terms(assignment)[1])

    def compute_terms(self, scene: Scene) -> dict[str, Tensor]:
        return reduce_terms(self._weight_terms(self.sample_priors(scene))[0])

    def _weight_terms(self, assignment: Assignment) -> tuple[dict[str, Term], dict[str, Tensor]]:
        """Return the weighted terms, and the (P,) weights and losses of the positives, for visualization."""
        swn, positives, pairs = self.swn, self.create_positives(assignment), assignment.padded_pairs
        terms = self.stage_spec.compute_loss_terms(positives)
        (class_name, class_term), term_types = get_single_term(terms, ClassTerm), [BoxTerm, MaskTerm]
        box_terms = dict(get_single_term(terms, x) for x in term_types[: 1 + self.stage_spec.has_masks])
        (box_term, *mask_terms), prior_losses = box_terms.values(), class_term.compute_per_prior().flatten()
        class_losses, box_losses = prior_losses.detach()[pairs.slot], box_term.compute_per_positive().detach()
        side_losses = box_term.losses if box_term.losses.dim() == 2 else box_losses[:, None].expand(-1, 4) / 4
        inputs = [positives.evaluate(ops.get_predicted_iou), class_term.compute_probabilities(), class_losses]
        h = self._run_on_positives(positives, [*inputs, side_losses, *(term.losses for term in mask_terms)])

        class_loss, mean_h, class_weight = self._weight_classes(positives, prior_losses, h[:, 0])
        terms[class_name], penalty = class_loss * class_term.scale, swn.class_penalty * mean_h
        for column, (name, term) in enumerate(box_terms.items(), 1):
            terms[name] = replace(term, scale=term.scale * (-h[:, column]).exp())
            # A positive without a mask has the scale 0. A penalty alone would drive its h to the lower bound.
            penalty = penalty + swn.box_penalty * positives.compute_mean(h[:, column] * (term.scale > 0))
        if self.method.scales_by_batch_size:
            penalty = penalty * distributed.all_reduce_sum(h.new_full((), assignment.scene.shape[0]))

        box_weight, fraction = (-h[:, 1].detach()).exp(), pairs.mask / pairs.mask.sum()
        mean_weight = (box_weight * fraction).sum()
        self.report["class_weight"], self.report["box_weight"] = (class_weight * fraction).sum(), mean_weight
        self.report["box_weight_spread"] = ((box_weight - mean_weight).square() * fraction).sum().sqrt()
        self.report["box_clamped"] = ((h[:, 1].abs() >= swn.clamp) * fraction).sum()
        values = {"class weight": class_weight, "box weight": box_weight}
        return terms | {"weights": penalty}, values | {"class loss": class_losses, "box loss": box_losses}

    def _run_on_positives(self, positives: Positives, inputs: list[Tensor]) -> Tensor:
        """Return (P, 2 or 3) h. It is 0 at padding, and beyond the static capacity, which a new `report` counts."""
        pairs, capacity = positives.pairs, POSITIVES_PER_OBJECT * len(positives.scene.objects) + MIN_CAPACITY
        rows = find_indices(pairs.mask, capacity)
        self.report = {"swn_overflow": (pairs.mask.sum() - len(rows)).relu()}
        h = self.network(pairs.fill_padding(torch.column_stack(inputs).detach(), 0)[rows])[-1]
        return pairs.fill_padding(h.new_zeros(len(pairs), h.shape[1]).index_copy(0, rows, h), 0)

    def _weight_classes(self, positives: Positives, losses: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        """Return the weighted sum of the (B * N,) `losses`, the summed group means of h, and (P,) class weights."""
        pairs, valid, run_on_negatives = positives.pairs, positives.scene.valid, self.network.run_on_negatives
        negatives = losses.detach().index_add(0, pairs.slot, h.new_zeros(()).where(~pairs.mask, torch.inf))
        negatives = negatives if valid is None else negatives.masked_fill_(~valid.flatten(), torch.inf)
        segments = find_segments(negatives, run_on_negatives, depth=4)
        groups = (h, pairs.mask), (run_on_negatives(segments.mean)[-1][:, 0], segments.size)
        rows = [torch.stack([x * n, n, (x.abs() >= self.swn.clamp) * n]).sum(1) for x, n in groups]
        sums, counts, clamped = torch.stack(rows if self.smoothing == "by_sign" else [rows[0] + rows[1]], 1)
        self.report["class_clamped"] = (clamped.sum() / counts.sum().clamp(min=1)).detach()
        means = sums / distributed.compute_normalizer(counts)
        if self.smoothing == "none":
            prior_h = segments.interpolate_function(negatives, lambda x: run_on_negatives(x)[-1][:, 0])
            prior_h = prior_h.where(negatives < torch.inf, 0).index_add(0, pairs.slot, h)
            return ((-prior_h).exp() * losses).sum(), means.sum(), (-h).exp().detach()
        total, positive = losses.sum(), pairs.fill_padding(ops.gather_rows(losses, pairs.slot), 0).sum()
        parts = total[None] if self.smoothing == "all" else torch.stack([positive, total - positive])
        # The weights have the value of the global means. Each process contributes its part of their gradient.
        global_means, global_parts = distributed.all_reduce_mean(torch.stack([means, parts]))
        weight = (means.detach() - means - global_means).exp()
        weighted = weight.detach() * parts + (weight - weight.detach()) * global_parts
        return weighted.sum(), means.sum(), weight[0].detach().expand(len(h))
