import math

import pytest

from exgrad.optim.comparing.search import next_exponent

UNTRAINED = 2.0


def search(loss):
    losses = {}
    while (exponent := next_exponent(losses, -7, UNTRAINED)) is not None:
        assert exponent not in losses
        losses[exponent] = loss(exponent)
    return losses


@pytest.mark.parametrize("too_high", [math.inf, 50.0, UNTRAINED])
def test_it_brackets_a_narrow_valley_wherever_it_lies(too_high):
    # Below the valley nothing moves. Above it, a network that died is told from that only by luck.
    for best in range(-95, 96) if too_high > UNTRAINED else range(-9, -2):

        def loss(exponent, best=best):
            if exponent > best + 2:
                return too_high
            return UNTRAINED - max(0.0, 1 - abs(exponent - best) / 5)

        losses = search(loss)
        assert {best - 1, best, best + 1} <= losses.keys()
        assert len(losses) < 25


def test_a_chance_dip_among_rates_that_are_too_high_is_passed():
    erratic = {-6: 1.95, -7: 1.8, -8: 1.9, -9: 1.85}
    losses = search(lambda exponent: erratic.get(exponent, 1 + abs(exponent + 14) / 10))
    assert min(losses, key=losses.get) == -14


@pytest.mark.parametrize("loss", [math.inf, UNTRAINED, 0.0])
def test_it_ends_where_the_rate_makes_no_difference(loss):
    assert len(search(lambda exponent: loss)) < 20
