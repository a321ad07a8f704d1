"""The primitives as Triton kernels, with static shapes and no device synchronization.

On `meta` tensors the score functions are traced and the results are allocated, but no kernel runs.
"""

# ruff: noqa: F401
from assignkit.ops.backends.triton.evaluation import compute_negative_focal, evaluate_pairs
from assignkit.ops.backends.triton.reductions import (
    best_object_per_prior,
    collect_negatives,
    expand_candidates,
    filter_pairs,
    find_indices,
    get_object_rows,
    mark_priors,
    match_greedy,
    max_iou_per_prior,
    max_score_per_object,
    prune_pairs,
    read_condition,
    reassign_priors,
    select_nearest_priors,
    sort_rows,
    top_ious_per_object,
    topk_per_object,
)
from assignkit.ops.backends.triton.solvers import (
    evaluate_all_pairs,
    fit_gaussian_mixture,
    scale_plan,
    solve_linear_assignment,
)
