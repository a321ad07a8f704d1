"""The loss of YOLOv8, YOLO11 and YOLO26 on raw head outputs, without dense targets.

The heads return channels first: (B, C, N) class logits, and (B, 4 * bins, N) distributions over the distances to the
left, top, right and bottom, in strides. With one bin, those are the distances. Nothing is transposed here, and the
box gradients are computed only at the positives. An oriented head also returns (B, 1, N) angles in radians. Its overlap
is then ProbIoU in place of CIoU, and its loss has a fourth term for the angle.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import logsigmoid

from assignkit.losses.replay import ReplayedFunction
from assignkit.ops.boxes import ciou, compute_distances
from assignkit.ops.oriented import prob_iou
from assignkit.structures import Assignment, Grid, Objects, Pairs, Predictions, Scene
from assignkit.structures.assignment import IGNORED
from assignkit.structures.oriented import align_boxes, decode_oriented

MIN_VARIANCE = 0.01  # square strides, added to the variances in the ProbIoU loss
CPU_CHUNK_SIZE = 1 << 17  # elements, so that consecutive passes stay in the cache


class YOLOLossParts(NamedTuple):
    """The loss, and the sparse parts of its gradient, for P positives.

    Attributes:
        losses: (3,) the overlap, class and distance terms, unweighted; (4,) with the angle term.
        class_scale: (1, 1) or (C, 1), the class weight over the normalizer.
        logit_index, logit_target: (P,) each positive's flat index in the logits, and its scaled soft target.
        distribution_index: (4 * bins * P,) the positives' flat indices in the distributions.
        distribution_gradients: (2, 4 * bins * P) the gradients of the overlap and distance terms at those indices.
        angle_index, angle_gradients: (P,) the positives' flat indices in the angles, and (2, P) the gradients of the
            overlap and angle terms there. None for upright boxes.
    """

    losses: Tensor
    class_scale: Tensor
    logit_index: Tensor
    logit_target: Tensor
    distribution_index: Tensor
    distribution_gradients: Tensor
    angle_index: Tensor | None = None
    angle_gradients: Tensor | None = None


def _split_rows(rows: Tensor) -> Iterator[Tensor]:
    """Yield `rows` in float32 chunks along the first axis: cache-sized on a CPU, and a single chunk otherwise."""
    row_count = CPU_CHUNK_SIZE * torch.get_num_threads() // rows[0].numel() if rows.is_cpu else len(rows)
    return (chunk.float() for chunk in rows.split(max(1, row_count)))


def decode_yolo_boxes(distributions: Tensor, grid: Grid, angles: Tensor | None = None) -> Tensor:
    """Return (B, N, 4) float32 pixel xyxy boxes, or (B, N, 5) oriented boxes for `angles`, without gradient."""
    batch_size, channel_count, prior_count = distributions.shape
    distances = distributions.detach()
    if channel_count > 4:
        powers = torch.arange(2.0, device=grid.device)[:, None]
        moments = (
            torch.arange(channel_count // 4, device=grid.device) ** powers
        )  # a row of ones, and the bins
        rows = distances.reshape(4 * batch_size, -1, prior_count)
        sums = torch.cat([moments @ (chunk - chunk.amax(1, True)).exp_() for chunk in _split_rows(rows)])
        distances = (sums[:, 1] / sums[:, 0]).view(batch_size, 4, prior_count)
    offsets = distances.transpose(0, 1) * grid.prior_strides[:, 0]
    if angles is not None:
        return decode_oriented(grid.points, offsets.permute(1, 2, 0), angles.detach()[:, 0])
    points = grid.points.T[:, None]
    return torch.cat([points - offsets[:2], points + offsets[2:]]).permute(1, 2, 0)


@torch.no_grad()
def compute_yolo_loss_parts(
    assignment: Assignment, logits: Tensor, distributions: Tensor, class_weights: Tensor | None = None
) -> YOLOLossParts:
    """Compute the loss of a hard assignment with static shapes and no synchronization. Disable autocast around it.

    Args:
        assignment: Its scene has the decoded boxes and `image_size`, as (H, W).
        logits, distributions: (B, C, N) and (B, 4 * bins, N).
        class_weights: (C,) factors of the class loss.
    """
    scene, pairs = assignment.scene, assignment.padded_pairs
    (batch_size, class_count, prior_count), channel_count = logits.shape, distributions.shape[1]
    image, labels = pairs.slot // prior_count, scene.objects.labels[pairs.owner]
    weight = pairs.fill_padding(assignment.padded_weight.float(), 0)
    scale = weight.sum().clamp_(min=1).reciprocal_()
    weight = weight * scale

    class_scale = scale.view(1, 1) if class_weights is None else scale * class_weights.view(-1, 1)
    logit_index = pairs.prior + (labels + image * class_count) * prior_count
    logit_target = weight if class_weights is None else weight * class_weights.view(-1)[labels]
    softplus_sums = [(chunk - logsigmoid(chunk)).sum(1) for chunk in _split_rows(logits.flatten(0, 1))]
    class_loss = (torch.cat(softplus_sums).view(batch_size, class_count, 1) * class_scale).sum()
    class_loss -= (logits.take(logit_index) * logit_target).sum()

    channel_offsets = torch.arange(channel_count, device=scene.device)[:, None] * prior_count
    index = (channel_offsets + (pairs.prior + image * (channel_count * prior_count))).flatten()
    rows = distributions.flatten().index_select(0, index).float().view(4, channel_count // 4, len(pairs))
    (box_loss, *other_losses), gradients, angle_gradients = _compute_box_terms(assignment, rows, weight)
    losses = torch.stack([box_loss, class_loss, *other_losses])
    angle_parts = () if angle_gradients is None else (pairs.slot, angle_gradients)
    return YOLOLossParts(
        losses, class_scale, logit_index, logit_target, index, gradients.flatten(1), *angle_parts
    )


def compute_angle_loss(predicted_angle: Tensor, boxes: Tensor) -> Tensor:
    """Return (...) the loss that orients nearly square (..., 5) `boxes`, whose ProbIoU hardly depends on the angle."""
    _, _, width, height, angle = boxes.unbind(-1)
    return ((width / height).log().square() / -9).exp() * (2 * (predicted_angle - angle)).sin().square()


def _compute_box_terms(
    assignment: Assignment, rows: Tensor, weight: Tensor
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """Return the overlap, distance and any angle term; (2, 4, bins, P) the gradients of `rows`; and the angles'."""
    scene, pairs, bin_count = assignment.scene, assignment.padded_pairs, rows.shape[1]
    strides = scene.grid.prior_strides[pairs.prior, 0]  # the unit of all lengths below
    points = scene.grid.points.T.index_select(1, pairs.prior) / strides
    boxes, angles = scene.objects.columns.index_select(1, pairs.owner), None
    boxes[:4] /= strides
    if scene.objects.is_oriented:
        predicted = scene.predicted.boxes.flatten(0, 1).index_select(0, pairs.slot)
        angles, aligned = predicted[:, 4], align_boxes(boxes.T, predicted) if bin_count > 1 else boxes.T
        target = torch.cat(compute_distances(points.T, aligned), 1).T
    else:
        target = torch.cat([points - boxes[:2], boxes[2:] - points])
    gradients = rows.new_empty(2, *rows.shape)
    if bin_count == 1:
        distances, jacobian = rows[:, 0], torch.ones_like(rows)
        height, width = scene.image_size  # type: ignore[misc]
        scale = torch.stack([strides / width, strides / height] * 2) * (weight / 4)
        distance_loss = ((distances - target).abs() * scale).sum()
        gradients[1, :, 0] = (distances - target).sign() * scale
    else:
        bins = torch.arange(bin_count, dtype=torch.float32, device=scene.device)
        log_probabilities = rows.log_softmax(1)
        probabilities = log_probabilities.exp()
        distances = bins @ probabilities
        jacobian = (bins[:, None] - distances[:, None]).mul_(probabilities)
        position = target.clamp(0, bin_count - 1.01)
        neighbors = torch.stack([position.long(), position.long() + 1], 1)
        neighbor_weights = torch.stack([position.frac() - 1, -position.frac()], 1) * (weight / 4)
        distance_loss = (log_probabilities.gather(1, neighbors) * neighbor_weights).sum()
        torch.mul(probabilities, weight / 4, out=gradients[1]).scatter_add_(1, neighbors, neighbor_weights)

    values, (slope, *angle_slopes) = _differentiate_box_losses(points, distances, angles, boxes)
    torch.mul(jacobian, (slope * weight).where(pairs.mask, 0)[:, None], out=gradients[0])
    box_loss, *angle_loss = (pairs.fill_padding(value * weight, 0).sum() for value in values)
    angle_gradients = (torch.stack(angle_slopes) * weight).where(pairs.mask, 0) if angle_slopes else None
    return [box_loss, distance_loss, *angle_loss], gradients, angle_gradients


