"""What a run and the held-out models say about each label."""
