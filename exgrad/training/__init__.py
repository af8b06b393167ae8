"""Per-example gradients inside a backward pass that the user's own training loop runs. Internal to exgrad."""
