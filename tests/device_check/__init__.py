"""One command that checks exgrad on the accelerator at hand, and writes a report."""
