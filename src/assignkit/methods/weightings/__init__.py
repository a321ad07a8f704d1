"""Weightings: the factor on each sample's loss, for a hard assignment. Importing a module registers its entries."""

# ruff: noqa: F401
from assignkit.methods.weightings import stateless, swn
from assignkit.methods.weightings.base import WEIGHTINGS, SamplerConfig, StageSpec, WeightedLoss, Weighting
