"""`compare` tunes and trains optimizers side by side, and `compare_forms` sets their two forms against each other."""
