"""The report: its page and the result files beside it."""
