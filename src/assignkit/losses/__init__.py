"""The loss terms that methods share. The names here are public, and docs/toolkit.md describes them."""

# ruff: noqa: F401
from assignkit.losses.distributed import all_reduce_sum, compute_normalizer
from assignkit.losses.negative_focal import compute_negative_loss
from assignkit.losses.positives import Positives
from assignkit.losses.terms import BCE, FOCAL, QUALITY_FOCAL, ClassLoss, Term, compute_bce, create_focal_loss
