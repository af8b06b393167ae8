"""Cluster examples by their gradients, and draw few from the large, tight clusters."""

from exgrad.cluster.clustering import Clustering
from exgrad.cluster.coresets import coreset
from exgrad.cluster.online import OnlineSampler
from exgrad.cluster.sampler import StratifiedSampler, undersample
from exgrad.cluster.sketching import cluster_gradients
from exgrad.cluster.variance import GradientVariance, gradient_variance

__all__ = [
    "Clustering",
    "GradientVariance",
    "OnlineSampler",
    "StratifiedSampler",
    "cluster_gradients",
    "coreset",
    "gradient_variance",
    "undersample",
]
