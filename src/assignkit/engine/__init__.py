"""The documented entry points for a trained run: evaluation, its metrics, and prediction."""
