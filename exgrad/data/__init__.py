"""What the tools over a data set share: batches, ranks and progress. Internal to exgrad."""

from exgrad.data.batch import Batch
from exgrad.data.extras import require
from exgrad.data.loss import Loss
from exgrad.data.ranks import Group, Ranks
from exgrad.data.replicas import require_same_weights
from exgrad.data.runner import Runner
from exgrad.data.sources import Data
from exgrad.progress import progress_bar

__all__ = [
    "Batch",
    "Data",
    "Group",
    "Loss",
    "Ranks",
    "Runner",
    "progress_bar",
    "require",
    "require_same_weights",
]
