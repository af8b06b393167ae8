"""`--apply`: from a reviewer's decisions to a corrected copy of the data."""