@torch.inference_mode(False)
@torch.enable_grad()
def _differentiate_box_losses(
    points: Tensor, distances: Tensor, angles: Tensor | None, boxes: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Return (P,) the overlap loss and any angle loss, and the gradients of `distances`, then of `angles` in each.

    `points`, `distances` and `boxes` are (2, P), (4, P) and (4 or 5, P), in strides.
    """
    distances, boxes = distances.clone().requires_grad_(), boxes.clone().T
    if angles is None:
        loss = 1 - ciou(torch.cat([points - distances[:2], points + distances[2:]]).T, boxes)
        return [loss.detach()], [*torch.autograd.grad(loss.sum(), distances)]
    angles = angles.clone().requires_grad_()
    loss = 1 - prob_iou(decode_oriented(points.T, distances.T, angles), boxes, MIN_VARIANCE, 1e-7)
    angle_loss = compute_angle_loss(angles, boxes)
    slopes = torch.autograd.grad(loss.sum(), [distances, angles]) + torch.autograd.grad(
        angle_loss.sum(), angles
    )
    return [loss.detach(), angle_loss.detach()], [*slopes]


class _ApplyParts(torch.autograd.Function):
    """`apply(logits, distributions, angles, parts)` returns `parts.losses`, differentiable in the head's outputs."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, distributions: Tensor, angles: Tensor | None, parts: YOLOLossParts
    ) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.parts, ctx.shape, ctx.dtype = parts, distributions.shape, distributions.dtype
        return parts.losses.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (logits,), parts = ctx.saved_tensors, ctx.parts
        grad_logits = logits.contiguous().float().sigmoid().mul_(parts.class_scale * grad_losses[1])
        grad_logits.view(-1).scatter_add_(0, parts.logit_index, parts.logit_target * -grad_losses[1])
        box_gradient, distance_gradient = parts.distribution_gradients
        values = (box_gradient * grad_losses[0]).addcmul_(distance_gradient, grad_losses[2])
        grad_distributions = values.new_zeros(ctx.shape, dtype=ctx.dtype)
        grad_distributions.view(-1).scatter_add_(0, parts.distribution_index, values.to(ctx.dtype))
        if parts.angle_index is None:
            return grad_logits, grad_distributions, None, None
        values = (parts.angle_gradients * grad_losses[::3, None]).sum(0)
        grad_angles = values.new_zeros(len(logits), 1, logits.shape[2])
        grad_angles.view(-1).scatter_add_(0, parts.angle_index, values)
        return grad_logits, grad_distributions, grad_angles, None


