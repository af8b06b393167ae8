"""Optimizers on per-example gradients: the classic ones as they were formulated, and one for least squares."""

from exgrad.optim.adagrad import ExactAdaGrad
from exgrad.optim.adam import ExactAdam
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.comparing.call import compare
from exgrad.optim.comparing.forms import FormComparison, compare_forms
from exgrad.optim.full_matrix import FullMatrixAdaGrad
from exgrad.optim.kfac import KFAC
from exgrad.optim.least_squares.levenberg_marquardt import LevenbergMarquardt
from exgrad.optim.natural_gradient import NaturalGradient
from exgrad.optim.shampoo import ExactShampoo

__all__ = [
    "KFAC",
    "ExactAdaGrad",
    "ExactAdam",
    "ExactShampoo",
    "FormComparison",
    "FullMatrixAdaGrad",
    "LevenbergMarquardt",
    "NaturalGradient",
    "PerExampleOptimizer",
    "compare",
    "compare_forms",
]
