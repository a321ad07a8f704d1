"""A run: its config, its directory, and the model loaded from it."""