class FusedYOLOLoss:
    """Decodes the boxes, assigns them and computes the loss. On CUDA it can replay these steps as one graph."""

    def __init__(self) -> None:
        self._replay = ReplayedFunction()

    def __call__(
        self,
        assign: Callable[[Scene], Assignment],
        scene: Scene,
        logits: Tensor,
        distributions: Tensor,
        class_weights: Tensor | None = None,
        cpu_objects: Objects | None = None,
        angles: Tensor | None = None,
    ) -> tuple[Tensor, Assignment]:
        """Return `YOLOLossParts.losses` with gradient, and the assignment.

        Args:
            assign: A hard method.
            scene: The objects, the grid and the image size.
            cpu_objects: The scene's objects on the CPU, to enable graph replay. `assign` must then be the same in
                every call, have static shapes and no schedule, and neither ignore priors nor add fallback positives.
            angles: (B, 1, N) for oriented objects.
        """

        def assign_outputs(
            objects: Objects, logits: Tensor, distributions: Tensor, *angles: Tensor
        ) -> Assignment:
            predictions = Predictions(
                logits.detach().mT, decode_yolo_boxes(distributions, scene.grid, *angles)
            )
            return assign(scene.replace(objects=objects, predictions=predictions))

        def compute_static(objects: Objects, *outputs: Tensor) -> list[Tensor]:
            assignment = assign_outputs(objects, *outputs)
            pairs, boxes = assignment.padded_pairs, assignment.scene.predicted.boxes
            indices = pairs.fill_padding(pairs.owner, 0), pairs.prior, pairs.slot, pairs.mask
            parts = compute_yolo_loss_parts(assignment, outputs[0], outputs[1])
            return [boxes, assignment.padded_weight, *indices, *(x for x in parts if x is not None)]

        with torch.autocast(logits.device.type, enabled=False):
            results, outputs = None, [x for x in (logits, distributions, angles) if x is not None]
            if cpu_objects is not None and class_weights is None:
                results = self._replay(compute_static, cpu_objects, scene.grid, *outputs)
            if results is not None:
                decoded = scene.replace(predictions=Predictions(logits.detach().mT, results[0]))
                assignment, parts = (
                    Assignment(decoded, Pairs(*results[2:6]), results[1]),
                    YOLOLossParts(*results[6:]),
                )
            else:
                assignment = assign_outputs(scene.objects, *outputs)
                if assignment.ignored_mask is not None:
                    logits = logits.masked_fill((assignment.matched == IGNORED)[:, None], -1e4)
                parts = compute_yolo_loss_parts(assignment, logits, distributions, class_weights)
        return _ApplyParts.apply(logits, distributions, angles, parts), assignment
