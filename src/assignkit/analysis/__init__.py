"""Tools that explain a model's errors, visualize assignments, and compare methods."""
