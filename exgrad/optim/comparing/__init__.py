"""`compare`: optimizers tuned and trained side by side."""
