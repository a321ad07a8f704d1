"""The primitives in PyTorch, for CPUs, MPS, and CUDA without Triton.

This backend compacts pairs as early as possible and processes them in chunks, so it reads tensor values.
"""

# ruff: noqa: F401
from assignkit.ops.backends.torch.compaction import (
    filter_pairs,
    find_indices,
    get_object_rows,
    prune_pairs,
    read_condition,
    sort_rows,
)
from assignkit.ops.backends.torch.evaluation import evaluate_pairs
from assignkit.ops.backends.torch.expansion import collect_negatives, expand_candidates, mark_priors
from assignkit.ops.backends.torch.matching import best_object_per_prior, match_greedy, reassign_priors
from assignkit.ops.backends.torch.nearest import select_nearest_priors
from assignkit.ops.backends.torch.negative_focal import compute_negative_focal
from assignkit.ops.backends.torch.solvers import (
    evaluate_all_pairs,
    fit_gaussian_mixture,
    scale_plan,
    solve_linear_assignment,
)
from assignkit.ops.backends.torch.tile_pruning import max_iou_per_prior
from assignkit.ops.backends.torch.topk import max_score_per_object, top_ious_per_object, topk_per_object
