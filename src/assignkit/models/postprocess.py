"""Post-processing of a dense head's predictions: scoring, top-k selection, NMS and voting."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from assignkit.models.config import DetectConfig
from assignkit.models.detection_limit import expand_detection_limit, get_min_output_score
from assignkit.models.detections import (
    Detections,
    apply_class_nms,
    apply_nms,
    apply_score_voting,
    separate_classes,
)
from assignkit.models.variance_voting import apply_variance_voting
from assignkit.structures import Grid, Head, Predictions
from assignkit.structures.oriented import compute_hulls, is_oriented


def postprocess_predictions(
    grid: Grid,
    predictions: Predictions,
    image_size: Tensor,
    head: Head,
    config: DetectConfig,
    max_detections: int,
) -> list[Detections]:
    """Return up to `max_detections` detections per image, within the (B, 2) (height, width) `image_size`."""
    score, logit_index = select_topk_per_level(
        grid, compute_scores(predictions, head), max(config.candidates, max_detections), config
    )
    max_detections = expand_detection_limit(max_detections, score, config)
    boxes = _gather_priors(predictions.boxes, logit_index, predictions.num_classes)
    labels = logit_index % predictions.num_classes
    variances = predictions.log_variances if uses_variance_voting(config) else None
    # An export cannot pad by a data-dependent count.
    if variances is None and not is_oriented(boxes) and not torch.compiler.is_exporting():
        return _apply_batch_nms(boxes, score, labels, image_size, head, config, max_detections)
    variances = None if variances is None else _gather_priors(variances, logit_index, predictions.num_classes)
    per_image = filter_candidates(boxes, score, labels, image_size, config.min_score)
    return [
        suppress_duplicates(
            candidates,
            None if variances is None else variances[image][is_valid],
            head,
            config,
            max_detections,
        )
        for image, (candidates, is_valid) in enumerate(per_image)
    ]


def select_top_detections(
    predictions: Predictions, image_size: Tensor, config: DetectConfig, max_detections: int
) -> tuple[Detections, Tensor]:
    """Select each image's `max_detections` highest (prior, class) scores of a one-to-one head, without NMS.

    Returns:
        The (B, K) detections by descending score, and the (B, K) mask of those that `filter_candidates` would keep.
    """
    scores = predictions.logits.float().flatten(1).sigmoid()
    limit = expand_detection_limit(max_detections, scores, config)
    score, logit_index = scores.topk(torch.sym_min(limit, scores.shape[1]))
    boxes = _gather_priors(predictions.boxes, logit_index, predictions.num_classes)
    boxes, is_valid = _validate_candidates(boxes, score, image_size, config.min_score)
    return Detections(boxes, score, logit_index % predictions.num_classes), is_valid


def _gather_priors(values: Tensor, logit_index: Tensor, class_count: int) -> Tensor:
    """Return the rows of (B, N, D) `values` for (B, K) indices into the flattened (N, C) logits."""
    return values.gather(1, (logit_index // class_count)[..., None].expand(-1, -1, values.shape[2]))


def compute_scores(predictions: Predictions, head: Head) -> Tensor:
    """Return (B, N, C) scores: class probabilities, combined with the extra branch as `head.score` states."""
    classes = predictions.logits.float().sigmoid()
    if head.score == "class" or head.branch is None:
        return classes
    classes *= getattr(predictions, head.branch).float().sigmoid()[..., None]
    return classes.sqrt_() if head.score == "geometric" else classes


def select_topk_per_level(
    grid: Grid, values: Tensor, count: int, config: DetectConfig | None = None
) -> tuple[Tensor, Tensor]:
    """Select the `count` highest of the (B, N, C) `values` on each level of `grid`.

    With `config`, the values are scores, and `expand_detection_limit` applies to `count`.

    Returns:
        The (B, K) values, and their (B, K) indices into the flattened (N, C) dimensions.
    """
    top_values, indices, start = [], [], 0
    for level in values.split(list(grid.sizes), 1):
        flat = level.flatten(1)
        limit = count if config is None else expand_detection_limit(count, flat, config)
        top = flat.topk(torch.sym_min(limit, flat.shape[1]))
        top_values.append(top.values)
        indices.append(top.indices + start)
        start += flat.shape[1]
    return torch.cat(top_values, 1), torch.cat(indices, 1)


def clip_to_image(boxes: Tensor, image_size: Tensor) -> Tensor:
    """Return (B, K, 4) pixel xyxy `boxes` clipped to the (B, 2) (height, width) `image_size`."""
    return boxes.clamp(min=0).minimum(image_size.to(boxes).flip(1).repeat(1, 2)[:, None])


def filter_candidates(
    boxes: Tensor, score: Tensor, labels: Tensor, image_size: Tensor, min_score: float
) -> list[tuple[Detections, Tensor]]:
    """Clip (B, K, 4) `boxes` to their images, and keep each with a positive area and a `score` above `min_score`.

    (B, K, 5) oriented `boxes` are not clipped, and are kept if their hulls have an area in the image.
    `score` and `labels` are (B, K). `image_size` is (B, 2) height and width.

    Returns:
        For each image, its kept detections and their (K,) mask.
    """
    boxes, is_valid = _validate_candidates(boxes, score, image_size, min_score)
    return [(Detections(boxes[i], score[i], labels[i])[is_valid[i]], is_valid[i]) for i in range(len(score))]


def uses_variance_voting(config: DetectConfig) -> bool:
    """Return whether variance voting replaces NMS for a model that predicts variances."""
    return config.voting is not False and config.nms_iou is None


def suppress_duplicates(
    candidates: Detections,
    log_variances: Tensor | None,
    head: Head,
    config: DetectConfig,
    max_detections: int,
) -> Detections:
    """Return up to `max_detections` of one image's `candidates` after NMS and voting, by descending score.

    Args:
        log_variances: (D, 4) the predicted log variance of each box coordinate, if the model has any.
    """
    if log_variances is not None and uses_variance_voting(config):
        kept = apply_variance_voting(candidates, log_variances, max_detections)
        return replace(kept[kept.scores > config.min_score], candidates=candidates)
    kept = candidates
    # The exact IoU is costly, and a box never suppresses one with a higher score.
    if is_oriented(kept.boxes):
        kept = kept[kept.scores >= get_min_output_score(config)]
    kept = kept[apply_class_nms(kept, _get_nms_iou(head, config), max_detections)]
    if _uses_voting(head, config):
        kept = apply_score_voting(kept, candidates, config.consensus).select_top()
    return replace(kept, candidates=candidates)


def _apply_batch_nms(
    boxes: Tensor,
    score: Tensor,
    labels: Tensor,
    image_size: Tensor,
    head: Head,
    config: DetectConfig,
    max_detections: int,
) -> list[Detections]:
    """`filter_candidates` and `suppress_duplicates` on a padded (B, K) batch. Only NMS runs once per image."""
    boxes, is_valid = _validate_candidates(boxes, score, image_size, config.min_score)
    # Voting never raises a score, so a candidate below the lowest output score only votes, and skips NMS.
    enters_nms = is_valid & (score >= get_min_output_score(config))
    counts, nms_counts = torch.stack([is_valid, enters_nms]).sum(2).tolist()
    valid_first = ((~is_valid).byte() + ~enters_nms).argsort(dim=1, stable=True)[:, : max(counts)]
    candidates = Detections(boxes.where(is_valid[..., None], 0), score.where(is_valid, 0), labels).gather(
        valid_first
    )
    separated, threshold = separate_classes(candidates), _get_nms_iou(head, config)
    indices = [
        apply_nms(separated[image, :count], candidates.scores[image, :count], threshold, max_detections)
        for image, count in enumerate(nms_counts)
    ]
    index = pad_sequence(indices, batch_first=True, padding_value=-1)
    kept = candidates.gather(index)
    if _uses_voting(head, config):
        kept = apply_score_voting(kept, candidates, config.consensus)
        kept = kept.gather(kept.scores.where(index >= 0, -1).argsort(dim=1, descending=True, stable=True))
    return [
        replace(kept[image, : len(indices[image])], candidates=candidates[image, :count])
        for image, count in enumerate(counts)
    ]


def _validate_candidates(
    boxes: Tensor, score: Tensor, image_size: Tensor, min_score: float
) -> tuple[Tensor, Tensor]:
    """Return the (B, K) `boxes`, clipped if they are upright, and the mask of those that `filter_candidates` keeps."""
    hulls = clip_to_image(compute_hulls(boxes), image_size)
    is_valid = (score > min_score) & (hulls[..., 2:] > hulls[..., :2]).all(-1)
    return boxes if is_oriented(boxes) else hulls, is_valid


def _get_nms_iou(head: Head, config: DetectConfig) -> float:
    return head.nms_iou if config.nms_iou is None else config.nms_iou


def _uses_voting(head: Head, config: DetectConfig) -> bool:
    return head.voting if config.voting is None else config.voting
