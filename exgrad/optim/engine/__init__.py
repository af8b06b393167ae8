"""What the optimizers share: options, statistics, their accumulation over calls and ranks, and stored state."""
