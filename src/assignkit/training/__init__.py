"""Training: presets, the training step, optimizers and the training loop."""
