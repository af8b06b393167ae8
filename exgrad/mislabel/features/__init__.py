"""Each kind of example as numbers for a small model, and as a card for a reader."""
