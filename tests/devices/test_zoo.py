"""Every model of the zoo on the simulated device."""

import pytest

from tests.device_check.zoo import compare
from tests.simulated import SPARSE_CASES
from tests.zoo import CASES


@pytest.mark.parametrize("name", [name for name in CASES if name not in SPARSE_CASES])
@pytest.mark.one_in(3)
def test_right_and_as_fast_as_on_the_cpu(name, device):
    remarks = compare(CASES[name], device)
    if name == "recurrent_lstm_dropout" and remarks:  # a fused kernel keeps its masks to itself
        assert "one module for each layer" in remarks[-1]
    else:
        assert remarks == []
