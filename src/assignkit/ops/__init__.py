"""The primitives that methods are made of. The names here are public, and docs/toolkit.md describes them."""

# ruff: noqa: F401
from assignkit.ops.backend import get_backend_name, use_backend
from assignkit.ops.boxes import (
    ciou,
    compute_area,
    compute_centerness,
    compute_centers,
    compute_distances,
    compute_sizes,
    decode_boxes,
    encode_boxes,
    giou,
    iou,
    is_inside_box,
    resize_boxes,
    shrink_boxes,
)
from assignkit.ops.candidates import Bound, Candidates, Fallback
from assignkit.ops.gather import gather_rows
from assignkit.ops.min_positives import fill_bags
from assignkit.ops.oriented import gwd, kld, prob_iou
from assignkit.ops.pair_view import PairView, PerClass, PerObject, PerPair, PerPrior, clip_window
from assignkit.ops.primitives import (
    best_object_per_prior,
    collect_negatives,
    compute_dynamic_k,
    evaluate_pairs,
    expand_candidates,
    filter_pairs,
    find_indices,
    mark_priors,
    max_score_per_object,
    read_condition,
    reassign_conflicts,
    reassign_priors,
    resolve_conflicts,
    select_best_anchors,
    select_nearest_priors,
    top_ious_per_object,
    topk_per_object,
)
from assignkit.ops.ranking import segment_rank
from assignkit.ops.sampling import sample_priors
from assignkit.ops.scores import (
    compute_center_window,
    compute_delta_errors,
    compute_focal_cost,
    compute_focal_gain,
    compute_giou_loss,
    compute_overlap_loss,
    compute_power,
    compute_probability,
    compute_smooth_l1,
    get_object_box,
    get_predicted_iou,
    is_inside_object,
)
from assignkit.ops.segment import (
    compute_masked_mean_std,
    logsumexp_per_object,
    mark_top_pairs,
    max_per_object,
    min_per_object,
    segment_max,
    segment_min,
    segment_sum,
    sum_per_object,
)
from assignkit.ops.similarity import IOU, Divergence, Similarity, Wasserstein
from assignkit.ops.solvers import (
    evaluate_all_pairs,
    fit_gaussian_mixture,
    match_pairs,
    solve_linear_assignment,
    solve_sinkhorn,
    to_float64,
)
from assignkit.structures.oriented import (
    align_boxes,
    compute_corners,
    compute_hulls,
    decode_oriented,
    is_oriented,
    to_oriented,
)
