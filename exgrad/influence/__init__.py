"""Which training examples caused a prediction: influence functions, for any model."""

from exgrad.influence.ekfac import EKFAC
from exgrad.influence.entry import scores, top

__all__ = ["EKFAC", "scores", "top"]
