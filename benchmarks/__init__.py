"""Timings and peak memory. README.md says which command makes which figure."""
