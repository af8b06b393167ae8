"""One family against the loop."""

import warnings
from typing import NamedTuple

import numpy as np
import torch

import exgrad
from tests.support import oracle
from tests.support.checks import count_passes

TOLERANCE = 1e-3  # the models stay in float32, since many of them cast to it anyway


class Trial(NamedTuple):
    passes: int
    notes: list[str]  # what explain() says has cost more than the one pass


def run(build):
    """Raises unless the gradients, their norms and their inner products match, in a stream too."""
    torch.manual_seed(0), np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        model, losses = build()
        expected = oracle.loop(losses, model)
        passes = count_passes(losses)
        g = exgrad.gradients(losses, model)
    flat = oracle.flatten(expected).double()
    assert flat.norm(dim=1).min() > 0, "an example has no gradient, so this would prove little"
    oracle.assert_close(g.stack(), expected, TOLERANCE, "stack")
    oracle.assert_close(g.norms(), flat.norm(dim=1), TOLERANCE, "norms")
    oracle.assert_close(g.gram(), flat @ flat.T, TOLERANCE, "gram")
    trial = Trial(len(passes), [line for line in g.explain().splitlines() if line.startswith("For ")])
    with warnings.catch_warnings(action="ignore"), exgrad.stream(losses, model) as streamed:
        gram = streamed.gram()
        losses.mean().backward()
    oracle.assert_close(gram.result(), flat @ flat.T, TOLERANCE, "streamed gram")
    assert trial.passes > 1 or len(passes) == 2, "the stream did not listen to the user's pass"
    return trial
