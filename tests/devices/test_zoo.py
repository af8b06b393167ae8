"""Every model of the zoo on the simulated device."""

import pytest

from experiments.device_check.zoo import compare
from tests.zoo import CASES


@pytest.mark.parametrize("name", CASES)
def test_right_and_as_fast_as_on_the_cpu(name, device):
    assert compare(CASES[name], device) == []
