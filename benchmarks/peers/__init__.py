"""Time and peak memory of exgrad beside its peers. See docs/benchmark.md."""
